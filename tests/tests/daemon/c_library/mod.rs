//! `libswml` and its installation. The cases themselves are in `cases.c` and `segments.c`.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
};

use nix::sys::signal::Signal;
use swml_tests::{Lan, Loopback, Netns, Process, has_program, has_root, wait_until};

use crate::{
    installed::{bytes_received, compile, make_install, prefix},
    worker::tampering::Rule,
};

pub fn has_toolchain() -> bool {
    ["make", "c++", "pkg-config"].into_iter().all(has_program)
}

static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| {
    let source = "tests/tests/daemon/c_library/cases.c";
    compile("c-cases", "cc -std=c11 -pedantic -pthread", source, Some("swml"))
});

static SEGMENTS: LazyLock<PathBuf> = LazyLock::new(|| {
    let source = "tests/tests/daemon/c_library/segments.c";
    compile("c-segments", "cc -std=c11 -pedantic -pthread", source, Some("swml"))
});

fn case(name: &str, loopback: &Loopback) -> Command {
    case_of(&PROGRAM, name, loopback)
}

fn case_of(program: &Path, name: &str, loopback: &Loopback) -> Command {
    let mut command = Netns::machine().command(program);
    command.arg(name).env("SWML_CONTROLLER", loopback.controller_address().to_string());
    command
}

/// Starts a rank on each of two hosts, which have no daemon.
fn start_on_hosts(name: &str, lan: &Lan) -> [Process; 2] {
    [0, 1].map(|rank| {
        let mut command = lan.workers[rank].command(&*PROGRAM);
        command.arg(name).env("RANK", rank.to_string()).env_remove("SWML_CONTROLLER");
        command.envs([("WORLD_SIZE", "2"), ("SWML_JOB", name), ("SWML_RENDEZVOUS", "198.18.0.1")]);
        Process::spawn(command)
    })
}

macro_rules! cases {
    ($program:ident: $($name:ident),+ $(,)?) => {$(
        #[test]
        fn $name() {
            if has_toolchain() {
                let loopback = Loopback::claim();
                let _daemon = loopback.serve("");
                Process::run(case_of(&$program, stringify!($name), &loopback)).success();
            }
        }
    )+};
}

cases!(
    PROGRAM:
    every_type_and_operator,
    many_calls_in_flight,
    embedded_shares_and_the_tofino_format,
    calls_that_share_memory_run_in_order,
    a_bad_argument_leaves_earlier_calls_alone,
    ranks_join_through_their_own_all_gather,
    a_failure_in_joining_through_holds_no_rank_up,
    the_flags_win_over_the_variable,
    a_bad_argument_ends_the_job,
    bad_options_are_named,
    different_calls_are_a_mismatch,
    cancelling_ends_a_blocked_call,
    the_program_can_end_a_wait,
    a_handle_outlives_its_worker,
    a_forked_child_leaves_the_job_alone,
    the_workers_threads_take_no_signals,
    gpu_memory_is_refused,
);

cases!(
    SEGMENTS:
    each_rank_gets_its_segment,
    every_rank_gets_every_bit,
    mxfp8_rounds_within_its_bound,
    bad_segments_and_types_are_refused,
    different_patterns_are_a_mismatch,
);

#[test]
fn ranks_that_join_through_their_own_all_gather_need_no_daemon() {
    if has_root() && has_toolchain() {
        let host = Netns::private();
        let mut command = host.command(&*PROGRAM);
        command.arg("ranks_join_through_their_own_all_gather");
        command.env("SWML_EMBED", "1").env_remove("SWML_CONTROLLER");
        Process::run(command).success();
    }
}

#[test]
fn rocm_is_asked_once_the_program_has_loaded_it() {
    if !has_toolchain() {
        return;
    }
    let compiler = "cc -shared -fPIC -Wl,-soname,libhsa-runtime64.so.1";
    let runtime = compile("rocm.so", compiler, "tests/tests/daemon/c_library/rocm.c", None);
    let loopback = Loopback::claim();
    let _daemon = loopback.serve("");
    let mut command = case("ask_rocm", &loopback);
    command.env("ROCM", runtime);
    Process::run(command).success();
}

