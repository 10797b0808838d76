//! `swml shell`: a prompt that takes the commands of the Tofino's controller.

mod upstream;

use std::{
    env, fs,
    io::{self, IsTerminal},
    path::PathBuf,
};

use anyhow::{Result, ensure};
use clap::{CommandFactory, Parser};
use rustyline::{
    CompletionType, Config, Context, Editor, Helper, completion::Completer, error::ReadlineError,
    highlight::Highlighter, hint::Hinter, history::FileHistory, validate::Validator,
};

use super::show;
use crate::{
    admin_client::Daemon,
    output::{print_line, remark_line},
};

#[derive(Parser)]
#[command(multicall = true, about = None, help_template = "{subcommands}")]
enum Line {
    #[command(flatten)]
    Upstream(upstream::Command),
    /// The same as `swml show`
    Show { what: show::Topic },
    /// List the commands typed so far
    History,
    /// Leave the shell; the daemon goes on
    #[command(alias = "quit")]
    Exit,
}

pub fn run(daemon: Daemon) -> Result<()> {
    daemon.status()?;
    let config = Config::builder().completion_type(CompletionType::List).build();
    let mut editor = Editor::<Commands, FileHistory>::with_config(config)?;
    editor.set_helper(Some(Commands));
    let is_interactive = io::stdin().is_terminal();
    let history = history_file().filter(|_| is_interactive);
    if let Some(file) = &history {
        editor.load_history(file).ok();
    }

    let mut failures = 0;
    loop {
        let line = match editor.readline(if is_interactive { "SwitchML> " } else { "" }) {
            Err(ReadlineError::Interrupted) => continue,
            Err(ReadlineError::Eof) => break,
            line => line?,
        };
        if line.trim().is_empty() {
            continue;
        }
        editor.add_history_entry(line.trim())?;
        if let Some(file) = &history {
            editor.append_history(file).ok();
        }
        let outcome = match Line::try_parse_from(line.split_whitespace()) {
            Ok(Line::Exit) => break,
            Ok(Line::Upstream(command)) => command.run(&daemon),
            Ok(Line::Show { what }) => show::show(&daemon, what),
            Ok(Line::History) => (editor.history().iter().enumerate())
                .try_for_each(|(number, line)| print_line(format!("{number}: {line}"))),
            Err(help) if !help.use_stderr() => print_line(help.to_string().trim_end()),
            Err(mistake) => Err(mistake.into()),
        };
        if let Err(error) = outcome {
            remark_line(format_args!(
                "error: {}",
                format!("{error:#}").trim_start_matches("error: ").trim_end()
            ));
            failures += 1;
        }
    }
    ensure!(is_interactive || failures == 0, "{failures} of the commands failed");
    Ok(())
}

/// Returns `None` if there is no home to write to. The shell then forgets its history.
fn history_file() -> Option<PathBuf> {
    let state = env::var_os("XDG_STATE_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
    let directory = state.or_else(|| Some(env::home_dir()?.join(".local/state")))?.join("swml");
    fs::create_dir_all(&directory).ok().map(|()| directory.join("history"))
}

struct Commands;

impl Completer for Commands {
    type Candidate = String;

    fn complete(
        &self,
        line: &str,
        cursor: usize,
        _: &Context<'_>,
    ) -> rustyline::Result<(usize, Vec<String>)> {
        let start = line[..cursor].rfind(' ').map_or(0, |space| space + 1);
        let mut shell = Line::command();
        shell.build();
        let mut words: Vec<String> = match line[..start].trim() {
            "" | "help" => shell.get_subcommands().map(|c| c.get_name().into()).collect(),
            command => (shell.find_subcommand(command).into_iter())
                .flat_map(|command| command.get_positionals())
                .flat_map(|argument| argument.get_possible_values())
                .map(|value| value.get_name().into())
                .collect(),
        };
        words.retain(|word| word.starts_with(&line[start..cursor]));
        Ok((start, words))
    }
}

impl Hinter for Commands {
    type Hint = String;
}
impl Highlighter for Commands {}
impl Validator for Commands {}
impl Helper for Commands {}
