//! What all sinks have in common.

use std::{io, path::PathBuf};

use crate::event::Record;

/// The version of `plugin/swml_plugin.h` that this daemon implements.
pub const PLUGIN_VERSION: u32 = 1;

/// Why a sink could not start.
#[derive(Debug, thiserror::Error)]
pub enum SinkError {
    #[error("cannot write events to {path:?}: {cause}; give --events a writable file")]
    File { path: PathBuf, cause: io::Error },
    #[error("cannot load plugin {path:?}: {cause}; build it against swml_plugin.h with -shared")]
    Load { path: PathBuf, cause: libloading::Error },
    #[error(
        "plugin {path:?} has interface version {found}, but this swml has version {PLUGIN_VERSION}: \
         rebuild it against this release's swml_plugin.h"
    )]
    Version { path: PathBuf, found: u32 },
    #[error("plugin {path:?} refused to start: its swml_plugin_create returned {status}")]
    Refused { path: PathBuf, status: i32 },
    #[error("cannot start a thread for events: {0}")]
    Thread(io::Error),
}

/// A place that events go to.
pub trait Sink {
    fn report(&mut self, record: &Record) -> io::Result<()>;
}
