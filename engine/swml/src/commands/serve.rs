//! `swml serve`: the daemon.

use std::{backtrace::Backtrace, io::Write, panic, process, time::Duration};

use anyhow::{Context, Result};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use sd_notify::NotifyState;
use swml_admin::{Endpoints, log};
use swml_config::ServeArgs;
use swml_control::{Listeners, Ports, Switch, drop_capabilities};
use swml_switch::{Address, sum};
use tokio::{
    signal::unix::{SignalKind, signal},
    time::{Instant, sleep},
};
use tracing::{info, warn};

const DRAIN_CHECK_EVERY: Duration = Duration::from_millis(20);
/// Jobs move in a few round trips, unless one of their ranks is stopped or cut off.
const MOVE_TIMEOUT: Duration = Duration::from_secs(3);

pub fn run(args: &ServeArgs) -> Result<()> {
    let settings = args.resolve()?;
    let _log = crate::logging::start(&settings);
    settings.notes.iter().for_each(|note| warn!("{note}"));
    end_process_on_panic();
    raise_descriptor_limit();

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let _context = runtime.enter();
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;

    let listeners = Listeners::bind(&settings.listen)?;
    let controllers: Vec<_> = listeners.addresses().collect();
    let endpoints = Endpoints::open(&settings)?;
    let ports = Ports::open(&settings, controllers.iter().map(|address| address.port()).collect())?;
    drop_capabilities(&settings).context("cannot drop capabilities")?;
    log::start_writing().context("cannot start a thread for the log")?;

    let (switch, _running) = Switch::start(&settings, ports)?;
    let (Address { mac, ip, .. }, cpus) = (switch.address(), switch.cpus());
    info!(%mac, %ip, ?cpus, sum = sum::instruction_set(), "daemon started");
    let _admin = endpoints.serve(&switch)?;
    // Whoever sees that the daemon is ready can then read the warnings from its start.
    log::flush();
    listeners.serve(&switch)?;
    tell_systemd(NotifyState::Ready);
    controllers.iter().for_each(|address| info!("ready: the controller listens on {address}"));

    runtime.block_on(async {
        let may_drain = tokio::select! {
            _ = terminate.recv() => true,
            _ = interrupt.recv() => false,
        };
        tell_systemd(NotifyState::Stopping);
        if may_drain {
            tokio::select! {
                () = drain(&switch, settings.drain) => {}
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
        }
    });
    info!("stopping");
    Ok(())
}

/// Returns when no job is running any more. Those that cannot move have only until `limit`.
async fn drain(switch: &Switch, limit: Duration) {
    let (began, jobs) = (Instant::now(), switch.running_jobs());
    switch.start_draining();
    let longest = limit.max(MOVE_TIMEOUT);
    info!(jobs, "draining for up to {longest:?}; a second signal stops it");
    while let jobs @ 1.. = switch.running_jobs() {
        let limit = if switch.has_moving_jobs() { longest } else { limit };
        if began.elapsed() >= limit {
            return warn!(
                jobs,
                "jobs are still running (see --drain): named ones over UDP go on when they have \
                 another share, and the rest will fail"
            );
        }
        sleep(DRAIN_CHECK_EVERY).await;
    }
}

/// Does nothing unless systemd has started the daemon.
fn tell_systemd(state: NotifyState<'_>) {
    sd_notify::notify(&[state]).unwrap_or_else(|cause| warn!("cannot notify systemd: {cause}"));
}

/// A daemon that has lost a thread would look alive and hang its jobs.
fn end_process_on_panic() {
    panic::set_hook(Box::new(|panic| {
        log::Writer.write_all(format!("swml {panic}\n{}\n", Backtrace::capture()).as_bytes()).ok();
        log::flush();
        process::abort();
    }));
}

/// The usual soft limit of 1024 is less than the controller's connections may need.
fn raise_descriptor_limit() {
    if let Ok((_, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        setrlimit(Resource::RLIMIT_NOFILE, hard, hard).ok();
    }
}
