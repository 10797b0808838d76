//! The controller's handle on the poll threads.

use std::{
    io,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, Mutex},
    thread::{self, JoinHandle},
    time::Duration,
};

use core_affinity::CoreId;
use swml_switch::{Change, Nanos, PortId, Steering};

use crate::{Clock, Core, CorePlan, PortLane, Punted, handoff::CoreInbox, task::Mailbox};

struct Running {
    steering: Steering,
    mailbox: Arc<Mailbox<Core>>,
    /// The controller thread that is using the mailbox holds this. Cores never take it.
    turn: Mutex<()>,
    thread: JoinHandle<Box<Core>>,
}

/// The running cores. Dropping it stops them.
pub struct Dataplane {
    cores: Vec<Running>,
    inboxes: Arc<[CoreInbox]>,
    punted: Arc<Punted>,
    clock: Clock,
}

impl Dataplane {
    /// Starts a thread for each plan. A core sleeps once it has had no frame for `idle`.
    pub fn start(plans: Vec<CorePlan>, idle: Duration) -> io::Result<Self> {
        let mut dataplane = Self {
            cores: Vec::new(),
            inboxes: CoreInbox::all(plans.len())?,
            punted: Arc::new(Punted::new()?),
            clock: Clock::start(),
        };
        let idle = idle.as_nanos().try_into().unwrap_or(Nanos::MAX);
        for (index, plan) in plans.into_iter().enumerate() {
            let cpu = plan.cpu;
            dataplane.spawn(plan, idle)?;
            let Some(cpu) = cpu else { continue };
            let pin = |(cpu, is_pinned): &mut _, _: &mut Core| {
                *is_pinned = core_affinity::set_for_current(CoreId { id: *cpu });
            };
            if !dataplane.run_on(index, (cpu, false), pin).1 {
                return Err(io::Error::other(format!("cannot pin a thread to CPU {cpu}")));
            }
        }
        Ok(dataplane)
    }

    fn spawn(&mut self, plan: CorePlan, idle: Nanos) -> io::Result<()> {
        let steering = plan.settings.steering;
        let mailbox = Arc::new(Mailbox::new()?);
        let (inboxes, punted, clock) = (self.inboxes.clone(), self.punted.clone(), self.clock);
        let tasks = mailbox.clone();
        let run = move || {
            let mut core = Box::new(Core::new(plan, inboxes.clone(), punted));
            core.run(&tasks, &inboxes[steering.core], clock, idle);
            core
        };
        let thread =
            thread::Builder::new().name(format!("swml-core{}", steering.core)).spawn(|| {
                // A daemon that lacks a core would look alive and hang every job.
                catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(|_| std::process::abort())
            })?;
        self.cores.push(Running { steering, mailbox, turn: Mutex::default(), thread });
        Ok(())
    }

    pub fn cores(&self) -> usize {
        self.cores.len()
    }

    pub fn clock(&self) -> Clock {
        self.clock
    }

    pub fn punted(&self) -> &Punted {
        &self.punted
    }

    /// Has a core run `function` between two bursts, and returns `state` afterwards.
    ///
    /// `function` is part of the poll loop: it must be quick, and not allocate, free or block.
    pub fn run_on<S: Send + 'static>(
        &self,
        core: usize,
        state: S,
        function: fn(&mut S, &mut Core),
    ) -> S {
        let running = &self.cores[core];
        let _turn = running.turn.lock().expect("no caller panics");
        running.mailbox.send(&self.inboxes[core].doorbell, state, function)
    }

    /// As [`run_on`](Self::run_on), with one core after the other.
    pub fn run_on_each<S: Send + 'static>(&self, state: S, function: fn(&mut S, &mut Core)) -> S {
        (0..self.cores()).fold(state, |state, core| self.run_on(core, state, function))
    }

    /// Gives each core in turn the next of `lanes` for `port`, and drops the lanes that they had.
    pub fn replace_lanes(&self, port: PortId, lanes: impl IntoIterator<Item = PortLane>) {
        for (core, lane) in (0..self.cores()).zip(lanes) {
            let (_, _old_lane, loan) =
                self.run_on(core, (port, lane, 0), |(port, lane, loan), core| {
                    *loan = core.swap_lane(*port, lane);
                });
            let is_read = |(loan, is_read): &mut _, core: &mut Core| {
                *is_read = core.has_lent_before(*loan);
            };
            // Another core may still be reading frames in the old lane's buffers.
            while self.run_on(core, (loan, false), is_read).1 {
                thread::yield_now();
            }
        }
    }

    /// Returns once every core has made the changes, all between the same two bursts. After an
    /// error, none has.
    pub fn apply(&self, changes: &[Change]) -> io::Result<()> {
        let prepare = |core: &Running| -> io::Result<Vec<_>> {
            changes.iter().map(|change| change.prepare(core.steering)).collect()
        };
        let by_core: Vec<_> = self.cores.iter().map(prepare).collect::<io::Result<_>>()?;
        for (core, prepared) in by_core.into_iter().enumerate() {
            self.run_on(core, prepared, |prepared, core| {
                prepared.iter_mut().for_each(|change| core.pipeline.apply(change));
            });
        }
        Ok(())
    }
}

impl Drop for Dataplane {
    fn drop(&mut self) {
        self.run_on_each((), |(), core| core.is_stopping = true);
        // A core's lanes must outlive the other cores, which may be reading its frames.
        let join = |core: Running| core.thread.join().expect("a core that panics ends the process");
        drop(self.cores.drain(..).map(join).collect::<Vec<_>>());
    }
}
