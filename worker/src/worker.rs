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
    error::failed_to,
    join::join,
    link::Link,
    protocol::{Reducer, Values},
};

/// How long a call goes without a result before each look at whether the daemon still runs.
const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// After a reply the next is likely soon, and going to sleep and waking would take longer.
const SPIN_FOR: Duration = Duration::from_micros(300);
/// Yielding to a busy thread loses a whole time slice, while a sleeper that wakes goes first.
const LONG_YIELD: Duration = Duration::from_millis(2);
const CROWDED_FOR: Duration = Duration::from_secs(1);

/// One rank of a job.
pub struct Worker {
    link: Box<dyn Link>,
    reducer: Reducer,
    /// Set if the switch lives and dies with this controller, which a Tofino does not.
    daemon: Option<SocketAddr>,
    joined: Instant,
    /// Until then, the CPU is taken to be shared with a busy thread.
    crowded_until: Duration,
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
        let (link, plan) = join(options, &controller, switch.as_ref())?;
        Ok(Self {
            link,
            reducer: Reducer::new(plan, options.timeout),
            daemon: switch.map(|_| controller.address),
            joined: Instant::now(),
            crowded_until: Duration::ZERO,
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
        self.run(&mut T::values(values))?;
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

    pub fn statistics(&self) -> Statistics {
        self.reducer.statistics()
    }

    fn run(&mut self, values: &mut Values) -> Result<(), Error> {
        let mut last_probe = self.joined.elapsed();
        let mut last_reply = last_probe;
        self.reducer.begin(values, last_probe)?;
        while !self.reducer.is_done() {
            self.link.send(&mut self.reducer, values, self.joined.elapsed())?;
            let now = self.joined.elapsed();
            if self.link.receive(&mut self.reducer, values, now)? {
                (last_probe, last_reply) = (now, now);
            } else if now - last_reply < SPIN_FOR && now >= self.crowded_until {
                thread::yield_now();
                if self.joined.elapsed() - now > LONG_YIELD {
                    self.crowded_until = now + CROWDED_FOR;
                }
            } else {
                self.sleep(self.reducer.next_tick().saturating_sub(now))?;
            }
            // With the time from before the sockets were read, so that a process which was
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

    /// Until a packet arrives, at most.
    fn sleep(&self, duration: Duration) -> Result<(), Error> {
        let readable = |descriptor| PollFd::new(descriptor, PollFlags::POLLIN);
        let mut descriptors: Vec<_> = self.link.descriptors().into_iter().map(readable).collect();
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
