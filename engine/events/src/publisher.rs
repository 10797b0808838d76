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

use crate::{Event, Sink, SinkError, event::Record, json_lines::JsonLines, plugin::Plugin};

/// Events that a sink may fall behind by.
const BACKLOG: usize = 4096;
/// How long the sinks get to finish when the daemon stops.
const DRAIN_TIME: Duration = Duration::from_secs(2);

/// Hands each event to every sink. Dropping it lets them finish, for a short time.
pub struct Publisher {
    outlets: Vec<Outlet>,
    sequence: u64,
}

struct Outlet {
    queue: Sender<Arc<Record>>,
    losses: Arc<Losses>,
    /// Says how the start went, and disconnects when the thread ends.
    status: Receiver<Result<(), SinkError>>,
}

struct Losses {
    sink: String,
    count: AtomicU64,
}

impl Publisher {
    pub fn start(file: Option<&Path>, plugins: &[PathBuf]) -> Result<Self, SinkError> {
        let mut publisher = Self { outlets: Vec::new(), sequence: 0 };
        for path in plugins {
            publisher.outlets.push(Outlet::start(path, Plugin::load)?);
        }
        if let Some(path) = file {
            publisher.outlets.push(Outlet::start(path, JsonLines::open)?);
        }
        Ok(publisher)
    }

    /// Never waits: a sink that is too far behind loses the event.
    pub fn publish(&mut self, event: Event) {
        let record = Arc::new(Record { time: SystemTime::now(), sequence: self.sequence, event });
        self.sequence += 1;
        for outlet in &self.outlets {
            if outlet.queue.try_send(record.clone()).is_err() {
                outlet.losses.count_one(&io::Error::other("it is not keeping up"));
            }
        }
    }

    /// Each sink's path, and how many events it has lost.
    pub fn lost(&self) -> impl Iterator<Item = (&str, u64)> {
        let losses = self.outlets.iter().map(|outlet| &outlet.losses);
        losses.map(|losses| (losses.sink.as_str(), losses.count.load(Relaxed)))
    }
}

impl Drop for Publisher {
    fn drop(&mut self) {
        let deadline = Instant::now() + DRAIN_TIME;
        let threads: Vec<_> = self.outlets.drain(..).map(|outlet| outlet.status).collect();
        for status in threads {
            status.recv_deadline(deadline).ok();
        }
    }
}

impl Outlet {
    fn start<S: Sink + 'static>(
        path: &Path,
        open: fn(&Path) -> Result<S, SinkError>,
    ) -> Result<Self, SinkError> {
        let (queue, records) = bounded::<Arc<Record>>(BACKLOG);
        let (started, status) = bounded(1);
        let losses = Arc::new(Losses { sink: path.display().to_string(), count: 0.into() });
        let (path, thread_losses) = (path.to_owned(), losses.clone());
        let run = move || match open(&path) {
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
