//! Sets up the log of the daemon, or of a worker.

use std::{
    env,
    io::{IsTerminal, stderr},
};

use swml_admin::log;
use swml_config::{LogFormat, Settings};
use swml_worker::Environment;
use tracing::Level;
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

/// Dropping it writes what is left of the daemon's log.
pub struct Log(());

impl Drop for Log {
    fn drop(&mut self) {
        log::flush();
    }
}

/// Queues the daemon's log for standard error, until [`log::start_writing`].
pub fn start(settings: &Settings) -> Log {
    let dependencies = settings.log_level.min(Level::WARN);
    let filter = Targets::new().with_default(dependencies).with_target("swml", settings.log_level);
    let has_colour = stderr().is_terminal() && env::var_os("NO_COLOR").is_none();
    let layer = fmt::layer()
        .with_writer(|| log::Writer)
        .with_ansi(has_colour)
        .with_target(false)
        .log_internal_errors(false);
    let registry = tracing_subscriber::registry().with(filter);
    match settings.log_format {
        LogFormat::Text => registry.with(layer).init(),
        LogFormat::Json => registry.with(layer.json().flatten_event(true)).init(),
    }
    Log(())
}

/// Sends what a worker has to say, such as what it waits for, to standard error.
pub fn start_for_worker() {
    let layer = fmt::layer().with_writer(stderr).with_ansi(false).with_target(false).without_time();
    // Joining reports a variable that is malformed.
    let filter = Environment::read().log_filter(Level::INFO.into());
    // It would panic in reporting that standard error is closed.
    let layer = layer.with_level(false).log_internal_errors(false);
    tracing_subscriber::registry().with(filter).with(layer).init();
}
