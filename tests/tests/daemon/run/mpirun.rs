//! `swml run` around Open MPI, with one rank on this host and one on another.

use swml_tests::{
    Daemon, Loopback, Netns, Process, has_program, has_root, swml_binary, wait_until,
};

use super::User;
use crate::{
    c_library::has_toolchain,
    installed::{bytes_received, compile, prefix, repository},
};

#[test]
fn a_rank_on_another_host_uses_swml_too() {
    if !(has_root() && has_toolchain() && has_program("mpicc") && has_program("mpirun")) {
        return;
    }
    let (user, netns, loopback) = (User::new(), Netns::private(), Loopback::claim());
    let daemon = Daemon::start(&netns, &loopback.arguments());
    let program = compile("run-sum", "mpicc", "tests/tests/daemon/run/sum.c", None);
    let plugin = swml_binary().with_file_name("libnccl_net_swml.so");
    let ssh = repository().join("tests/tests/daemon/run/remote-shell");
    user.sh(&format!("ln -s {:?} prefix; echo '-x OWN' >own.conf", prefix().join("lib")));

    // The user's own ways to bring a variable along must go on working.
    for (variable, option) in [
        ("", "-x OWN"),
        ("OMPI_MCA_mca_base_env_list=OWN", ""),
        ("OMPI_MCA_mca_base_envar_file_prefix=$PWD/own.conf", ""),
    ] {
        let script = format!(
            "TMPDIR=$PWD OWN=1 {variable} exec swml run --no-embed --controller {} -- mpirun \
             --allow-run-as-root --bind-to none --timeout 55 --mca plm_rsh_agent {ssh:?} \
             --mca pml ob1 --mca btl tcp,self --mca btl_tcp_if_include lo \
             --mca oob_tcp_if_include lo --host localhost,other {option} \
             sh -ec 'printenv OWN SWML_RUN PYTHONPATH; cmp $NCCL_ENV_PLUGIN {plugin:?}; \
             exec {program:?}'",
            loopback.controller_address()
        );
        let before = bytes_received(&daemon);
        Process::run(user.command(&netns, &script)).success();
        wait_until("the daemon to count them", || bytes_received(&daemon) > before + (2 << 20));
    }
}

#[test]
fn a_lossy_wire_fails_an_mpi_programs_first_long_call() {
    if !(has_root() && has_toolchain() && has_program("mpicc") && has_program("mpirun")) {
        return;
    }
    let user = User::new();
    let program = compile("run-wire", "mpicc", "tests/tests/daemon/run/sum.c", None);
    user.sh(&format!("ln -s {:?} prefix", prefix().join("lib")));
    let script = format!(
        "TMPDIR=$PWD exec swml run --wire bf16 -- mpirun --allow-run-as-root --bind-to none \
         --timeout 55 --mca pml ob1 --mca btl tcp,self --mca btl_tcp_if_include lo \
         --mca oob_tcp_if_include lo --oversubscribe -n 2 {program:?}"
    );
    let finished = Process::run(user.command(&Netns::private(), &script));
    finished.failure(&["MPI_Allreduce failed: `swml run --wire` cannot work", "leave --wire out"]);
}
