//! Events, after OpenSM's event plugins, and the sinks that they go to.
//!
//! Each sink has a thread and a bounded queue, so publishing never waits for one.

mod event;
mod json_lines;
#[allow(unsafe_code)]
mod plugin;
mod publisher;

use std::{io, path::PathBuf};

pub use event::{Event, PortData, PortErrors, PortWait, Reading, Trap};
pub use publisher::{Publisher, Sinks};

/// Why a sink could not start.
#[derive(Debug, thiserror::Error)]
pub enum SinkError {
    #[error("cannot write events to {path:?}: {cause}; give --events a writable file")]
    File { path: PathBuf, cause: io::Error },
    #[error("cannot load plugin {path:?}: {cause}; build it against swml_plugin.h with -shared")]
    Load { path: PathBuf, cause: libloading::Error },
    #[error(
        "plugin {path:?} has interface version {found}, but this swml has version {}: rebuild it \
         against this release's swml_plugin.h",
        plugin::VERSION
    )]
    Version { path: PathBuf, found: u32 },
    #[error("plugin {path:?} refused to start: its swml_plugin_create returned {status}")]
    Refused { path: PathBuf, status: i32 },
    #[error("cannot start a thread for events: {0}")]
    Thread(io::Error),
}

trait Sink {
    fn report(&mut self, record: &event::Record) -> io::Result<()>;
}
