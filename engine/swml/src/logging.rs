//! Sets up the daemon's log.

use std::{
    env,
    io::{IsTerminal, stderr},
};

use swml_config::{LogFormat, Settings};
use tracing::Level;
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

/// Sends the daemon's log to standard error.
pub fn start(settings: &Settings) {
    let dependencies = settings.log_level.min(Level::WARN);
    let filter = Targets::new().with_default(dependencies).with_target("swml", settings.log_level);
    let has_colour = stderr().is_terminal() && env::var_os("NO_COLOR").is_none();
    // A closed or full standard error must not stop the switch.
    let layer = fmt::layer()
        .with_writer(stderr)
        .with_ansi(has_colour)
        .with_target(false)
        .log_internal_errors(false);
    let registry = tracing_subscriber::registry().with(filter);
    match settings.log_format {
        LogFormat::Text => registry.with(layer).init(),
        LogFormat::Json => registry.with(layer.json().flatten_event(true)).init(),
    }
}
