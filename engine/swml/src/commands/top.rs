//! `swml top`: a live view.

use std::{
    cmp::Reverse,
    io::{self, IsTerminal, Write},
    time::Duration,
};

use anyhow::Result;
use crossterm::{
    cursor::{Hide, MoveTo, Show},
    event::{self, Event, KeyCode, KeyModifiers},
    execute, queue,
    style::{Print, PrintStyledContent, StyledContent, Stylize},
    terminal::{self, Clear, ClearType, EnterAlternateScreen, LeaveAlternateScreen},
};
use swml_admin::{report::Status, text::table_of};

use crate::admin_client::Daemon;

const REFRESH: Duration = Duration::from_secs(1);

/// Without a terminal, or with `--json`, this prints one reading.
pub fn run(daemon: Daemon) -> Result<()> {
    let status = daemon.status()?;
    if daemon.json || !io::stdout().is_terminal() {
        let lines = lay_out(&status, usize::MAX).into_iter().map(|line| line.content().clone());
        return daemon.print(&status, lines.collect::<Vec<_>>().join("\n"));
    }

    let _screen = Screen::take()?;
    let mut scroll = 0;
    loop {
        let (columns, rows) = terminal::size()?;
        // The daemon may be restarting, so an error is something to show and not to stop for.
        let lines = match daemon.status() {
            Ok(status) => lay_out(&status, columns.into()),
            Err(error) => wrap(&error.to_string(), columns.into()).map(Stylize::red).collect(),
        };
        let page = usize::from(rows.saturating_sub(1));
        scroll = scroll.min(lines.len().saturating_sub(page));
        draw(&lines[scroll..], columns.into(), rows)?;

        let pressed = event::poll(REFRESH)?.then(event::read).transpose()?;
        let Some(Event::Key(key)) = pressed else { continue };
        scroll = match key.code {
            KeyCode::Char('q') | KeyCode::Esc => return Ok(()),
            KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => return Ok(()),
            KeyCode::Down | KeyCode::Char('j') => scroll + 1,
            KeyCode::Up | KeyCode::Char('k') => scroll.saturating_sub(1),
            KeyCode::PageDown | KeyCode::Char(' ') => scroll + page,
            KeyCode::PageUp => scroll.saturating_sub(page),
            _ => scroll,
        };
    }
}

/// Trouble comes first, and the workers last since there can be many.
fn lay_out(status: &Status, width: usize) -> Vec<StyledContent<String>> {
    let up = humantime::format_duration(Duration::from_secs(status.uptime_seconds as u64));
    let mut lines = vec![format!("{}, up {up}", status.address).bold()];
    if status.loss.ingress + status.loss.egress > 0.0 {
        lines.push(status.loss.to_string().yellow());
    }
    for job in status.all_waiting().filter(|job| job.stalled) {
        let sentences = job.sentences();
        lines.extend(sentences.iter().flat_map(|text| wrap(text, width)).map(Stylize::red));
    }

    let mut drops: Vec<_> = status.drops.iter().filter(|drops| drops.count > 0).collect();
    drops.sort_by_key(|drops| Reverse((drops.per_second, drops.count)));
    let (jobs, cores) = (table_of(&status.jobs), table_of(&status.cores));
    for table in [jobs, cores, table_of(drops), table_of(&status.workers)] {
        lines.push(String::new().stylize());
        let mut rows = table.lines().map(String::from);
        if table.contains('\n') {
            lines.extend(rows.next().map(Stylize::reverse));
        }
        lines.extend(rows.map(Stylize::stylize));
    }
    lines
}

fn wrap(text: &str, width: usize) -> impl Iterator<Item = String> {
    let options = textwrap::Options::new(width).subsequent_indent("  ");
    textwrap::wrap(text, options).into_iter().map(String::from)
}

/// Cuts between words, since part of a number would read as a smaller one.
fn clip(line: &str, columns: usize) -> String {
    if line.chars().count() <= columns {
        return line.into();
    }
    let visible: String = line.chars().take(columns).collect();
    format!("{}…", visible.rsplit_once(' ').map_or("", |(words, _)| words))
}

fn draw(lines: &[StyledContent<String>], columns: usize, rows: u16) -> io::Result<()> {
    let mut screen = Vec::new();
    let last_row = rows.saturating_sub(1);
    for row in 0..last_row {
        queue!(screen, MoveTo(0, row), Clear(ClearType::CurrentLine))?;
        if let Some(line) = lines.get(usize::from(row)) {
            queue!(screen, PrintStyledContent(line.style().apply(clip(line.content(), columns))))?;
        }
    }
    let keys = match lines.len().saturating_sub(last_row.into()) {
        0 => "q quits".to_owned(),
        hidden => format!("q quits; arrows scroll to {hidden} more lines"),
    };
    queue!(screen, MoveTo(0, last_row), Clear(ClearType::CurrentLine))?;
    queue!(screen, Print(clip(&keys, columns).dim()))?;
    io::stdout().write_all(&screen).and_then(|()| io::stdout().flush())
}

/// Gives the terminal back as it was, when dropped.
struct Screen;

impl Screen {
    fn take() -> io::Result<Self> {
        terminal::enable_raw_mode()?;
        let screen = Self;
        execute!(io::stdout(), EnterAlternateScreen, Hide).map(|()| screen)
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        execute!(io::stdout(), Show, LeaveAlternateScreen).ok();
        terminal::disable_raw_mode().ok();
    }
}
