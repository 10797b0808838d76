//! Leaves this process's jobs, if it ends well without leaving them.
//!
//! The other ranks may still lack their last results. Those may be in this process's share, or have
//! to be reduced again from its values.

#![allow(unsafe_code, reason = "only the C library knows of the exit")]

use std::{
    ffi::{c_int, c_void},
    panic::catch_unwind,
    ptr::null_mut,
    sync::{
        Arc, Mutex, Once, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use swml_worker::Worker;

static WORKERS: Mutex<Vec<Weak<Worker>>> = Mutex::new(Vec::new());
static HAS_FAILED: AtomicBool = AtomicBool::new(false);

/// This runs after the program's `atexit` handlers and destructors, which may still make calls.
#[used]
#[unsafe(link_section = ".fini_array")]
static AT_UNLOAD: extern "C" fn() = leave_all;

unsafe extern "C" {
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

/// Makes the handle of a worker, which leaves at exit.
pub fn watch(worker: Worker) -> Arc<Worker> {
    static ONCE: Once = Once::new();
    let worker = Arc::new(worker);
    // SAFETY: The library is never unloaded, so the handler is still there at exit.
    ONCE.call_once(|| _ = unsafe { on_exit(note_status, null_mut()) });
    let mut workers = WORKERS.lock().expect("no holder panics");
    workers.retain(|worker| worker.strong_count() > 0);
    workers.push(Arc::downgrade(&worker));
    worker
}

extern "C" fn note_status(status: c_int, _: *mut c_void) {
    HAS_FAILED.store(status != 0, Relaxed);
}

extern "C" fn leave_all() {
    // A process that has failed ends at once, so that its launcher learns of that.
    if HAS_FAILED.load(Relaxed) {
        return;
    }
    _ = catch_unwind(|| {
        // A forked child may have inherited the lock held, with no thread that would release it.
        let workers = WORKERS.try_lock().map(|workers| workers.clone()).unwrap_or_default();
        workers.iter().filter_map(Weak::upgrade).for_each(|worker| worker.leave_unless(|| false));
    });
}
