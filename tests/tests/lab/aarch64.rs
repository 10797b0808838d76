//! The crates that depend on the CPU, built for AArch64 and run under qemu-user.

use std::{path::Path, time::Duration};

use swml_tests::{Netns, Process, has_program, skip};

const TARGET: &str = "aarch64-unknown-linux-gnu";

#[test]
fn the_switch_and_wire_tests_pass() {
    if !["aarch64-linux-gnu-gcc", "qemu-aarch64"].into_iter().all(has_program) {
        return;
    }
    let host = Netns::machine();
    if !Path::new(host.sh(&format!("rustc --print target-libdir --target {TARGET}")).trim())
        .exists()
    {
        return skip(&format!("`rustup target add {TARGET}`"));
    }
    let mut cargo = host.command(env!("CARGO"));
    cargo.args(["test", "--target", TARGET, "--package", "swml-switch", "--package", "swml-wire"]);
    cargo.env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", "aarch64-linux-gnu-gcc");
    cargo.env(
        "CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER",
        "qemu-aarch64 -L /usr/aarch64-linux-gnu",
    );
    let report = Process::spawn(cargo).wait_within(Duration::from_secs(1800)).success();
    assert!(report.contains("test sum::"), "the sums were not tested:\n{report}");
}
