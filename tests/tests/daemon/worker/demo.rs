//! `swml demo`.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    process::Command,
};

use nix::sys::signal::Signal;
use serde_json::Value;
use swml_tests::{Netns, Process, require_root, swml_binary, wait_until};
use tempfile::TempDir;

const NOBODY: &str = "--reuid 65534 --regid 65534 --clear-groups";

/// A machine with no programs on its `PATH`, no home, and a temporary directory to watch.
struct Machine {
    netns: Netns,
    directory: TempDir,
}

impl Machine {
    fn new() -> Self {
        let directory = TempDir::new().unwrap();
        fs::set_permissions(&directory, Permissions::from_mode(0o1777)).unwrap();
        // The binary is mounted on this file, since other users may not reach where it was built.
        fs::write(directory.path().join("swml"), "").unwrap();
        Self { netns: Netns::private(), directory }
    }

    /// `privileges` are arguments of `setpriv`.
    fn demo(&self, privileges: &str, arguments: &str) -> Command {
        let script = format!(
            r#"mount --bind "$0" "$1/swml" && exec setpriv {privileges} --pdeathsig KILL \
               env -i HOME=/nonexistent PATH= TMPDIR="$1" "$1/swml" demo {arguments}"#
        );
        let mut command = self.netns.command("sh");
        command.args(["-c", &script]).arg(swml_binary()).arg(self.directory.path());
        command
    }

    /// Runs a demo that must verify on `backend`, and returns its report and standard error.
    #[track_caller]
    fn verifies(&self, privileges: &str, arguments: &str, backend: &str) -> (Value, String) {
        let finished = Process::run(self.demo(privileges, &format!("{arguments} --json")));
        let (log, report) = (finished.stderr.clone(), finished.json());
        assert_eq!((&report["verified"], &report["backend"]), (&true.into(), &backend.into()));
        assert!(report["elements_per_second"].as_f64() > Some(0.0), "{report}");
        self.assert_clean();
        (report, log)
    }

    fn processes(&self) -> usize {
        let program = self.directory.path().join("swml");
        let lines = fs::read_dir("/proc").unwrap().flatten();
        let lines = lines.filter_map(|entry| fs::read(entry.path().join("cmdline")).ok());
        lines.filter(|line| line.starts_with(program.as_os_str().as_encoded_bytes())).count()
    }

    #[track_caller]
    fn assert_clean(&self) {
        wait_until("the demo's processes to end", || self.processes() == 0);
        assert_eq!(fs::read_dir(&self.directory).unwrap().count(), 1, "files were left");
        assert_eq!(self.netns.sh("ip -oneline link").lines().count(), 1, "links were left");
    }
}

#[test]
fn root_gets_af_xdp() {
    require_root!();
    let machine = Machine::new();
    let (report, _) = machine.verifies("", "--workers 3 --loss 0.02", "af-xdp");
    let [resent, sent] = ["retransmissions", "packets_sent"].map(|key| report[key].as_f64());
    assert!(resent > sent.map(|sent| sent * 0.02), "{report}");
    machine.verifies("", "--transport roce --workers 2", "af-xdp");
}

#[test]
fn other_users_get_udp_or_for_roce_af_packet() {
    require_root!();
    let machine = Machine::new();
    machine.verifies(NOBODY, "--loss 0.01", "udp");
    machine.verifies(NOBODY, "--transport roce --workers 2 --loss 0.01", "af-packet");
    Process::run(machine.demo(NOBODY, "--backend af-xdp")).failure(&["af-xdp needs root"]);
}

#[test]
fn root_without_capabilities_falls_back_with_a_note() {
    require_root!();
    let (_, log) = Machine::new().verifies("--bounding-set -net_admin", "--workers 1", "udp");
    assert!(log.contains("note: using udp"), "{log}");
}

#[test]
fn nothing_is_left_after_a_signal() {
    require_root!();
    let machine = Machine::new();
    for (privileges, signal) in
        [("", Signal::SIGINT), ("", Signal::SIGKILL), (NOBODY, Signal::SIGKILL)]
    {
        let mut demo = Process::spawn(machine.demo(privileges, "--loss 0.5"));
        demo.wait_for_log("allreduce 1 of");
        assert_eq!(machine.processes(), 2);
        demo.stop(signal);
        machine.assert_clean();
    }
}

#[test]
fn it_prints_its_findings_or_what_is_wrong() {
    let demo = |arguments| Process::run(Netns::machine().swml(&format!("demo {arguments}")));
    let text = demo("--backend udp --workers 2").success();
    for phrase in ["udp on loopback", "elements/s", "p99", "verified"] {
        assert!(text.contains(phrase), "{text}");
    }
    demo("--loss 5").failure(&["write 0.05"]);
    demo("--workers 0").failure(&["1..=128"]);
    demo("--slow-rank 4").failure(&["0 to 3"]);
    let impossible = demo("--backend udp --transport roce --json");
    let report: serde_json::Value = serde_json::from_str(&impossible.stdout).unwrap();
    assert_eq!((&report["verified"], &report["backend"]), (&false.into(), &"udp".into()));
    impossible.failure(&["af-packet"]);
}

#[test]
fn its_profile_names_the_slow_rank() {
    let directory = TempDir::new().unwrap();
    let arguments = format!("demo --backend udp --slow-rank 1 --profile {:?}", directory.path());
    // A loaded machine may make too few calls for a verdict in the demo's few seconds.
    wait_until("a demo that names rank 1", || {
        let text = Process::run(Netns::machine().swml(&arguments)).success();
        assert!(text.contains("Job demo: 4 workers"), "{text}");
        text.contains("Rank 1 starts late")
    });
}
