//! `show`, `set`, `reset`, `trace` and `capture`.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use swml_tests::{Loopback, Netns, Process, Station, frames, require_root, wait_until};

use super::{assert_has, assert_says, await_drops, await_row, show};
use crate::{
    rig::{Backend, Rig},
    traffic::{Message, RoceJob, Round, Shape, UdpJob},
};

const TOPICS: [&str; 9] =
    ["ports", "jobs", "workers", "queue-pairs", "slots", "forwarding", "drops", "cores", "waiting"];

test_on!(kernel: a_new_address_takes_effect, a_capture_holds_the_frames_on_the_wire);

#[test]
fn tables_count_what_was_sent() {
    let rig = Rig::new(Backend::Loopback, "");
    let (daemon, job) = (&rig.daemon, UdpJob::start(&rig, 3, 256));
    (0..4).for_each(|turn| job.complete(&rig, Round::nth(5, turn)));
    let last = Round::nth(5, 3);
    rig.exchange(&[job.request(2, last)], &[job.reply(2, last)]);
    rig.send(&job.request(1, Round::nth(6, 0)));

    let port = await_row(daemon, "ports", |port| port["rx_packets"] == 14);
    assert_has(&port, json!({"name": "lo", "link": "up", "tx_packets": 13, "tx_bytes": 13 * 308}));
    assert_has(
        &show(daemon, "jobs")[0],
        json!({"job": 50099, "transport": "udp", "workers": 3, "payload_bytes": 256,
               "completed": 4, "retransmissions": 1, "rx_packets": 14, "unfinished_slots": 1}),
    );
    assert_has(
        &show(daemon, "workers")[2],
        json!({"rank": 2, "ip": rig.worker(2).ip, "port": "lo", "rx_packets": 5,
               "tx_bytes": 5 * 256, "retransmissions": 1}),
    );
    assert_eq!(show(daemon, "cores")[0]["packets"], 14);
    let slots = show(daemon, "slots");
    assert_eq!(slots.len(), 4);
    assert_has(&slots[1], json!({"slot": 5, "set": 1, "seen": "0x7", "completed": 2, "resent": 1}));
    assert_has(&slots[2], json!({"slot": 6, "set": 0, "seen": "0x2", "missing_ranks": [0, 2]}));
    for drops in show(daemon, "drops") {
        assert!(drops["count"] == 0 && drops["explanation"].as_str().unwrap().ends_with('.'));
    }
    assert_says(&daemon.try_admin("show jobs").success(), &["JOB STATE TYPE", "udp 3/3 256 2 14"]);
}

#[test]
fn queue_pairs_and_the_forwarding_table() {
    require_root!();
    let rig = Rig::new(Backend::AfPacket, "--static-mac 02-00-00-00-01-0A=eth0");
    let mut job = RoceJob::start(&rig, 2, Shape::default());
    job.complete(&rig, Message { queue: 1, turn: 0 });
    let gapped = job.request(1, Message { queue: 1, turn: 1 });
    rig.send_all(&[gapped[0].clone(), gapped[2].clone()]);

    let pair = await_row(&rig.daemon, "queue-pairs", |pair| pair["sequence_violations"] == 1);
    assert_has(&pair, json!({"rank": 1, "switch_qpn": 0x81_0001, "packets": 6, "messages": 1}));
    assert_eq!(show(&rig.daemon, "queue-pairs").len(), 4);
    let entries = show(&rig.daemon, "forwarding");
    for (mac, permanent) in [("02:00:00:00:01:0a", true), ("02:00:00:00:00:02", false)] {
        assert!(entries.contains(&json!({"mac": mac, "port": "eth0", "permanent": permanent})));
    }
}

#[test]
fn reading_under_load_changes_no_result_and_shows_rates() {
    let subnet = Loopback::claim();
    let daemon = subnet.serve("--idle-sleep 1 --stall-after 0.02 --event-interval 0.01");
    let command = |rank| {
        let controller = subnet.controller_address();
        Netns::machine().swml(&format!(
            "allreduce --controller {controller} --rank {rank} --workers 2 --elements 20000 \
             --payload 256 --iterations 200 --delay 10 --timeout 60 --json"
        ))
    };
    let mut workers = [0, 1].map(|rank| Process::spawn(command(rank)));
    let mut topics_with_rates = std::collections::BTreeSet::new();
    while workers.iter_mut().any(Process::is_running) {
        for topic in TOPICS {
            let has_rate = |row: &Value| row["rx_bits_per_second"].as_u64() > Some(0);
            topics_with_rates.extend(show(&daemon, topic).iter().any(has_rate).then_some(topic));
        }
    }
    workers.iter_mut().for_each(|worker| assert_eq!(worker.wait().json()["verified"], true));
    assert_eq!(Vec::from_iter(topics_with_rates), ["jobs", "ports", "workers"]);
    await_row(&daemon, "ports", |port| port["rx_packets_per_second"] == 0);
}

