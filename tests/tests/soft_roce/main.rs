//! Linux's RDMA stack as the worker: `examples/verbs` on Soft-RoCE, against the daemon.
//!
//! Booting takes longer than any case, so one test runs them all.

use std::{iter, time::Duration};

use nix::sys::signal::Signal;
use swml_proto::RdmaSessionRequest;
use swml_tests::{
    Daemon, Guest, Hardware, Kernel, Lan, Netns, Nic, Peer, Running, Station, has_program,
    require_guest, tshark,
};

const SWITCH: std::net::Ipv4Addr = Station::SWITCH.ip;
/// When to resend, in milliseconds. Soft-RoCE does not recover from a message that is cut short,
/// so only messages of one packet can be resent safely.
const SOON: u32 = 50;
const NEVER: u32 = 3_600_000;

#[test]
fn real_verbs_workers_get_exact_sums() {
    require_guest!();
    if !has_program("tshark") {
        return;
    }
    let lan = Lan::new(0);
    let guest = boot(&lan);
    let from_switch = Peer::open(&lan.fabric, "switch");
    let mut daemon = lan.serve("");

    librdmacm_reads_the_limits_and_a_refusal(&guest);
    sums_are_exact_however_the_job_is_joined(&guest, &daemon);
    sums_are_exact_with_loss(&guest, &daemon);
    a_worker_hears_that_its_job_has_ended(&guest, &mut daemon);
    tshark_decodes_all_that_the_switch_sent(&from_switch);
}

/// A guest with the addresses of workers 0 and 1, and the verbs programs.
fn boot(lan: &Lan) -> Guest {
    let hardware = Hardware { kernel: Kernel::Oldest, nics: &[Nic::VIRTIO], ..Hardware::default() };
    let guest = Guest::boot(lan, hardware);
    let (share, flags) = (guest.share(), "-O1 -Wall -Wextra -Werror");
    Netns::machine().sh(&format!(
        "cd ../examples/verbs; make --silent OUT={share:?} CFLAGS='{flags}'
         cc {flags} -I . -o {share:?}/allreduce-grpc main.c allreduce.c \
             ../../tests/tests/soft_roce/connect_by_grpc.c -libverbs"
    ));
    guest.bring_up("eth0");
    guest.sh(&format!(
        "modprobe --all crc32_generic rdma_rxe rdma_ucm
         mkdir /etc/libibverbs.d; echo 'driver rxe' >/etc/libibverbs.d/rxe.driver
         ip address add {}/24 dev eth0; ip address add {}/24 dev eth0
         rdma link add rxe0 type rxe netdev eth0",
        Station::worker(0).ip,
        Station::worker(1).ip
    ));
    guest
}

fn librdmacm_reads_the_limits_and_a_refusal(guest: &Guest) {
    let limits = guest.sh(&format!("limits {SWITCH}"));
    assert!(limits.contains("packets of 1024 B, 128 workers, 16384 slots"), "{limits}");
    let refused = guest.try_sh(&format!("allreduce {SWITCH} 1 2 2"));
    refused.failure(&["rejected with reason 28: rank 2 is not below the worker count, 2"]);
}

fn sums_are_exact_however_the_job_is_joined(guest: &Guest, daemon: &Daemon) {
    for (job_id, message_size) in [(1, 1024), (2, 4096), (3, 256)] {
        exact(through_cm(guest, job_id, message_size, NEVER));
    }
    for sizes in [(1024, 1024), (1024, 4096), (256, 1024)] {
        exact(through_grpc(guest, daemon, sizes, NEVER));
    }
}

fn sums_are_exact_with_loss(guest: &Guest, daemon: &Daemon) {
    let lost = || {
        let drops = daemon.admin("show drops");
        let row = drops.as_array().unwrap().iter().find(|row| row["reason"] == "simulated_loss");
        row.map_or(0, |row| row["count"].as_u64().unwrap())
    };
    daemon.try_admin("set loss --ingress 0.03 --egress 0.03 --seed 1").success();
    exact(through_cm(guest, 4, 1024, SOON));
    let lost_by_first = lost();
    exact(through_grpc(guest, daemon, (1024, 1024), SOON));
    assert!(0 < lost_by_first && lost_by_first < lost());
    daemon.try_admin("set loss --ingress 0 --egress 0").success();
}

fn a_worker_hears_that_its_job_has_ended(guest: &Guest, daemon: &mut Daemon) {
    let alone = |job_id| {
        let worker = guest.start(&format!("allreduce {SWITCH} {job_id} 0 2"));
        worker.wait_for_log("has joined");
        worker
    };
    let (replaced, reset) = (alone(11), alone(12));
    replaced.wait_for_log("the switch disconnected");
    daemon.try_admin("reset").success();
    reset.wait_for_log("the switch disconnected");
    let stopped = alone(13);
    daemon.stop(Signal::SIGTERM).success();
    stopped.wait_for_log("the switch disconnected");
}

fn tshark_decodes_all_that_the_switch_sent(link: &Peer) {
    let frames: Vec<_> = iter::from_fn(|| link.receive_within(Duration::ZERO)).collect();
    let summaries = tshark::decode(&frames).join("\n");
    for kind in ["Write First", "Write Middle", "Write Last Imm", "Write Only Imm", "ConnectReply"]
    {
        assert!(summaries.contains(kind), "tshark saw no {kind}");
    }
}

/// The count is not a whole number of messages, nor of windows.
fn options(rank: usize, message_size: usize, timeout_ms: u32) -> String {
    format!("-b {} -n 20011 -c 3 -q 3 -m {message_size} -t {timeout_ms}", Station::worker(rank).ip)
}

/// Rank 0 connects by `RDMA_PS_IB`, and rank 1 with an external queue pair.
fn through_cm(
    guest: &Guest,
    job_id: u64,
    message_size: usize,
    timeout_ms: u32,
) -> [Running<'_>; 2] {
    [(0, ""), (1, "-x")].map(|(rank, way)| {
        let options = options(rank, message_size, timeout_ms);
        guest.start(&format!("allreduce {options} {way} {SWITCH} {job_id} {rank} 2"))
    })
}

fn through_grpc<'a>(
    guest: &'a Guest,
    daemon: &Daemon,
    (packet_size, message_size): (usize, usize),
    timeout_ms: u32,
) -> [Running<'a>; 2] {
    let registered = [0, 1].map(|rank| {
        let options = options(rank, message_size, timeout_ms);
        let worker = guest.start(&format!("allreduce-grpc {options} {SWITCH} 0 {rank} 2"));
        let line = worker.wait_for_output("\n");
        let numbers: Vec<u32> = line.split_whitespace().map(|n| n.parse().expect(&line)).collect();
        let station = Station { mac: Nic::station(0).mac, ..Station::worker(rank) };
        let request = RdmaSessionRequest {
            message_size: message_size as u32,
            rkey: numbers[0],
            qpns: numbers[1..].iter().step_by(2).copied().collect(),
            psns: numbers[2..].iter().step_by(2).copied().collect(),
            ..station.rdma_session(rank, 2, packet_size)
        };
        (worker, daemon.controller().rdma_session(request).unwrap())
    });
    registered.map(|(worker, response)| {
        let pairs =
            iter::zip(response.qpns, response.psns).map(|(qpn, psn)| format!(" {qpn} {psn}"));
        worker.type_line(&format!("{packet_size}{}", pairs.collect::<String>()));
        worker
    })
}

#[track_caller]
fn exact(workers: [Running<'_>; 2]) {
    for worker in workers {
        assert!(worker.wait().success().contains("3 sums of 20011 integers were exact"));
    }
}
