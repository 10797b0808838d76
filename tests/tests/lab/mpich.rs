//! `libswml-mpi.so` with conda-forge's MPICH and mpi4py, and in programs of the other ABI.

use std::{
    env,
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
    time::Duration,
};

use swml_tests::{Finished, Lan, Netns, Process, has_program, has_root, prepared};

const TESTS: &str = env!("CARGO_MANIFEST_DIR");
const OPEN_MPI: &str = "mpirun --allow-run-as-root --oversubscribe --mca btl vader,self \
                        --mca oob_tcp_if_include lo";

static MPICH: LazyLock<PathBuf> = LazyLock::new(|| prepared("mpich").join("bin"));
static FOR_MPICH: LazyLock<Build> = LazyLock::new(|| Build::new("mpich", &MPICH.join("mpicc")));
static FOR_OPEN_MPI: LazyLock<Build> = LazyLock::new(|| Build::new("open-mpi", "mpicc".as_ref()));

/// The preload and the cases of `nonblocking.c` and `segments.c`, for one MPI library.
struct Build(PathBuf);

impl Build {
    fn new(name: &str, mpicc: &Path) -> Self {
        let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
        let executable = env::current_exe().unwrap();
        let built = executable.ancestors().nth(2).unwrap().display();
        let (to, mpicc) = (directory.display(), mpicc.display());
        // conda-forge's mpicc would ask for conda-forge's compiler.
        let script = format!(
            "export MPICH_CC=cc
             make -C {TESTS}/../worker CARGO=true CARGO_OUT={built} BUILD={to} MPICC={mpicc} \
                 CFLAGS='-Wall -Wextra -Werror' {to}/libswml-mpi.so
             for cases in nonblocking segments; do
                 {mpicc} -pthread -rdynamic {TESTS}/tests/daemon/mpi/$cases.c -o {to}/$cases \
                     -Wl,-rpath,$(dirname {mpicc})/../lib
             done"
        );
        let mut command = Netns::machine().command("sh");
        command.args(["-ec", &script]);
        finish(command).success();
        Self(directory)
    }

    fn cases(&self, arguments: &str) -> String {
        format!("{}/nonblocking {arguments}", self.0.display())
    }

    fn run(&self, launcher: &str, program: &str) -> Finished {
        self.run_ranks(2, launcher, program)
    }

    /// The ranks have no daemon. Even the launcher gets the preload, as under `swml run`.
    fn run_ranks(&self, ranks: usize, launcher: &str, program: &str) -> Finished {
        let netns = Netns::private();
        let mut command = netns.command("env");
        command.arg(format!("LD_PRELOAD={}/libswml-mpi.so", self.0.display()));
        command.args(format!("SWML_EMBED=1 {launcher} -n {ranks} {program}").split_whitespace());
        finish(command)
    }
}

fn finish(command: Command) -> Finished {
    Process::spawn(command).wait_within(Duration::from_secs(120))
}

fn can_run() -> bool {
    has_root() && ["make", "cc", "mpicc", "mpirun", "micromamba"].into_iter().all(has_program)
}

fn mpiexec() -> String {
    format!("{}/mpiexec -host 127.0.0.1 -iface lo", MPICH.display())
}

fn mpi4py() -> String {
    format!("{}/python {TESTS}/tests/lab/mpich_sums.py", MPICH.display())
}

/// The program must have succeeded, and printed these lines to standard error.
fn check_lines(finished: Finished, starts: &[&str]) {
    let stderr = finished.stderr.clone();
    finished.success();
    let fits = stderr.lines().zip(starts).all(|(line, start)| line.starts_with(start));
    assert!(fits && stderr.lines().count() == starts.len(), "{stderr}");
}

#[test]
fn mpi4py_sums_through_swml() {
    if can_run() {
        let last = "swml: 3.0 MiB went through swml, and 3.0 MiB through MPI";
        check_lines(FOR_MPICH.run(&mpiexec(), &mpi4py()), &["swml: 2 ranks on 1 host", last]);
    }
}

#[test]
fn nonblocking_calls_and_large_counts_work() {
    if can_run() {
        let common = "start_up completions order freed buffers";
        for cases in [format!("single {common} errors"), format!("multiple {common} threads")] {
            FOR_MPICH.run(&mpiexec(), &FOR_MPICH.cases(&cases)).success();
        }
        FOR_MPICH.run(&mpiexec(), &FOR_MPICH.cases("single large_counts")).success();
    }
}

#[test]
fn reduce_scatters_and_all_gathers_work() {
    if can_run() {
        let lan = Lan::new(2);
        let hosts = [0, 1, 1, 0].map(|host| lan.workers[host].path()).join(" ");
        let program = format!("{}/segments all {hosts}", FOR_MPICH.0.display());
        FOR_MPICH
            .run_ranks(4, &format!("SWML_MPI_MIN_BYTES=4096 {}", mpiexec()), &program)
            .success();
    }
}

#[test]
fn a_program_of_another_abi_keeps_its_own_library() {
    if can_run() {
        let line = |ours, theirs| {
            format!(
                "swml: all calls stay with the MPI library, as libswml-mpi.so was built for {ours} \
                 and this program uses {theirs}: build it again with MPICC"
            )
        };
        for program in [mpi4py(), FOR_MPICH.cases("single any_way")] {
            check_lines(FOR_OPEN_MPI.run(&mpiexec(), &program), &[&line("Open MPI", "MPICH")]);
        }
        let program = FOR_OPEN_MPI.cases("single any_way");
        check_lines(FOR_MPICH.run(OPEN_MPI, &program), &[&line("MPICH", "Open MPI")]);
    }
}
