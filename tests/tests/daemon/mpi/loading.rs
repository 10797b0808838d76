//! The preload in programs that have no MPI library. Those with another are in the lab suite.

use swml_tests::{Netns, Process, has_program};

use crate::{
    c_library::has_toolchain,
    installed::{compile, prefix},
};

/// Runs a command that must succeed in silence, and returns its output.
fn run_preloaded(program: &str, arguments: &[&str]) -> String {
    let mut command = Netns::machine().command(program);
    command.args(arguments).env("LD_PRELOAD", prefix().join("lib/libswml-mpi.so"));
    let finished = Process::run(command);
    assert_eq!(finished.stderr, "");
    finished.success()
}

#[test]
fn a_program_without_mpi_gets_no_mpi_library() {
    if has_toolchain() && has_program("mpicc") {
        let maps = run_preloaded("cat", &["/proc/self/maps"]);
        assert!(maps.contains("/libswml-mpi.so") && !maps.contains("/libmpi"), "{maps}");
    }
}

#[test]
fn a_serial_program_keeps_its_stand_in_for_mpi() {
    if has_toolchain() && has_program("mpicc") {
        let source = "tests/tests/daemon/mpi/serial.c";
        let library = compile("libserial.so", "cc -shared -fPIC -DSTAND_IN", source, None);
        let compiler = format!("cc -Wl,--no-as-needed {}", library.display());
        run_preloaded(compile("serial", &compiler, source, None).to_str().unwrap(), &[]);
    }
}
