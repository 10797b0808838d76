//! `MPI_Iallreduce`. The cases are in `nonblocking.c`.

use std::{path::PathBuf, sync::LazyLock};

use nix::sys::signal::Signal;
use swml_tests::Finished;

use super::{Cluster, DAEMON_ONLY, check_explained};
use crate::installed::compile;

static CASES: LazyLock<PathBuf> = LazyLock::new(|| {
    let source = "tests/tests/daemon/mpi/nonblocking.c";
    compile("mpi-nonblocking", "mpicc -pthread -rdynamic", source, None)
});

fn run(cluster: &Cluster, ranks: usize, variables: &str, cases: &str) -> Finished {
    cluster.launch(&[(ranks, &format!("{} {variables}", cluster.controller))], &CASES, cases)
}

#[test]
fn a_call_waits_for_nobody_and_completes_in_every_way() {
    let Some(cluster) = Cluster::new() else { return };
    cluster.check_bytes(0, run(&cluster, 3, DAEMON_ONLY, "single start_up completions buffers"));
    run(&cluster, 3, "", "multiple start_up completions threads buffers").success();
}

#[test]
fn calls_keep_their_order_and_outlive_their_communicator() {
    let Some(cluster) = Cluster::new() else { return };
    cluster.check_bytes(0, run(&cluster, 3, DAEMON_ONLY, "single order freed"));
    cluster.launch(&[(3, "SWML_EMBED=1")], &CASES, "multiple order freed").success();
}

#[test]
fn joining_outlasts_a_rank_that_computes() {
    let Some(cluster) = Cluster::new() else { return };
    run(&cluster, 2, "SWML_TIMEOUT=1", "single long_step").success();
}

#[test]
fn jobs_leave_the_program_descriptors() {
    let Some(cluster) = Cluster::new() else { return };
    check_explained(run(&cluster, 2, "", "single descriptors"), "a rank has used half of its file");
}

#[test]
fn a_failure_reaches_the_program() {
    let Some(mut cluster) = Cluster::new() else { return };
    run(&cluster, 2, "", "single errors").success();
    let parts = [(1, &*cluster.controller), (1, "")];
    cluster.launch(&parts, &CASES, "single completions").failure(&["the ranks differ"]);
    let finished = run(&cluster, 2, "SWML_EMBED=no", "single completions");
    finished.failure(&["SWML_EMBED is \"no\": set it to 0 or 1"]);

    cluster.daemon.stop(Signal::SIGKILL);
    let finished = run(&cluster, 2, &format!("{DAEMON_ONLY} SWML_TIMEOUT=0.2"), "single start_up");
    finished.failure(&["swml: MPI_Iallreduce failed: no answer from the controller"]);
}
