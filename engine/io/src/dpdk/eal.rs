//! DPDK's environment, which a process can start only once.

use std::{
    ffi::{CString, c_void},
    fs, slice,
    sync::OnceLock,
};

use nix::{
    sched::{sched_getaffinity, sched_setaffinity},
    unistd::Pid,
};

use super::{control::Eal, shim};
use crate::{OpenError, PortOptions};

/// Starts the EAL with this port's arguments, unless an earlier port has.
pub fn start(options: &PortOptions) -> Result<Eal, OpenError> {
    static STARTED: OnceLock<Result<(), String>> = OnceLock::new();
    let init = || init(&with_defaults(&options.eal_args, &options.cores, has_free_hugepages()));
    STARTED.get_or_init(init).clone().map_err(OpenError::Eal)?;
    // SAFETY: `init` has succeeded, in this call or an earlier one.
    Ok(unsafe { Eal::assume_started() })
}

fn init(arguments: &[String]) -> Result<(), String> {
    let failure =
        |cause: &dyn std::fmt::Display| format!("{:?}: {cause}", arguments[1..].join(" "));
    // DPDK keeps pointers to its arguments, so they are never freed.
    let leak = |argument: &String| CString::new(argument.as_str()).map(CString::into_raw);
    let mut argv =
        arguments.iter().map(leak).collect::<Result<Vec<_>, _>>().map_err(|e| failure(&e))?;
    argv.push(std::ptr::null_mut());

    // The EAL pins this thread, and every thread that it starts later would inherit that.
    let this_thread = Pid::from_raw(0);
    let affinity = sched_getaffinity(this_thread).map_err(|error| failure(&error))?;
    // SAFETY: `argv` holds that many C strings, and `STARTED` lets only one call through.
    let status = unsafe { shim::swml_init(arguments.len() as i32, argv.leak().as_mut_ptr()) };
    sched_setaffinity(this_thread, &affinity).map_err(|error| failure(&error))?;
    shim::check(status).map_err(|error| failure(&error))?;
    // From here on a driver may log under a lock, where it must not wait for standard error.
    // SAFETY: `log` is a write function as `fopencookie` takes one, and uses no cookie.
    shim::check(unsafe { shim::swml_redirect_log(log) }).map_err(|error| failure(&error))
}

unsafe extern "C" fn log(_: *mut c_void, text: *const u8, len: usize) -> isize {
    // SAFETY: the C library passes a buffer of `len` bytes, which lasts for this call.
    let text = String::from_utf8_lossy(unsafe { slice::from_raw_parts(text, len) });
    tracing::warn!("DPDK: {}", text.trim_end());
    len.cast_signed()
}

fn has_free_hugepages() -> bool {
    let sizes = fs::read_dir("/sys/kernel/mm/hugepages").into_iter().flatten().flatten();
    let mut free =
        sizes.filter_map(|size| fs::read_to_string(size.path().join("free_hugepages")).ok());
    free.any(|count| count.trim() != "0")
}

/// Adds what the operator left unsaid, so that DPDK starts no idle threads, leaves no files, and
/// does not collide with another DPDK process.
fn with_defaults(given: &[String], cores: &[usize], has_hugepages: bool) -> Vec<String> {
    let says =
        |options: &[&str]| given.iter().any(|word| options.iter().any(|o| word.starts_with(o)));
    let mut arguments = vec!["swml".to_string()];
    let mut add = |unless: &[&str], words: &[&str]| {
        if !says(unless) {
            arguments.extend(words.iter().map(|word| word.to_string()));
        }
    };
    // DPDK keeps its own threads off the CPUs of its one lcore.
    let cores = cores.iter().map(usize::to_string).collect::<Vec<_>>().join(",");
    add(&["-l", "-c", "--lcores", "--main-lcore"], &["--lcores", &format!("0@({cores})")]);
    add(&["--telemetry", "--no-telemetry"], &["--no-telemetry"]);
    let sharing = ["--file-prefix", "--proc-type", "--in-memory", "--no-shconf"];
    let huge = ["--huge", "--socket-mem", "--in-memory", "--single-file-segments"];
    if says(&["--no-huge"]) || !(has_hugepages || says(&huge)) {
        add(&["--no-huge"], &["--no-huge"]);
        add(&["-m"], &["-m", "512"]);
        add(&sharing, &["--no-shconf"]);
    } else {
        add(&[&sharing[..], &["--huge", "--legacy-mem"]].concat(), &["--in-memory"]);
    }
    arguments.extend_from_slice(given);
    arguments
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn defaults_fill_only_what_was_left_unsaid() {
        let complete = |given: &str, has_hugepages| {
            let given: Vec<_> = given.split_whitespace().map(String::from).collect();
            with_defaults(&given, &[3, 5], has_hugepages)[1..].join(" ")
        };
        assert_eq!(complete("", true), "--lcores 0@(3,5) --no-telemetry --in-memory");
        assert_eq!(
            complete("", false),
            "--lcores 0@(3,5) --no-telemetry --no-huge -m 512 --no-shconf"
        );
        for all in
            ["-l0 --telemetry --no-huge -m 64 --file-prefix=a", "-c1 --telemetry --huge-dir /a"]
        {
            assert_eq!((complete(all, true), complete(all, false)), (all.into(), all.into()));
        }
    }
}
