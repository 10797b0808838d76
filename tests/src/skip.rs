//! A test that cannot run says so, and in CI it fails.

use std::{env, io, io::Write, thread};

use nix::sched::{CloneFlags, unshare};

/// Returns from the test, which is reported as skipped, unless it can make namespaces.
#[macro_export]
macro_rules! require_root {
    () => {
        if !$crate::has_root() {
            return;
        }
    };
}

/// Reports that the current test needs `what` and will not run. `tests/run` lists these lines.
pub fn skip(what: &str) {
    let line = format!("SKIPPED {}: needs {what}\n", thread::current().name().unwrap_or("a test"));
    assert!(env::var("CI").as_deref() != Ok("true"), "{line}and no test may be skipped in CI");
    // The test runner hides what `eprintln!` prints.
    io::stderr().write_all(line.as_bytes()).unwrap();
}

/// Whether namespaces can be made, which root in a container may not. If not, it calls [`skip`].
pub fn has_root() -> bool {
    let allowed = thread::spawn(|| unshare(CloneFlags::CLONE_NEWNET)).join().unwrap().is_ok();
    if !allowed {
        skip("root");
    }
    allowed
}

/// Whether `program` is on the `PATH`. If not, it calls [`skip`].
pub fn has_program(program: &str) -> bool {
    let path = env::var_os("PATH").unwrap_or_default();
    let found = env::split_paths(&path).any(|directory| directory.join(program).is_file());
    if !found {
        skip(program);
    }
    found
}
