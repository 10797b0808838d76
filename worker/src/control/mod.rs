//! The control thread. It runs the rank's [`Membership`], and owns its other threads and its share.

mod config;
mod machine;
mod meeting_point;

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc, Mutex,
        mpsc::{self, RecvTimeoutError::Timeout},
    },
    task::Wake,
    time::{Duration, Instant},
};

use machine::Machine;
pub use meeting_point::MeetingPoint;
use swml_worker_core::{
    Calls, Error, NO_TIMEOUT, failed_to,
    membership::{Agreement, Joined, Membership},
};
use tokio::{runtime, sync::Notify, time::sleep};

use crate::{
    options::Options,
    run::{CHECK_EVERY, Crew, Opened, Turns},
    sys::{self, Clock},
    tofino::{self, Controller},
};

/// A join that was stopped has this long to withdraw its claim, before the caller goes on without it.
const WITHDRAWAL_TIMEOUT: Duration = Duration::from_secs(1);
/// While anything is timed, the clock is read this often, so that it can tell a suspension from a sleep.
const MAX_SLEEP: Duration = Duration::from_secs(1);

/// What the ranks have settled on, and the first thread's loop.
type Ready = (Arc<Agreement>, Arc<Turns>);

#[derive(Default)]
struct Signals {
    /// The calls have something for the membership to do.
    errand: Notify,
    /// The program will not wait for the other ranks any longer.
    abort: Notify,
    /// The program is done with the worker.
    release: Notify,
}

impl Wake for Signals {
    fn wake(self: Arc<Self>) {
        self.errand.notify_one();
    }
}

/// The program's end of the thread.
pub struct Control {
    pub calls: Arc<Calls>,
    signals: Arc<Signals>,
    /// It gets one message if joining ends well, and is closed when the thread has nothing left.
    progress: Mutex<mpsc::Receiver<Ready>>,
}

impl Control {
    pub fn join(
        options: Options,
        meeting_point: Option<MeetingPoint>,
        mut should_stop: impl FnMut() -> bool,
    ) -> Result<(Self, Ready), Error> {
        let (signals, (ready, progress)) = (Arc::<Signals>::default(), mpsc::channel());
        let calls = Calls::new(signals.clone().into());
        let (for_thread, of_thread) = (calls.clone(), signals.clone());
        sys::spawn("swml-control", move || {
            let run = || run(&options, meeting_point, &for_thread, &of_thread, &ready);
            let outcome = catch_unwind(AssertUnwindSafe(run)).unwrap_or(Err(Error::Bug));
            outcome.unwrap_or_else(|error| for_thread.end(error));
        })?;
        loop {
            match progress.recv_timeout(CHECK_EVERY) {
                Ok(ready) => {
                    return Ok((Self { calls, signals, progress: Mutex::new(progress) }, ready));
                }
                Err(Timeout) if should_stop() => {
                    calls.end(Error::Cancelled);
                    signals.release.notify_one();
                    progress.recv_timeout(WITHDRAWAL_TIMEOUT).ok();
                    return Err(Error::Cancelled);
                }
                Err(Timeout) => {}
                Err(_) => return Err(calls.failure().unwrap_or(Error::Bug)),
            }
        }
    }

    /// The calls must have been closed.
    pub fn wait_until_gone(&self, mut should_stop: impl FnMut() -> bool) {
        self.signals.release.notify_one();
        let wait = || self.progress.lock().expect("no holder panics").recv_timeout(CHECK_EVERY);
        while matches!(wait(), Err(Timeout)) {
            if should_stop() {
                self.signals.abort.notify_one();
            }
        }
    }
}

/// The thread's whole life.
fn run(
    options: &Options,
    mut meeting_point: Option<MeetingPoint>,
    calls: &Arc<Calls>,
    signals: &Signals,
    ready: &mpsc::Sender<Ready>,
) -> Result<(), Error> {
    let started = Instant::now();
    let config = config::configure(options, &mut meeting_point, &|| calls.failure().is_some())?;
    let runtime = runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(failed_to("start the gRPC client"))?;
    let mut clock = Clock::new(started);
    let mut membership = Membership::new(config, calls.clone(), clock.now());
    let (mut machine, mut has_joined) = (Machine::new(options, Crew::new(calls.clone())), false);
    while let Some(joined) =
        runtime.block_on(follow(&mut membership, &mut machine, signals, &mut clock))
    {
        let opened = match joined {
            Joined::Named(agreement) => machine.connect(agreement),
            Joined::Regrouped(agreement) => {
                machine.regroup(agreement);
                continue;
            }
            Joined::Stock((address, _)) if options.needs_native => Err(Error::Invalid(format!(
                "the switch at {address} has only the Tofino's format: name a daemon, or none"
            ))),
            Joined::Stock((address, daemon)) => {
                let channel = machine.channel(address);
                // Until there are calls, the only errand is to give up.
                let (runtime, stop, deadline) =
                    (&runtime, &signals.errand, started + options.timeout);
                let controller = Controller { address, channel, runtime, options, deadline, stop };
                tofino::set_up(options, &controller, daemon.as_ref())
            }
        };
        match opened.and_then(|opened| start_threads(opened, &mut machine.crew)) {
            Ok(opened) => has_joined = ready.send(opened).is_ok(),
            Err(error) => calls.end(error),
        }
    }
    calls.dismiss();
    machine.crew.join();
    if has_joined {
        // After a failure too, the other ranks can finish earlier calls for as long as the share is up.
        runtime.block_on(signals.release.notified());
    }
    drop(machine);
    // A name server may still owe an answer.
    runtime.shutdown_background();
    Ok(())
}

/// Runs the membership until it has joined or regrouped, or is gone.
async fn follow(
    membership: &mut Membership,
    machine: &mut Machine<'_>,
    signals: &Signals,
    clock: &mut Clock,
) -> Option<Joined> {
    loop {
        let joined = membership.poll(clock.now(), machine);
        if joined.is_some() || membership.is_gone() {
            return joined;
        }
        let tick = membership.next_tick();
        let pause = tick.map_or(NO_TIMEOUT, |tick| tick.saturating_sub(clock.now()).min(MAX_SLEEP));
        let event = tokio::select! {
            event = machine.next_event() => Some(event),
            () = sleep(pause), if tick.is_some() => None,
            () = signals.errand.notified() => None,
            () = signals.abort.notified(), if membership.has_left() => return None,
        };
        let now = clock.after_sleep(pause);
        event.into_iter().for_each(|event| membership.handle(event, now, machine));
    }
}

fn start_threads(opened: Opened, crew: &mut Crew) -> Result<Ready, Error> {
    let agreement = opened.agreement.clone();
    crew.grow(agreement.threads)?;
    crew.assign(opened);
    Ok((agreement, crew.first()))
}