#[test]
fn a_share_outlasts_an_exit_without_leaving() {
    if !(has_root() && has_toolchain()) {
        return;
    }
    let lan = Lan::new(2);
    for name in ["exit_without_leaving", "sum_in_a_handler_at_exit"] {
        // The first host sums a small call, and its result is shorter than any probe.
        let _rule = Rule::add(&lan, "worker0", "udp length < 64 numgen inc mod 1000000 < 3 drop");
        for mut rank in start_on_hosts(name, &lan) {
            rank.wait().success();
        }
    }
}

#[test]
fn a_program_that_fails_is_not_said_to_have_finished() {
    if !(has_root() && has_toolchain()) {
        return;
    }
    let lan = Lan::new(2);
    let [mut waiting, mut failing] = start_on_hosts("rank_1_gives_up", &lan);
    failing.wait().failure(&["giving up"]);
    waiting.wait().failure(&["rank 1", "its process has ended"]);
}

#[test]
fn a_daemon_that_dies_is_a_warning_and_one_that_resets_the_job_or_is_absent_an_error() {
    if !has_toolchain() {
        return;
    }
    let loopback = Loopback::claim();
    let mut daemon = loopback.serve("");
    let mut waiting = Process::spawn(case("wait_for_ever", &loopback));
    waiting.wait_for_log("waiting");
    daemon.stop(Signal::SIGKILL);
    waiting.wait_for_log("swml: warning: a daemon is left out");
    let successor = loopback.serve("");
    wait_until("both ranks", || successor.log().matches("worker joined").count() == 2);
    successor.try_admin("reset").success();
    waiting.wait().failure(&["status 6", "it was reset"]);
    drop(successor);

    for (name, value, phrase) in [
        ("SWML_TIMEOUT", "0.2", "status 2: no answer from the controller"),
        ("SWML_TIMEOUT", "1m", "status 1: SWML_TIMEOUT is \"1m\": set it to a number of seconds"),
        ("SWML_TIMEOUT", "0", "status 1: SWML_TIMEOUT is \"0\""),
        ("SWML_LOG", "loud", "status 1: SWML_LOG is \"loud\""),
    ] {
        let mut command = case("wait_for_ever", &loopback);
        command.env(name, value);
        Process::run(command).failure(&[phrase]);
    }
}

#[test]
fn the_example_takes_its_rank_from_a_launcher() {
    if !has_toolchain() {
        return;
    }
    let program = compile("c-example", "cc", "examples/c/allreduce.c", Some("swml"));
    let loopback = Loopback::claim();
    let daemon = loopback.serve("");
    let ranks = ["0", "1"].map(|rank| {
        let mut command = Netns::machine().command(&program);
        command.envs([("RANK", rank), ("WORLD_SIZE", "2"), ("SWML_JOB", "example")]);
        command.env("SWML_CONTROLLER", loopback.controller_address().to_string());
        Process::spawn(command)
    });
    for mut rank in ranks {
        assert!(rank.wait().success().ends_with("layer 3: the mean of 2 ranks is 3\n"));
    }
    wait_until("the daemon to count the gradients", || bytes_received(&daemon) > 3_200_000);
}

#[test]
fn a_staged_install_names_its_prefix_and_says_that_mpi_is_left_out() {
    if !has_toolchain() {
        return;
    }
    // This one must not build at the same time as the install that all tests share.
    prefix();
    let (stage, mut command) = (tempfile::tempdir().unwrap(), make_install());
    command.args(["PREFIX=/opt/swml", "MPICC=no-mpicc"]);
    command.arg(format!("DESTDIR={}", stage.path().display()));
    assert!(Process::run(command).success().contains("libswml-mpi.so is left out"));

    let lib = stage.path().join("opt/swml/lib");
    assert!(lib.join("libswml.so").is_file() && !lib.join("libswml-mpi.so").exists());
    let package = fs::read_to_string(lib.join("pkgconfig/swml.pc")).unwrap();
    assert!(package.starts_with("prefix=/opt/swml\n"), "{package}");
    assert!(package.contains(concat!("Version: ", env!("CARGO_PKG_VERSION"), "\n")), "{package}");
}
