//! A worker that Python's threads share. It exists before it joins, so that joining can be cancelled.

use std::{
    net::Ipv4Addr,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use pyo3::prelude::*;
use swml_worker::{Error, Introduction, Options};

use crate::{
    call::Call,
    errors::{exception, interruptible},
    memory::Memory,
};

/// A group's ranks have met before they join, so this is only for a daemon that is still starting.
const GROUP_JOIN_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Default)]
#[pyclass(frozen, module = "swml._native")]
pub struct Worker {
    introduction: Mutex<Option<Introduction>>,
    joined: OnceLock<swml_worker::Worker>,
    is_cancelled: AtomicBool,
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
    fn new() -> Self {
        Self::default()
    }

    fn join(&self, py: Python<'_>, settings: Settings) -> PyResult<()> {
        self.join_with(py, |stop| swml_worker::Worker::join_unless(&settings.options()?, stop))
    }

    /// Returns the card of a rank in one of PyTorch's groups.
    fn introduce(&self, rank: usize, size: usize, ip: Option<u32>, timeout: f64) -> Vec<u8> {
        let mut options = Options::new("", rank, size);
        options.choose_embed(None, true);
        options.choose_timeout(None, GROUP_JOIN_TIMEOUT);
        options.timeout = options.timeout.min(duration(timeout));
        (options.ip, options.call_timeout) = (ip.map(Ipv4Addr::from), Some(duration(timeout)));
        let introduction = Introduction::new(&options, "torch");
        self.introduction.lock().expect("no holder panics").insert(introduction).card().into()
    }

    fn join_introduced(&self, py: Python<'_>, cards: &[u8]) -> PyResult<()> {
        let introduction = self.take_introduction();
        self.join_with(py, |stop| introduction.ok_or(Error::Cancelled)?.join_unless(cards, stop))
    }

    /// # Safety
    ///
    /// The owner of `memory` must keep it as [`Memory::allreduce`] requires.
    unsafe fn allreduce(
        &self,
        py: Python<'_>,
        memory: Memory,
        op: &str,
        bf16: bool,
    ) -> PyResult<()> {
        interruptible(py, |has_raised| {
            // SAFETY: this function holds the owner until the call has ended.
            self.get()?.run(unsafe { memory.allreduce(op, bf16) }?, has_raised)
        })
    }

    /// # Safety
    ///
    /// The owner of `memory` must keep it as [`Memory::allreduce`] requires.
    unsafe fn start(&self, py: Python<'_>, memory: Memory, op: &str, bf16: bool) -> PyResult<Call> {
        // SAFETY: the worker holds the owner until the call has ended.
        let collective = unsafe { memory.allreduce(op, bf16) };
        let owner = Arc::new(Mutex::new(Some(memory.0)));
        let call = collective.and_then(|collective| self.get()?.submit(collective, owner.clone()));
        Ok(Call(call.map_err(|error| exception(py, &error))?, owner))
    }

    fn job(&self) -> &str {
        self.joined.get().map_or("", swml_worker::Worker::job)
    }

    fn statistics(&self) -> Statistics {
        let read = |worker: &swml_worker::Worker| (worker.statistics(), worker.shares());
        let (counts, shares) = self.joined.get().map(read).unwrap_or_default();
        let shares = shares.iter().map(|it| (it.address.to_string(), it.is_embedded, it.fraction));
        let swml_worker::Statistics { packets_sent, retransmissions, queries, .. } = counts;
        (packets_sent, retransmissions, queries, counts.ignored_replies, shares.collect())
    }

    fn cancel(&self) {
        self.is_cancelled.store(true, SeqCst);
        self.joined.get().inspect(|worker| worker.canceller().cancel());
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.is_closed.store(true, SeqCst);
        drop(self.take_introduction());
        // A rank that serves a share waits for the others, and Ctrl-C must end that wait too.
        interruptible(py, |has_raised| {
            self.joined.get().inspect(|worker| worker.leave_unless(has_raised));
            Ok(())
        })
    }
}

impl Worker {
    fn join_with(
        &self,
        py: Python<'_>,
        join: impl FnOnce(&mut dyn FnMut() -> bool) -> Result<swml_worker::Worker, Error> + Send,
    ) -> PyResult<()> {
        interruptible(py, |has_raised| {
            let worker = join(&mut || has_raised() || self.is_cancelled.load(SeqCst))?;
            self.joined.get_or_init(|| worker);
            // A cancellation may have come too late for joining, and too early for the worker.
            if self.is_cancelled.load(SeqCst) {
                self.cancel();
            }
            Ok(())
        })
    }

    /// The lock is taken only with the GIL, so a forked child never inherits it held.
    fn take_introduction(&self) -> Option<Introduction> {
        self.introduction.lock().expect("no holder panics").take()
    }

    fn get(&self) -> Result<&swml_worker::Worker, Error> {
        let worker = self.joined.get().filter(|_| !self.is_closed.load(SeqCst));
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
