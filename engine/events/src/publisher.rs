//! Hands events to the sinks, each of which runs on a thread of its own.

use std::{
    io,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant, SystemTime},
};

use crossbeam_channel::{Receiver, Sender, bounded};

use crate::{
    Event,
    event::Record,
    json_lines::JsonLines,
    plugin::Plugin,
    sink::{Sink, SinkError},
};

/// How many events a sink may fall behind by.
const BACKLOG: usize = 4096;
/// How long the sinks get to finish when the daemon stops.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

/// Sinks that are open but have no threads yet, so that privileges can be dropped in between.
pub struct Sinks {
    file: Option<(PathBuf, JsonLines)>,
    plugins: Vec<(PathBuf, Plugin)>,
}

/// Hands each event to every sink. Dropping it lets them finish, for a short time.
pub struct Publisher {
    sinks: Vec<SinkThread>,
    sequence: u64,
}

struct SinkThread {
    queue: Sender<Arc<Record>>,
    losses: Arc<Losses>,
    /// This channel says how the start went, and disconnects when the thread ends.
    status: Receiver<Result<(), SinkError>>,
}

struct Losses {
    sink: PathBuf,
    count: AtomicU64,
}

impl Sinks {
    pub fn open(file: Option<&Path>, plugins: &[PathBuf]) -> Result<Self, SinkError> {
        let plugins = plugins.iter().map(|path| Ok((path.clone(), Plugin::load(path)?)));
        let file = file.map(|path| Ok((path.into(), JsonLines::open(path)?)));
        Ok(Self { plugins: plugins.collect::<Result<_, _>>()?, file: file.transpose()? })
    }

    pub fn start(self) -> Result<Publisher, SinkError> {
        let mut publisher = Publisher { sinks: Vec::new(), sequence: 0 };
        for (path, plugin) in self.plugins {
            publisher.sinks.push(SinkThread::start(path.clone(), || {
                plugin.create().map_err(|status| SinkError::Refused { path, status })
            })?);
        }
        if let Some((path, file)) = self.file {
            publisher.sinks.push(SinkThread::start(path, || Ok(file))?);
        }
        Ok(publisher)
    }
}

impl Publisher {
    /// This never waits, so a sink that is too far behind loses the event.
    pub fn publish(&mut self, event: Event) {
        let record = Arc::new(Record { time: SystemTime::now(), sequence: self.sequence, event });
        self.sequence += 1;
        for sink in &self.sinks {
            if sink.queue.try_send(record.clone()).is_err() {
                sink.losses.count_one(&io::Error::other("it is not keeping up"));
            }
        }
    }

    /// Events that a sink did not get, summed over the sinks.
    pub fn lost(&self) -> u64 {
        self.sinks.iter().map(|sink| sink.losses.count.load(Relaxed)).sum()
    }
}

impl Drop for Publisher {
    fn drop(&mut self) {
        let deadline = Instant::now() + DRAIN_TIMEOUT;
        let threads: Vec<_> = self.sinks.drain(..).map(|sink| sink.status).collect();
        for status in threads {
            status.recv_deadline(deadline).ok();
        }
    }
}

impl SinkThread {
    fn start<S: Sink>(
        path: PathBuf,
        create: impl FnOnce() -> Result<S, SinkError> + Send + 'static,
    ) -> Result<Self, SinkError> {
        let (queue, records) = bounded::<Arc<Record>>(BACKLOG);
        let (started, status) = bounded(1);
        let losses = Arc::new(Losses { sink: path, count: 0.into() });
        let thread_losses = losses.clone();
        let run = move || match create() {
            Err(error) => drop(started.send(Err(error))),
            Ok(mut sink) => {
                started.send(Ok(())).ok();
                for record in records {
                    sink.report(&record).unwrap_or_else(|cause| thread_losses.count_one(&cause));
                }
            }
        };
        thread::Builder::new().name("swml-events".into()).spawn(run).map_err(SinkError::Thread)?;
        status.recv().map_err(|ended| SinkError::Thread(io::Error::other(ended)))??;
        Ok(Self { queue, losses, status })
    }
}

impl Losses {
    fn count_one(&self, cause: &io::Error) {
        if self.count.fetch_add(1, Relaxed) == 0 {
            tracing::warn!(
                "{:?} is losing events: {cause}; `swml show drops` counts them",
                self.sink
            );
        }
    }
}
