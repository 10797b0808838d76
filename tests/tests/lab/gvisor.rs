//! Ranks and a daemon in gVisor, whose network stack lacks `IP_MTU`, GSO and route lookups.

use std::fs;

use serde_json::json;
use swml_tests::{Netns, Process, TIMEOUT, has_program, require_root, swml_binary};
use tempfile::TempDir;

/// `$0` is the binary. The ranks wait for the daemon by themselves.
const SCRIPT: &str = r#"
    "$0" serve --interface lo --backend udp --idle-sleep 0 --admin-socket /dev/shm/admin.sock &
    for way in "--job a --controller 127.0.0.1" "--job b --controller [::1]" \
        "--job c --embed --rendezvous [::1]" "--tofino-format --controller 127.0.0.1"; do
        rank="allreduce $way --workers 2 --elements 20000 --iterations 3 --timeout 30"
        "$0" $rank --rank 1 & "$0" $rank --rank 0 && wait $! || exit
    done
"#;

#[test]
fn ranks_join_and_sum_in_gvisor() {
    require_root!();
    if !has_program("runsc") {
        return;
    }
    let (bundle, binary) = (TempDir::new().unwrap(), swml_binary());
    let directory = binary.parent().unwrap();
    let config = json!({
        "ociVersion": "1.0.0",
        "process": { "args": ["/bin/sh", "-fc", SCRIPT, binary], "cwd": "/" },
        "root": { "path": "/", "readonly": true },
        "mounts": [
            { "destination": "/proc", "type": "proc", "source": "proc" },
            { "destination": directory, "type": "bind", "source": directory, "options": ["ro"] },
        ],
    });
    fs::write(bundle.path().join("config.json"), config.to_string()).unwrap();
    // The sandbox has only its own loopback.
    let host = Netns::private();
    let mut command = host.command("runsc");
    command.current_dir(bundle.path()).arg("--root").arg(bundle.path().join("state"));
    command.args(["--network=none", "--ignore-cgroups", "run"]);
    command.arg(format!("swml-{}", fastrand::u64(..)));
    let output = Process::spawn(command).wait_within(3 * TIMEOUT).success();
    assert_eq!(output.matches("every sum verified").count(), 8, "{output}");
}
