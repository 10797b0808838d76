//! The harness that the suites in `tests/tests` share. `docs/internals/testing.md` shows how to use it.
//!
//! It shares no packet code with the engine, so that one mistake cannot be made on both sides.
//! Everything here panics on failure, and everything it starts ends with the test.

mod controller;
mod daemon;
mod faulty_switch;
pub mod frames;
mod guest;
mod job;
pub mod nccl;
pub mod nccl_net;
mod netns;
mod peer;
mod process;
mod rule;
mod skip;
mod topology;
pub mod tshark;

use std::{
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

pub use controller::{Controller, Pending};
pub use daemon::{Daemon, swml_binary};
pub use faulty_switch::{Faults, FaultySwitch, Harm};
pub use frames::Station;
pub use guest::{Guest, Hardware, Kernel, Nic, Running, prepared};
pub use job::{Job, Launch, ROUND_OF_CALLS};
pub use netns::Netns;
pub use peer::Peer;
pub use process::{Finished, Process};
pub use rule::Rule;
pub use skip::{has_program, has_root, skip};
pub use topology::{Lan, Link, Loopback, Veth};

/// How long anything that should happen may take. It is generous, for loaded machines.
pub const TIMEOUT: Duration = Duration::from_secs(60);

/// Polls until `attempt` gives a value.
#[track_caller]
pub fn wait_for<T>(what: &str, attempt: impl FnMut() -> Option<T>) -> T {
    wait_for_within(TIMEOUT, what, attempt)
}

/// As [`wait_for`], for things that may take longer than [`TIMEOUT`].
#[track_caller]
pub fn wait_for_within<T>(
    limit: Duration,
    what: &str,
    mut attempt: impl FnMut() -> Option<T>,
) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(start.elapsed() < limit, "gave up waiting for {what}");
        let pause = start.elapsed() / 4;
        thread::sleep(pause.clamp(Duration::from_millis(1), Duration::from_millis(250)));
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, || condition().then_some(()));
}

/// Runs scenarios that mostly wait at the same time. Each has a thread with its name, and all of
/// them run to their end.
#[macro_export]
macro_rules! side_by_side {
    ($($scenario:expr),+ $(,)?) => {
        std::thread::scope(|scope| {
            $(let named = std::thread::Builder::new().name(stringify!($scenario).into());
            named.spawn_scoped(scope, || $scenario).unwrap();)+
        })
    };
}

/// A file in `tests/captures`.
pub fn capture_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("captures").join(name)
}
