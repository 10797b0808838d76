//! `swml shell` and `swml top`.

use swml_tests::{
    Daemon, Finished, Netns, Process, has_program, require_root, swml_binary, wait_for,
};

use super::{assert_says, await_drops};
use crate::{
    rig::{Backend, Rig},
    traffic::{Message, RoceJob, Round, Shape, UdpJob},
};

fn command_line(daemon: &Daemon, command: &str) -> String {
    format!("{:?} {command} --admin-socket {:?}", swml_binary(), daemon.admin_socket())
}

pub(super) fn shell(daemon: &Daemon, script: &str) -> Finished {
    Netns::machine().try_sh(&format!("echo '{script}' | {}", command_line(daemon, "shell")))
}

/// A tmux server of the test's own, with one 100 by 30 window.
struct Terminal {
    tmux: String,
    _server: Process,
}

impl Terminal {
    fn open(daemon: &Daemon) -> Self {
        let (host, socket) = (Netns::machine(), daemon.directory().join("tmux"));
        let mut server = host.command("tmux");
        server.args(["-D", "-f", "/dev/null", "-S"]).arg(&socket);
        server.env("XDG_STATE_HOME", daemon.directory()).env("SHELL", "/bin/sh");
        let terminal =
            Self { tmux: format!("tmux -S {socket:?}"), _server: Process::spawn(server) };
        wait_for("tmux", || socket.exists().then_some(()));
        host.sh(&format!("{} new-session -d -x 100 -y 30 sh", terminal.tmux));
        terminal
    }

    fn press(&self, keys: &str) {
        Netns::machine().sh(&format!("{} send-keys {keys}", self.tmux));
    }

    #[track_caller]
    fn await_text(&self, text: &str) -> String {
        let capture = format!("{} capture-pane -p", self.tmux);
        wait_for(text, || {
            Some(Netns::machine().sh(&capture)).filter(|screen| screen.contains(text))
        })
    }
}

#[test]
fn the_shell_takes_the_tofino_controllers_commands() {
    require_root!();
    let rig = Rig::new(Backend::AfPacket, "--listen {ip}:50099 --listen {ip}:50100");
    let udp = UdpJob::start(&rig, 2, 256);
    (0..10).for_each(|slot| udp.complete(&rig, Round::nth(slot, 0)));
    let controller = rig.daemon.controller_of_job(1);
    let mut roce = RoceJob::register(&controller, rig.switch, rig.workers(2..4), Shape::default());
    roce.complete(&rig, Message { queue: 1, turn: 0 });

    // Each line, what it must say, and how many lines its answer has.
    for (line, phrase, lines) in [
        ("show_ports", "eth0 up", 2),
        ("show_ports 1/0", "eth0 up", 2),
        ("show_ports 2", "No such port", 1),
        ("show_switch_address", "MAC: 02:00:00:00:00:fe IP: 198.18.0.254", 1),
        ("show_forwarding_table", "02:00:00:00:00:04 eth0 learned", 5),
        ("show_forwarding_table 02:00:00:00:00:01", "02:00:00:00:00:01 eth0", 2),
        ("show_udp_workers", "50099 0 198.18.0.1", 3),
        ("show_udp_workers 1", "50099 1 198.18.0.2", 2),
        ("show_rdma_workers 0", "50100 0 198.18.0.3", 2),
        ("show_queue_pairs_counters", "0x810001 0x000104 4 1 0", 5),
        ("show_queue_pairs_counters 1", "0x810000 0x000103 0 0 0", 3),
        ("show_bitmap", "50099 7 0x3 0x0", 1 + 8 + 4),
        ("show_bitmap 8 5", "50099 9 0x3 0x0", 3),
        ("show_statistics 2", "50099 1 1 0", 3),
        ("set_drop_probabilities 0.25 0.5", "ingress 25.00%, egress 50.00%", 1),
        ("show_drop_probabilities", "ingress 25.00%, egress 50.00%", 1),
        ("show_dropped_packets", "simulated_loss 0", 3),
        ("set_switch_address 02:00:00:00:00:C8 198.18.0.200", "IP: 198.18.0.200", 1),
        ("reset_workers\nshow jobs\nexit\nshow ports", "Reset job 50100. No jobs.", 3),
    ] {
        let answer = shell(&rig.daemon, line).success();
        assert_says(&answer, &[phrase]);
        assert_eq!(answer.lines().count(), lines, "{line}:\n{answer}");
    }
    assert_says(&shell(&rig.daemon, "help").success(), &["show_statistics Show each slot"]);
    let mistakes = shell(&rig.daemon, "show_bitmpa\nshow_bitmap x\nshow_switch_address");
    assert_says(&mistakes.stdout, &["198.18.0.200"]);
    mistakes.failure(&["'show_bitmap'", "invalid value 'x'", "2 of the commands failed"]);
}

#[test]
fn the_shell_completes_commands_and_remembers_them() {
    if !has_program("tmux") {
        return;
    }
    let rig = Rig::new(Backend::Loopback, "");
    let terminal = Terminal::open(&rig.daemon);
    let shell = command_line(&rig.daemon, "shell");
    terminal.press(&format!("'{shell}; clear; echo again$?; {shell}' Enter"));
    terminal.await_text("SwitchML>");
    terminal.press("show_sw");
    terminal.await_text("> show_sw");
    terminal.press("Tab Enter");
    terminal.await_text("Switch MAC");
    terminal.await_text("254\nSwitchML>");
    terminal.press("C-d");
    terminal.await_text("again0\nSwitchML>");
    terminal.press("Up");
    terminal.await_text("SwitchML> show_switch_address");
}

#[test]
fn top_follows_the_daemon_and_gives_the_terminal_back() {
    if !has_program("tmux") {
        return;
    }
    let rig = Rig::new(Backend::Loopback, "--stall-after 0.1");
    let terminal = Terminal::open(&rig.daemon);
    terminal.press(&format!("'{}; echo left$?' Enter", command_line(&rig.daemon, "top")));
    terminal.await_text("No jobs.");

    let (job, round) = (UdpJob::start(&rig, 2, 256), Round::nth(0, 0));
    rig.send(&UdpJob { bytes: 512, ..job.clone() }.request(1, round));
    await_drops(&rig.daemon, "wrong_size");
    rig.send(&job.request(0, round));
    let screen = terminal.await_text("is stalled");
    let worker = format!("50099 1 {}", rig.worker(1).ip);
    assert_says(&screen, &["50099 stalled udp 2/2", "CORE CPU LOAD", "wrong_size 1", &worker]);
    terminal.press("q");
    assert!(!terminal.await_text("left0").contains("CORE"));
}