#[test]
fn reset_ends_the_job_that_it_names() {
    let rig = Rig::new(Backend::Loopback, "--listen {ip}:50100");
    let first = UdpJob::start(&rig, 1, 256);
    let second = UdpJob::new(rig.switch, rig.workers(1..2), 256);
    let second = second.register(&rig.daemon.controller_of_job(1));
    rig.daemon.try_admin("reset 7").failure(&[r#"no job "7""#, "50100"]);

    assert_eq!(rig.daemon.admin("reset 50099"), json!({"reset": [50099]}));
    rig.send(&first.request(0, Round::nth(0, 0)));
    assert_eq!(await_drops(&rig.daemon, "unknown_worker"), 1);
    second.complete(&rig, Round::nth(0, 0));
    rig.daemon.try_admin("reset").success();
    assert_eq!(rig.daemon.admin("show jobs"), json!([]));
}

#[test]
fn loss_is_per_frame_and_follows_its_seed() {
    let rig = Rig::new(Backend::Loopback, "");
    let mut sent = 0;
    let mut slots_that_survive = |arguments: &str| {
        let job = UdpJob::start(&rig, 1, 256);
        rig.daemon.admin(&format!("set loss {arguments}"));
        (0..100).for_each(|slot| rig.send(&job.request(0, Round::nth(slot, 0))));
        sent += 100;
        await_row(&rig.daemon, "ports", |port| port["rx_packets"] == sent);
        let slots = show(&rig.daemon, "slots").into_iter().filter(|set| set["completed"] == 1);
        slots.map(|set| set["slot"].clone()).collect::<Vec<_>>()
    };
    let survivors = slots_that_survive("--ingress 0.5 --egress 0 --seed 1");
    assert!((30..70).contains(&survivors.len()));
    assert_eq!(await_drops(&rig.daemon, "simulated_loss"), 100 - survivors.len() as u64);
    assert_eq!(slots_that_survive("--ingress 0.5 --egress 0 --seed 1"), survivors);
    assert_ne!(slots_that_survive("--ingress 0.5 --egress 0 --seed 2"), survivors);
    assert_eq!(slots_that_survive("--egress 1").len(), 100);
    assert_eq!(await_drops(&rig.daemon, "tx_simulated_loss"), 100);
    for probability in ["5", "-0.1", "nan", "5%"] {
        rig.daemon.try_admin(&format!("set loss --ingress {probability}")).failure(&["0 to 1"]);
    }
}

fn a_new_address_takes_effect(backend: Backend) {
    let mut rig = Rig::new(backend, "");
    rig.daemon.try_admin("set address ff:ff:ff:ff:ff:ff 198.18.0.9").failure(&["unicast"]);
    rig.daemon.try_admin("set address 02:00:00:00:00:09 0.0.0.0").failure(&["0.0.0.0"]);
    let answer = rig.daemon.admin("set address 02-00-00-00-00-C8 198.18.0.200");
    assert_eq!(answer, json!({"mac": "02:00:00:00:00:c8", "ip": "198.18.0.200"}));
    rig.switch = Station::numbered(200);
    UdpJob::start(&rig, 2, 256).complete(&rig, Round::nth(0, 0));
}

pub(super) fn start_capture(rig: &Rig, arguments: &str) -> Process {
    let client = Process::spawn(rig.daemon.admin_command(arguments));
    client.wait_for_log(" frames.");
    client
}

fn a_capture_holds_the_frames_on_the_wire(backend: Backend) {
    let rig = Rig::new(backend, "");
    let (job, round) = (UdpJob::start(&rig, 2, 256), Round::nth(0, 0));
    let file = rig.daemon.directory().join("a.pcap");
    let mut capture = start_capture(&rig, &format!("capture --count 4 --out {file:?} --json"));
    job.complete(&rig, round);
    job.complete(&rig, Round::nth(0, 1));
    assert_eq!(capture.wait().json(), json!({"frames": 4, "missed": 0}));
    assert_eq!(frames::read_pcap(file), [job.requests(round), job.replies(round)].concat());
}

#[test]
fn an_interrupted_capture_keeps_its_frames_and_lets_another_start() {
    let rig = Rig::new(Backend::Loopback, "");
    let job = UdpJob::start(&rig, 1, 256);
    let file = rig.daemon.directory().join("a.pcap");
    let arguments = format!("capture --count 1000 --out {file:?}");
    let mut capture = start_capture(&rig, &arguments);
    job.complete(&rig, Round::nth(0, 0));
    wait_until("two frames", || fs::metadata(&file).unwrap().len() == 24 + 2 * (16 + 308));
    rig.daemon.try_admin(&arguments).failure(&["another capture"]);
    capture.stop(Signal::SIGINT);
    assert_eq!(frames::read_pcap(&file).len(), 2);
    rig.daemon.try_admin("capture --count 1 --out /dev/full").failure(&["No space left"]);
}

#[test]
fn a_trace_decodes_frames_and_gives_their_verdicts() {
    require_root!();
    let rig = Rig::new(Backend::AfPacket, "--listen {ip}:50099 --listen {ip}:50100");
    let udp = UdpJob::start(&rig, 2, 256);
    let controller = rig.daemon.controller_of_job(1);
    let mut roce = RoceJob::register(&controller, rig.switch, rig.workers(2..4), Shape::default());

    let mut trace = start_capture(&rig, "trace 5");
    rig.send(&frames::arp_request(rig.worker(0), rig.switch.ip));
    rig.send(&udp.request(0, Round::nth(9, 1)));
    rig.send(&roce.request(1, Message { queue: 1, turn: 0 })[0]);
    rig.send(&udp.request(1, Round::nth(9, 1))[..100]);
    let text = trace.wait().success();
    let expected = [
        ["eth0 rx arp_answered", "who has 198.18.0.254?"],
        ["eth0 tx sent", "ARP reply"],
        ["rx added", "198.18.0.1:4000 > 198.18.0.254:48864 SwitchML slot 9 set 1"],
        ["rx added", "RoCE WRITE FIRST qpn 0x810001 psn 100 slot 4 set 0 256 B"],
        ["rx truncated", "shorter than its headers say"],
    ];
    assert_eq!(text.lines().count(), expected.len());
    text.lines().zip(expected).for_each(|(line, phrases)| assert_says(line, &phrases));

    let mut trace = start_capture(&rig, "trace 1 --json");
    rig.send(&udp.request(0, Round::nth(9, 1)));
    assert_has(
        &trace.wait().json(),
        json!({"direction": "rx", "verdict": "repeated", "length": 308}),
    );
}
