//! `libswml-mpi.so`, preloaded into programs under Open MPI. The cases are in `cases.c`.

mod failover;
mod loading;
mod nonblocking;
mod segments;

use std::{
    path::{Path, PathBuf},
    sync::LazyLock,
};

use nix::sys::signal::Signal;
use swml_tests::{
    Daemon, Finished, Lan, Loopback, Netns, Process, has_program, has_root, wait_until,
};

use crate::{
    c_library::has_toolchain,
    installed::{bytes_received, compile, prefix},
    worker::tampering::Rule,
};

static CASES: LazyLock<PathBuf> = LazyLock::new(|| {
    compile("mpi-cases", "mpicc -pthread -rdynamic", "tests/tests/daemon/mpi/cases.c", None)
});

/// Without embedded shares, all values reach the daemon, which can count and lose them.
const DAEMON_ONLY: &str = "SWML_EMBED=0";
const SHARED_MEMORY: &str = "OMPI_MCA_btl=vader,self OMPI_MCA_btl_vader_backing_directory=.";

/// A daemon in a namespace of its own, since `mpirun` listens on every interface.
struct Cluster {
    netns: Netns,
    daemon: Daemon,
    controller: String,
}

impl Cluster {
    fn new() -> Option<Self> {
        (has_root() && has_toolchain() && has_program("mpicc") && has_program("mpirun")).then(
            || {
                let (netns, loopback) = (Netns::private(), Loopback::claim());
                let daemon = Daemon::start(&netns, &loopback.arguments());
                let controller = format!("SWML_CONTROLLER={}", loopback.controller_address());
                Self { netns, daemon, controller }
            },
        )
    }

    /// Each of `parts` is a number of ranks, and the variables that they get.
    fn start(&self, parts: &[(usize, &str)], program: &Path, case: &str) -> Process {
        let preload = prefix().join("lib/libswml-mpi.so");
        let (preload, program) = (preload.display(), program.display());
        let part = |(ranks, variables): &(usize, &str)| {
            format!("-np {ranks} env LD_PRELOAD={preload} {variables} {program} {case}")
        };
        // Over TCP, a large message moves only while its sender is in the MPI library.
        let arguments = format!(
            "--allow-run-as-root --oversubscribe --bind-to none --timeout 55 --mca pml ob1 \
             --mca btl tcp,self --mca btl_tcp_if_include lo --mca oob_tcp_if_include lo \
             --mca mpi_yield_when_idle 1 {}",
            parts.iter().map(part).collect::<Vec<_>>().join(" : ")
        );
        let mut command = self.netns.command("mpirun");
        command.args(arguments.split_whitespace()).env("TMPDIR", self.daemon.directory());
        command.current_dir(self.daemon.directory());
        Process::spawn(command)
    }

    fn launch(&self, parts: &[(usize, &str)], program: &Path, case: &str) -> Finished {
        self.start(parts, program, case).wait()
    }

    fn run(&self, ranks: usize, variables: &str, case: &str) -> Finished {
        self.launch(&[(ranks, &format!("{} {variables}", self.controller))], &CASES, case)
    }

    /// Starts two ranks on the first host of `lan` and one on the second, with the daemon of `lan`.
    fn start_on(&self, lan: &Lan, variables: &str, case: &str) -> Process {
        let [first, second] = [0, 1].map(|host| {
            let (netns, controller) = (lan.workers[host].path(), lan.controller_address());
            format!("NETNS={netns} SWML_CONTROLLER={controller} {SHARED_MEMORY} {variables}")
        });
        self.start(&[(2, &first), (1, &second)], &CASES, case)
    }

    /// The program prints how many bytes it expects its ranks to have sent to the daemon.
    fn check_bytes(&self, before: u64, finished: Finished) {
        let bytes: u64 = finished.success().lines().map(|n| n.trim().parse::<u64>().unwrap()).sum();
        assert!(bytes > 0);
        wait_until("the daemon to count them", || bytes_received(&self.daemon) > before + bytes);
    }
}

