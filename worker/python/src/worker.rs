//! A worker that Python's threads share. It exists before it joins, so that joining can be cancelled.

use std::{
    process,
    sync::{
        Mutex, MutexGuard, OnceLock, PoisonError,
        atomic::{AtomicBool, Ordering::SeqCst},
        mpsc::{self, RecvTimeoutError},
    },
    thread,
    time::Duration,
};

use pyo3::prelude::*;
use swml_worker::{Canceller, Error, Op, Options, Reduction};

use crate::{
    call::Call,
    memory::{Memory, with_type},
    signals::{interruptible, is_in_handler},
};

const CHECK_SIGNALS_EVERY: Duration = Duration::from_millis(100);

#[pyclass(frozen, module = "swml._native")]
pub struct Worker {
    joined: Mutex<Option<swml_worker::Worker>>,
    canceller: OnceLock<Canceller>,
    is_cancelled: AtomicBool,
    /// A forked child must not take the lock, which another thread may have held at the fork.
    process: u32,
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Settings {
    controller: String,
    rank: Option<usize>,
    workers: Option<usize>,
    job: Option<String>,
    embed: bool,
    rendezvous: Option<String>,
    interface: Option<String>,
    timeout: f64,
    call_timeout: Option<f64>,
}

/// The counts of packets, retransmissions, queries and ignored replies, and the shares.
type Statistics = (u64, u64, u64, u64, Vec<(String, bool, f32)>);

#[pymethods]
impl Worker {
    #[new]
    fn new() -> Self {
        let (joined, canceller, is_cancelled) = Default::default();
        Self { joined, canceller, is_cancelled, process: process::id() }
    }

    fn join(&self, py: Python<'_>, settings: Settings) -> PyResult<()> {
        interruptible(py, |has_raised| {
            let should_stop = || has_raised() || self.is_cancelled.load(SeqCst);
            let worker = swml_worker::Worker::join_unless(&settings.options()?, should_stop)?;
            self.canceller.get_or_init(|| worker.canceller());
            if self.is_cancelled.load(SeqCst) {
                return Err(Error::Cancelled);
            }
            *self.lock()? = Some(worker);
            Ok(())
        })
    }

    fn allreduce(&self, py: Python<'_>, mut memory: Memory, op: &str, bf16: bool) -> PyResult<()> {
        interruptible(py, |has_raised| {
            let reduction = reduction(op, bf16)?;
            self.with(|worker| {
                with_type!(memory, T => {
                    worker.allreduce_unless::<T>(memory.as_mut(), reduction, has_raised)?
                })
            })
        })
    }

    fn start(&self, py: Python<'_>, memory: Memory, op: &str, bf16: bool) -> PyResult<Call> {
        interruptible(py, |_| {
            let reduction = reduction(op, bf16)?;
            self.with(|worker| {
                with_type!(memory, T => Call::new(worker.start_in_place::<T, _>(memory, reduction)))
            })
        })
    }

    fn statistics(&self, py: Python<'_>) -> PyResult<Statistics> {
        let (counts, shares) =
            interruptible(py, |_| self.with(|worker| Ok((worker.statistics(), worker.shares()))))?;
        let shares = shares.iter().map(|it| (it.address.to_string(), it.is_embedded, it.fraction));
        let swml_worker::Statistics { packets_sent, retransmissions, queries, .. } = counts;
        Ok((packets_sent, retransmissions, queries, counts.ignored_replies, shares.collect()))
    }

    fn cancel(&self) {
        self.is_cancelled.store(true, SeqCst);
        self.canceller.get().filter(|_| self.process == process::id()).inspect(|it| it.cancel());
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        if self.process != process::id() {
            return Ok(());
        }
        // Another thread's blocking call would keep the lock until its timeout.
        if self.joined.try_lock().is_err() {
            self.cancel();
        }
        interruptible(py, |has_raised| {
            let Some(worker) = self.lock().ok().and_then(|mut it| it.take()) else { return Ok(()) };
            // A rank that serves a share waits for the others, and Ctrl-C must end that wait too.
            let (alive, ended) = mpsc::channel::<()>();
            thread::spawn(move || drop((worker, alive)));
            while ended.recv_timeout(CHECK_SIGNALS_EVERY) == Err(RecvTimeoutError::Timeout)
                && !has_raised()
            {}
            Ok(())
        })
    }
}

impl Worker {
    /// It may wait for another thread's call, so the caller must have released the GIL.
    fn lock(&self) -> Result<MutexGuard<'_, Option<swml_worker::Worker>>, Error> {
        let refusal = if self.process != process::id() {
            "this process is a fork of the one that joined the job: make calls in that one"
        } else if is_in_handler() && self.joined.try_lock().is_err() {
            "a signal handler cannot use a worker that is in a call: set a flag, and act on it later"
        } else {
            return Ok(self.joined.lock().unwrap_or_else(PoisonError::into_inner));
        };
        Err(Error::Invalid(refusal.into()))
    }

    fn with<T>(
        &self,
        action: impl FnOnce(&mut swml_worker::Worker) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let closed = || Error::Invalid("the worker has been closed: join again".into());
        action(self.lock()?.as_mut().ok_or_else(closed)?)
    }
}

impl Settings {
    fn options(self) -> Result<Options, Error> {
        // The worker refuses a timeout of zero, and says which are allowed.
        let duration = |seconds| Duration::try_from_secs_f64(seconds).unwrap_or_default();
        let mut options = Options::or_from_launcher(self.controller, self.rank, self.workers)?;
        options.job = self.job;
        options.embed = self.embed;
        options.rendezvous = self.rendezvous;
        options.interface = self.interface;
        options.timeout = duration(self.timeout);
        options.call_timeout = self.call_timeout.map(duration);
        Ok(options)
    }
}

fn reduction(op: &str, bf16_on_wire: bool) -> Result<Reduction, Error> {
    let op = match op {
        "sum" => Op::Sum,
        "avg" => Op::Avg,
        "min" => Op::Min,
        "max" => Op::Max,
        _ => {
            return Err(Error::Invalid(format!(
                "the operator is sum, avg, min or max, not {op:?}"
            )));
        }
    };
    Ok(if bf16_on_wire { Reduction::bf16_on_wire(op) } else { op.into() })
}
