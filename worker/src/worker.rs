//! [`Worker`], and the loop that runs a call by joining the protocol to a data path and a clock.

use std::{
    fmt, mem,
    net::SocketAddr,
    panic, thread,
    time::{Duration, Instant},
};

use nix::{
    errno::Errno,
    poll::{PollFd, PollFlags, ppoll},
};

use crate::{
    Element, Error, Options, Statistics,
    controller::{self, Controller},
    datapath::DataPath,
    error::failed_to,
    join::join,
    protocol::{Reducer, Values},
};

/// How long a call goes without a result before each look at whether the daemon still runs.
const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// How long a call polls after a reply. The next is likely to come sooner than a thread can sleep
/// and wake.
const SPIN_FOR: Duration = Duration::from_micros(300);
/// A yield that takes this long shows that a busy thread shares the CPU. Each yield then loses a
/// time slice, whereas a thread that wakes runs first, so calls stop polling for [`CONTENDED_FOR`].
const LONG_YIELD: Duration = Duration::from_millis(2);
const CONTENDED_FOR: Duration = Duration::from_secs(1);

/// One rank of a job.
pub struct Worker {
    path: Box<dyn DataPath>,
    reducer: Reducer,
    /// The controller's address, if the switch stops when its controller does. A Tofino runs on.
    daemon: Option<SocketAddr>,
    joined: Instant,
    /// Until then, the CPU is taken to be shared with a busy thread.
    contended_until: Duration,
    is_poisoned: bool,
}

impl Worker {
    /// Registers with the switch, and returns once every rank has.
    pub fn join(options: &Options) -> Result<Self, Error> {
        options.check()?;
        // The gRPC client's runtime cannot start on a thread that already has one.
        thread::scope(|scope| scope.spawn(|| Self::join_on_this_thread(options)).join())
            .unwrap_or_else(|panic| panic::resume_unwind(panic))
    }

    fn join_on_this_thread(options: &Options) -> Result<Self, Error> {
        let controller = Controller::connect(options)?;
        let switch = controller.describe()?;
        let (path, plan) = join(options, &controller, switch.as_ref())?;
        Ok(Self {
            path,
            reducer: Reducer::new(plan, options.timeout),
            daemon: switch.map(|_| controller.address),
            joined: Instant::now(),
            contended_until: Duration::ZERO,
            is_poisoned: false,
        })
    }

    /// Replaces each value with its sum over all ranks, which all get the same bits.
    ///
    /// Every rank must make the same calls in the same order, with the same type and length.
    /// `i32` sums wrap. `f32` sums are within [`float_error_bound`](crate::float_error_bound).
    ///
    /// After an error, `values` is a mixture of inputs and sums, and every later call fails.
    pub fn allreduce<T: Element>(&mut self, values: &mut [T]) -> Result<(), Error> {
        if mem::replace(&mut self.is_poisoned, true) {
            return Err(Error::Poisoned);
        }
        self.call(&mut T::values(values))?;
        self.is_poisoned = false;
        Ok(())
    }

    /// Bytes of values in each packet, as the ranks agreed.
    pub fn payload(&self) -> usize {
        self.reducer.plan().payload.bytes()
    }

    /// Packets in flight, as the ranks agreed.
    pub fn window(&self) -> usize {
        self.reducer.plan().window()
    }

    /// Returns the counts of packets since this worker joined.
    pub fn statistics(&self) -> Statistics {
        self.reducer.statistics()
    }

    fn call(&mut self, values: &mut Values) -> Result<(), Error> {
        let mut last_probe = self.joined.elapsed();
        let mut last_reply = last_probe;
        self.reducer.begin(values, last_probe)?;
        while !self.reducer.is_done() {
            self.path.send(&mut self.reducer, values, self.joined.elapsed())?;
            let now = self.joined.elapsed();
            if self.path.receive(&mut self.reducer, values, now)? {
                (last_probe, last_reply) = (now, now);
            } else if now - last_reply < SPIN_FOR && now >= self.contended_until {
                thread::yield_now();
                if self.joined.elapsed() - now > LONG_YIELD {
                    self.contended_until = now + CONTENDED_FOR;
                }
            } else {
                self.sleep(self.reducer.next_tick().saturating_sub(now))?;
            }
            // The time is from before the sockets were read, so that a process which was
            // not scheduled for a while does not take unread replies for lost ones.
            self.reducer.tick(now)?;

            if let Some(address) = self.daemon.filter(|_| now - last_probe > PROBE_INTERVAL) {
                last_probe = now;
                if controller::has_stopped(address) {
                    return Err(Error::SwitchStopped { address });
                }
            }
        }
        Ok(())
    }

    /// Sleeps for `duration`, or until a packet arrives.
    fn sleep(&self, duration: Duration) -> Result<(), Error> {
        let readable = |descriptor| PollFd::new(descriptor, PollFlags::POLLIN);
        let mut descriptors: Vec<_> = self.path.descriptors().into_iter().map(readable).collect();
        match ppoll(&mut descriptors, Some(duration.into()), None) {
            Ok(_) | Err(Errno::EINTR) => Ok(()),
            Err(errno) => Err(failed_to("wait for the switch")(errno)),
        }
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Worker").field("plan", &self.reducer.plan()).finish_non_exhaustive()
    }
}