/// The program must have succeeded, and said once why calls stay with the MPI library.
fn check_explained(finished: Finished, reason: &str) {
    let lines = finished.stderr.matches(&format!("MPI library, as {reason}")).count();
    finished.success();
    assert_eq!(lines, 1);
}

#[test]
fn each_call_goes_its_way_and_is_right_under_loss() {
    let Some(cluster) = Cluster::new() else { return };
    cluster.daemon.admin("set loss --ingress 0.02 --egress 0.02");
    cluster.check_bytes(0, cluster.run(3, DAEMON_ONLY, "calls"));
}

#[test]
fn shares_outlast_the_others_last_calls_and_hold_nobody_up() {
    let Some(cluster) = Cluster::new() else { return };
    let lan = Lan::new(2);
    let _daemon = lan.serve("--backend udp");
    let _rule = Rule::add(&lan, "worker0", "ip daddr 198.18.0.2 numgen inc mod 10 == 0 drop");
    for case in ["calls", "endings"] {
        cluster.start_on(&lan, "", case).wait().success();
    }
}

#[test]
fn hosts_with_no_udp_between_them_use_the_daemon() {
    let Some(cluster) = Cluster::new() else { return };
    let lan = Lan::new(2);
    let _daemon = lan.serve("--backend udp");
    let _rule = Rule::add(&lan, "worker0", "ip daddr 198.18.0.2 drop");
    let finished = cluster.start_on(&lan, "", "calls").wait();
    assert!(finished.stderr.contains("the share of rank 2 is left out"), "{}", finished.stderr);
    finished.success();
}

#[test]
fn a_call_with_gpu_memory_on_any_rank_stays_with_the_mpi_library() {
    let Some(cluster) = Cluster::new() else { return };
    cluster.run(3, "", "gpu").success();
    cluster.check_bytes(0, cluster.run(3, DAEMON_ONLY, "gpu"));
}

#[test]
fn a_communicator_on_too_many_hosts_stays_with_the_mpi_library() {
    let Some(cluster) = Cluster::new() else { return };
    check_explained(
        cluster.run(2, DAEMON_ONLY, "many_ranks"),
        "a job has at most 1024 ranks, or 128",
    );
    check_explained(cluster.run(2, "TOO_MANY_HOSTS=1", "many_ranks"), "");

    // With embedded shares, only joining can tell how many hosts there are.
    cluster.run(2, "SWML_TIMEOUT=3", "many_ranks").failure(&["swml: MPI_Allreduce failed"]);
}

#[test]
fn jobs_leave_the_program_descriptors() {
    let Some(cluster) = Cluster::new() else { return };
    check_explained(cluster.run(2, "", "many_communicators"), "a rank has used half of its file");
}

#[test]
fn each_communicator_has_its_own_job() {
    let Some(cluster) = Cluster::new() else { return };
    cluster.check_bytes(0, cluster.run(4, DAEMON_ONLY, "communicators"));
    cluster.run(4, "", "communicators").success();
}

#[test]
fn short_lived_communicators_leave_nothing_behind() {
    let Some(cluster) = Cluster::new() else { return };
    cluster.check_bytes(0, cluster.run(2, DAEMON_ONLY, "short_lives"));
    cluster.run(2, "", "short_lives").success();
}

#[test]
fn hosts_that_ask_for_embedded_shares_need_no_daemon() {
    let Some(cluster) = Cluster::new() else { return };
    let lan = Lan::new(2);
    let [first, second] = [0, 1]
        .map(|host| format!("NETNS={} SWML_EMBED=1 {SHARED_MEMORY}", lan.workers[host].path()));
    for case in ["calls", "endings", "short_lives"] {
        cluster.launch(&[(2, &first), (1, &second)], &CASES, case).success();
    }
}

#[test]
fn other_messages_move_while_a_rank_waits() {
    let Some(cluster) = Cluster::new() else { return };
    cluster.check_bytes(0, cluster.run(2, DAEMON_ONLY, "progress"));
}

#[test]
fn a_rank_may_be_later_than_the_timeout() {
    let Some(cluster) = Cluster::new() else { return };
    cluster.run(2, "SWML_TIMEOUT=4", "late").success();
}

