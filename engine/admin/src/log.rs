//! The daemon's way to standard error, which never waits for whoever reads that.
//!
//! `tracing-appender` would start its thread at once. A thread keeps the capabilities that it starts
//! with, so this one starts only when the daemon has dropped them, and lines queue until then.

use std::{
    io::{self, Write},
    sync::{
        LazyLock,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use crossbeam_channel::{Receiver, Sender, bounded};

/// How many lines the reader may fall behind by. The largest job logs 1,024 at once.
const BACKLOG: usize = 4096;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

enum Item {
    Line(Vec<u8>),
    /// Dropping it shows that the lines before it have been written.
    Marker(Sender<()>),
}

static QUEUE: LazyLock<(Sender<Item>, Receiver<Item>)> = LazyLock::new(|| bounded(BACKLOG));
static HAS_THREAD: AtomicBool = AtomicBool::new(false);
static LOST: AtomicU64 = AtomicU64::new(0);

/// Each write is a whole line, which is queued, or else counted as lost.
pub struct Writer;

impl Write for Writer {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if QUEUE.0.try_send(Item::Line(line.into())).is_err() {
            LOST.fetch_add(1, Relaxed);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Starts the thread that writes, unless it is running.
pub fn start_writing() -> io::Result<()> {
    if HAS_THREAD.swap(true, Relaxed) {
        return Ok(());
    }
    thread::Builder::new().name("swml-log".into()).spawn(write_lines).map(drop)
}

/// Gives the lines so far a short time to be written.
pub fn flush() {
    let (deadline, (marker, reached)) = (Instant::now() + FLUSH_TIMEOUT, bounded(0));
    if start_writing().is_ok() && QUEUE.0.send_deadline(Item::Marker(marker), deadline).is_ok() {
        reached.recv_deadline(deadline).ok();
    }
}

pub(crate) fn lost_lines() -> u64 {
    LOST.load(Relaxed)
}

fn write_lines() {
    let mut admitted = 0;
    for item in &QUEUE.1 {
        match item {
            Item::Marker(marker) => drop(marker),
            Item::Line(line) if io::stderr().write_all(&line).is_err() => {
                LOST.fetch_add(1, Relaxed);
            }
            Item::Line(_) if QUEUE.1.is_empty() && lost_lines() > admitted => {
                let lines = lost_lines() - admitted;
                admitted += lines;
                tracing::warn!(lines, "log lines were lost, as standard error did not take them");
            }
            Item::Line(_) => {}
        }
    }
}
