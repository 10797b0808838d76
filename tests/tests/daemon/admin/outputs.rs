//! Outputs that are closed, paused or very long.

use std::{
    fs::File,
    io::{self, BufRead, BufReader},
    process::Command,
};

use nix::{
    sys::{signal::Signal, stat::Mode},
    unistd::mkfifo,
};
use serde_json::Value;
use swml_tests::{Daemon, Loopback, Netns, Process, require_root, swml_binary, wait_until};

use super::{show, telemetry::get};
use crate::{
    rig::{Backend, Rig},
    traffic::{Message, RoceJob, Shape},
};

/// `script` runs `swml` with `arguments` as `"$@"`.
fn in_shell(script: &str, arguments: &str) -> Command {
    let mut command = Netns::machine().command("sh");
    command.args(["-c", script, "sh"]).arg(swml_binary()).args(arguments.split_whitespace());
    command
}

#[test]
fn a_log_that_nobody_reads_costs_only_lines() {
    let (subnet, directory) = (Loopback::claim(), tempfile::tempdir().unwrap());
    let (path, metrics) = (directory.path().join("log"), (subnet.switch_ip(), 9464).into());
    mkfifo(&path, Mode::S_IRWXU).unwrap();
    let log = File::options().read(true).write(true).open(&path).unwrap();
    let arguments = format!("serve {} --log-level debug --metrics {metrics}", subnet.arguments());
    let mut daemon =
        Daemon::spawn(&Netns::machine(), in_shell(&format!("exec \"$@\" 2>{path:?}"), &arguments));
    daemon.wait_until_ready();
    let controller = daemon.controller();
    let lost = |daemon: &Daemon| {
        let row = show(daemon, "drops").into_iter().find(|row| row["reason"] == "log_line_lost");
        row.unwrap()["count"].as_u64().unwrap()
    };
    let overflow = |daemon: &Daemon| {
        let before = lost(daemon);
        wait_until("lines to be lost", || {
            let register = |_| controller.udp_session(subnet.worker(0).udp_session(0, 2, 256));
            (0..300).map(register).for_each(|reply| _ = reply.unwrap());
            lost(daemon) > before
        });
    };

    overflow(&daemon);
    assert_eq!(get(&Netns::machine(), metrics, "GET /healthz").0, "200");
    let mut lines = BufReader::new(&log).lines();
    assert!(lines.any(|line| line.unwrap().contains("log lines were lost")));
    overflow(&daemon);
    daemon.stop(Signal::SIGTERM).success();
}

#[test]
fn dpdks_messages_take_the_same_way() {
    if Backend::Dpdk.is_available() {
        Rig::new(Backend::Dpdk, "--eal=--log-level=*:debug").daemon.wait_for_log("WARN DPDK: ");
    }
}

#[test]
fn no_command_crashes_on_a_closed_output() {
    let subnet = Loopback::claim();
    let daemon = subnet.serve("--idle-sleep 1");
    let _traffic = super::worker(&subnet, 0, 1, "--elements 1 --iterations 100000 --delay 10");
    let out = daemon.directory().display();
    let admin = [
        "trace 2".into(),
        format!("capture --count 2 --out {out}/frames"),
        format!("profile --seconds 0.1 --out {out}/profile"),
        "show workers".into(),
        "reset 1".into(),
    ];
    let others = [
        format!(
            "allreduce --controller {} --rank 0 --workers 2 --timeout 1.5",
            subnet.controller_address()
        ),
        "man".into(),
    ];
    let commands = admin.iter().map(|arguments| daemon.admin_command(arguments));
    for mut command in commands.chain(others.iter().map(|it| Netns::machine().swml(it))) {
        let (_, closed) = io::pipe().unwrap();
        let status = command.stdout(closed.try_clone().unwrap()).stderr(closed).status().unwrap();
        assert!(matches!(status.code(), Some(0 | 1)), "{status} from {command:?}");
    }
    assert!(daemon.directory().join("profile/report.html").is_file());
}

#[test]
fn a_long_table_takes_little_memory() {
    require_root!();
    let rig = Rig::new(Backend::AfPacket, "");
    let mut job = RoceJob::start(&rig, 2, Shape { packets: 1, queues: 16384, ..Shape::default() });
    job.complete(&rig, Message { queue: 16000, turn: 0 });
    let show = |flags| {
        let socket = rig.daemon.admin_socket();
        let arguments = format!("show queue-pairs {flags} --admin-socket {}", socket.display());
        Process::run(in_shell("ulimit -d 30000; exec \"$@\"", &arguments))
    };
    let text = show("").success();
    assert_eq!((text.lines().count(), text.matches("QUEUE").count()), (1 + 32768, 1));
    let rows: Vec<Value> = serde_json::from_value(show("--json").json()).unwrap();
    let used = rows.iter().enumerate().filter(|(_, row)| row["packets"] == 1);
    assert_eq!(used.map(|(index, _)| index).collect::<Vec<_>>(), [16000, 16384 + 16000]);
}