#[test]
fn the_variables_choose_the_way() {
    let Some(cluster) = Cluster::new() else { return };
    let without = cluster.launch(&[(2, "")], &CASES, "one_value_by_mpi");
    check_explained(without, "SWML_CONTROLLER is not set");
    cluster.run(2, "SWML_MPI_MIN_BYTES=5", "one_value_by_mpi").success();
    cluster.run(2, "SWML_MPI_MIN_BYTES=4", "one_value_by_swml").success();

    // By default the ranks of one host reduce in memory.
    let before = bytes_received(&cluster.daemon);
    cluster.run(2, "", "progress").success();
    assert!(bytes_received(&cluster.daemon) < before + 100_000);
}

#[test]
fn bad_settings_stop_the_program() {
    let Some(cluster) = Cluster::new() else { return };
    let parts = [(1, &*cluster.controller), (1, "")];
    cluster.launch(&parts, &CASES, "one_value_by_mpi").failure(&["the ranks differ", "mpirun -x"]);
    let plain = format!("{} {DAEMON_ONLY}", cluster.controller);
    let finished = cluster.launch(&[(1, &cluster.controller), (1, &plain)], &CASES, "calls");
    finished.failure(&["SWML_EMBED differs between the ranks"]);
    let finished = cluster.run(2, "SWML_MPI_MIN_BYTES=4k", "one_value_by_mpi");
    finished.failure(&["SWML_MPI_MIN_BYTES is \"4k\": set it to a number of bytes"]);
    let finished = cluster.run(2, "SWML_EMBED=no", "one_value_by_mpi");
    finished.failure(&["SWML_EMBED is \"no\": set it to 0 or 1"]);
}

#[test]
fn a_failure_goes_to_the_error_handler() {
    let Some(mut cluster) = Cluster::new() else { return };
    for variables in ["", DAEMON_ONLY] {
        let mismatch = cluster.run(2, variables, "errors");
        assert!(mismatch.stderr.contains("not in the same call"), "{}", mismatch.stderr);
        mismatch.success();
    }

    cluster.daemon.stop(Signal::SIGKILL);
    let variables = format!("{DAEMON_ONLY} SWML_TIMEOUT=0.2 SWML_MPI_MIN_BYTES=0");
    let finished = cluster.run(2, &variables, "one_value_by_swml");
    finished.failure(&["swml: MPI_Allreduce failed: no answer from the controller"]);
}

#[test]
fn rank_0_says_what_swml_does() {
    let Some(cluster) = Cluster::new() else { return };
    let lines = |variables| {
        let finished = cluster.run(2, variables, "bypassing");
        let lines: Vec<_> = finished.stderr.lines().map(String::from).collect();
        finished.success();
        lines
    };
    let [first, last, warning] = &lines("")[..] else { panic!("three lines are due") };
    assert!(first.starts_with("swml: 2 ranks on 1 host, "), "{first}");
    assert_eq!(last, "swml: 1.0 MiB went through swml, and 64.0 MiB through MPI");
    assert!(warning.contains("a datatype or an operator that swml lacks"), "{warning}");
    assert_eq!(lines("SWML_LOG=warn").len(), 1);
    assert_eq!(lines("SWML_LOG=error").len(), 0);
}

#[test]
fn all_three_fortran_bindings_go_through_the_daemon() {
    let Some(cluster) = Cluster::new().filter(|_| has_program("gfortran")) else { return };
    for binding in ["MPIF_H", "USE_MPI", "USE_MPI_F08"] {
        // mpif.h is full of constants that one program does not use.
        let compiler = format!("mpifort -D{binding} -Wno-unused-parameter");
        let program = compile(binding, &compiler, "tests/tests/daemon/mpi/sums.F90", None);
        let before = bytes_received(&cluster.daemon);
        let variables = format!("{} {DAEMON_ONLY}", cluster.controller);
        cluster.check_bytes(before, cluster.launch(&[(2, &variables)], &program, ""));
    }
}
