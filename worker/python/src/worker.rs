//! A worker that Python's threads share.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use pyo3::prelude::*;
use swml_worker::{Error, Options};

use crate::{
    call::Call,
    description::Description,
    errors::{exception, interruptible},
};

#[pyclass(frozen, module = "swml._native")]
pub struct Worker {
    joined: swml_worker::Worker,
    is_closed: AtomicBool,
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Settings {
    controller: String,
    rank: Option<usize>,
    workers: Option<usize>,
    job: Option<String>,
    embed: Option<bool>,
    rendezvous: Option<String>,
    interface: Option<String>,
    timeout: Option<f64>,
    call_timeout: Option<f64>,
}

/// The counts of packets, retransmissions, queries and ignored replies, and the shares.
type Statistics = (u64, u64, u64, u64, Vec<(String, bool, f32)>);

#[pymethods]
impl Worker {
    #[new]
    fn new(py: Python<'_>, settings: Settings) -> PyResult<Self> {
        let join = |stop: &mut dyn FnMut() -> bool| {
            swml_worker::Worker::join_unless(&settings.options()?, stop)
        };
        Ok(Self { joined: interruptible(py, join)?, is_closed: AtomicBool::new(false) })
    }

    fn workers(&self) -> u16 {
        self.joined.place().ranks
    }

    /// # Safety
    ///
    /// The description's owner must keep the memory as [`Description::collective`] requires.
    unsafe fn run(&self, py: Python<'_>, description: Description) -> PyResult<()> {
        interruptible(py, |has_raised| {
            // SAFETY: this function holds the owner until the call has ended.
            self.get()?.run(unsafe { description.collective(self.joined.place()) }?, has_raised)
        })
    }

    /// # Safety
    ///
    /// The description's owner must keep the memory as [`Description::collective`] requires.
    unsafe fn start(&self, py: Python<'_>, description: Description) -> PyResult<Call> {
        // SAFETY: the worker holds the owner until the call has ended.
        let collective = unsafe { description.collective(self.joined.place()) };
        let owner = Arc::new(Mutex::new(Some(description.0)));
        let call = collective.and_then(|collective| self.get()?.submit(collective, owner.clone()));
        Ok(Call(call.map_err(|error| exception(py, &error))?, owner))
    }

    fn statistics(&self) -> Statistics {
        let (counts, shares) = (self.joined.statistics(), self.joined.shares());
        let shares = shares.iter().map(|it| (it.address.to_string(), it.is_embedded, it.fraction));
        let swml_worker::Statistics { packets_sent, retransmissions, queries, .. } = counts;
        (packets_sent, retransmissions, queries, counts.ignored_replies, shares.collect())
    }

    fn cancel(&self) {
        self.joined.canceller().cancel();
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.is_closed.store(true, SeqCst);
        // A rank waits for the others, and Ctrl-C must end that wait too.
        interruptible(py, |has_raised| {
            self.joined.leave_unless(has_raised);
            Ok(())
        })
    }
}

impl Worker {
    fn get(&self) -> Result<&swml_worker::Worker, Error> {
        let worker = Some(&self.joined).filter(|_| !self.is_closed.load(SeqCst));
        worker.ok_or_else(|| Error::Invalid("the worker has been closed: join again".into()))
    }
}

impl Settings {
    fn options(self) -> Result<Options, Error> {
        let mut options = Options::or_from_launcher(self.controller, self.rank, self.workers)?;
        options.job = self.job;
        options.rendezvous = self.rendezvous;
        options.interface = self.interface;
        options.call_timeout = self.call_timeout.map(duration);
        options.choose_embed(self.embed, false);
        options.choose_timeout(self.timeout.map(duration), options.timeout);
        Ok(options)
    }
}

/// What is no duration becomes zero, for which the worker says which timeouts are allowed.
fn duration(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds).unwrap_or_default()
}
