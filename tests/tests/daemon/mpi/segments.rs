//! MPI's reduce-scatters and all-gathers. The cases are in `segments.c`.

use std::{
    path::{Path, PathBuf},
    sync::LazyLock,
};

use swml_tests::{Finished, Lan, has_program};

use super::{Cluster, DAEMON_ONLY, SHARED_MEMORY, check_explained};
use crate::installed::compile;

static CASES: LazyLock<PathBuf> = LazyLock::new(|| {
    compile("mpi-segments", "mpicc -rdynamic", "tests/tests/daemon/mpi/segments.c", None)
});

const EMBEDDED: &str = "SWML_EMBED=1";
const PAIRS: &[usize] = &[0, 0, 1, 1];

struct Hosts(Cluster, Lan);

impl Hosts {
    fn new() -> Option<Self> {
        Cluster::new().map(|cluster| Self(cluster, Lan::new(2)))
    }

    /// Runs a rank on each of `hosts`.
    fn run(&self, hosts: &[usize], variables: &str, program: &Path, case: &str) -> Finished {
        let paths: Vec<_> = hosts.iter().map(|&host| self.1.workers[host].path()).collect();
        let variables = format!("{SHARED_MEMORY} SWML_MPI_MIN_BYTES=4096 {variables}");
        self.0.launch(&[(hosts.len(), &variables)], program, &format!("{case} {}", paths.join(" ")))
    }
}

#[test]
fn every_form_has_the_mpi_librarys_result() {
    let Some(hosts) = Hosts::new() else { return };
    hosts.run(&[0, 1, 1, 0], EMBEDDED, &CASES, "all").success();
}

#[test]
fn calls_that_would_gain_nothing_stay_with_the_mpi_library() {
    let Some(hosts) = Hosts::new() else { return };
    hosts.run(&[0, 0, 1], EMBEDDED, &CASES, "only_scatters").success();
    hosts.run(&[0, 0], EMBEDDED, &CASES, "no_job").success();
    hosts.run(PAIRS, EMBEDDED, &CASES, "gpu").success();
    let variables = format!("SWML_CONTROLLER={} {DAEMON_ONLY}", hosts.1.controller_address());
    hosts.run(PAIRS, &variables, &CASES, "no_job").success();
}

#[test]
fn a_job_that_cannot_form_ends_no_program() {
    let Some(hosts) = Hosts::new() else { return };
    let finished = hosts.run(PAIRS, "SWML_EMBED=1 SWML_THREADS=many", &CASES, "no_fit_job");
    check_explained(finished, "");
}

#[test]
fn fortran_goes_through_swml() {
    let Some(hosts) = Hosts::new().filter(|_| has_program("gfortran")) else { return };
    for binding in ["USE_MPI", "USE_MPI_F08"] {
        let (name, compiler) = (format!("segments-{binding}"), format!("mpifort -D{binding}"));
        let program = compile(&name, &compiler, "tests/tests/daemon/mpi/segments.F90", None);
        let finished = hosts.run(PAIRS, EMBEDDED, &program, "");
        assert!(finished.stderr.contains("512.0 KiB went through swml"), "{}", finished.stderr);
        finished.success();
    }
}
