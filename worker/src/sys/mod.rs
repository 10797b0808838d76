//! What the worker needs from its process and its host.

pub mod allowance;
mod clock;
mod environment;
mod float_mode;
pub mod fork;
pub mod grpc;
pub mod launcher;
mod log;
pub mod networks;
pub mod routes;

use std::thread::{self, JoinHandle};

pub use clock::Clock;
pub use environment::Environment;
pub use float_mode::DefaultFloatMode;
use nix::sys::signal::{SigSet, SigmaskHow};
use swml_worker_core::{Error, failed_to};

/// Starts a thread that takes no signals. The program's handlers then stay on its own threads, and
/// a write to a daemon that has died does not kill it with SIGPIPE.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>, Error> {
    let before = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK).expect("the mask is valid");
    let spawned = thread::Builder::new().name(name.into()).spawn(move || {
        let _mode = DefaultFloatMode::enter();
        work();
    });
    before.thread_set_mask().expect("the mask is valid");
    spawned.map_err(failed_to("start a thread"))
}
