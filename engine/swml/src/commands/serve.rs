//! `swml serve`: the daemon.

use std::{panic, process};

use anyhow::{Context, Result};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use sd_notify::NotifyState;
use swml_admin::Endpoints;
use swml_config::ServeArgs;
use swml_control::{Listeners, Ports, Switch, drop_capabilities};
use swml_switch::{Address, sum};
use tokio::signal::unix::{SignalKind, signal};
use tracing::{info, warn};

pub fn run(args: &ServeArgs) -> Result<()> {
    let settings = args.resolve()?;
    crate::logging::start(&settings);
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

    let (switch, _running) = Switch::start(&settings, ports)?;
    let (Address { mac, ip, .. }, cpus) = (switch.address(), switch.cpus());
    info!(%mac, %ip, ?cpus, sum = sum::instruction_set(), "switch started");
    let _admin = endpoints.serve(&switch)?;
    listeners.serve(&switch)?;
    tell_systemd(NotifyState::Ready);
    controllers.iter().for_each(|address| info!("ready: the controller listens on {address}"));

    runtime.block_on(async {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    });
    info!("stopping");
    tell_systemd(NotifyState::Stopping);
    Ok(())
}

/// Does nothing unless systemd has started the daemon.
fn tell_systemd(state: NotifyState<'_>) {
    sd_notify::notify(&[state]).unwrap_or_else(|cause| warn!("cannot notify systemd: {cause}"));
}

/// A daemon that has lost a thread would look alive and hang its jobs.
fn end_process_on_panic() {
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        report(panic);
        process::abort();
    }));
}

/// The usual soft limit of 1024 is less than the controller's connections may need.
fn raise_descriptor_limit() {
    if let Ok((_, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        setrlimit(Resource::RLIMIT_NOFILE, hard, hard).ok();
    }
}
