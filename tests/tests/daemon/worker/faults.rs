//! Packets that are late, damaged or refused by the host cost time, and change no sum.

use std::{collections::VecDeque, ops::Range};

use fastrand::Rng;
use swml_tests::{Lan, require_root};
use swml_worker::{Op, Transport, Worker};

use super::{TRANSPORTS, check_sums, in_parallel, join, tampering::Detour};
use crate::rig::QUIET;

/// Rank 1's requests enter the bridge on the first, and all replies on the second.
const PORTS: [&str; 2] = ["worker1", "switch"];
const IP_ADDRESSES: Range<usize> = 26..34;
const UDP_PORTS: Range<usize> = 34..38;
const UDP_CHECKSUM: Range<usize> = 40..42;

/// Makes calls of one packet, each with other values.
fn check_small_calls(workers: &mut [Worker], calls: i32) {
    in_parallel(workers, |rank, worker| {
        for call in 0..calls {
            let mut values = [call * (rank as i32 + 1); 16];
            worker.allreduce(&mut values).unwrap();
            assert_eq!(values, [call * 3; 16], "call {call}");
        }
    });
}

#[test]
fn a_packet_may_come_any_number_of_calls_late() {
    require_root!();
    let lan = Lan::new(2);
    let (_daemon, detour) = (lan.serve("--idle-sleep 0"), Detour::new(&lan));
    for port in PORTS {
        let mut workers =
            join(&lan.workers, lan.controller_address(), |options| options.window = Some(1));
        // Each packet that is held sets all earlier ones off again, so they come at many ages, the
        // multiples of 128 calls among them.
        let mut held = VecDeque::new();
        let delay = |frame: Vec<u8>| {
            held.push_front(frame);
            held.iter().skip(1).cloned().collect()
        };
        detour.during((port, 33), delay, || check_small_calls(&mut workers, 700));
    }
}

#[test]
fn packets_of_an_earlier_launch_change_nothing() {
    require_root!();
    let lan = Lan::new(2);
    let (_daemon, detour) = (lan.serve("--idle-sleep 0"), Detour::new(&lan));
    for (transport, port) in TRANSPORTS.into_iter().flat_map(|it| PORTS.map(|port| (it, port))) {
        let launch = || {
            join(&lan.workers, lan.controller_address(), |options| options.transport = transport)
        };
        let (mut workers, mut recorded) = (launch(), Vec::new());
        let record = |frame: Vec<u8>| {
            recorded.push(frame.clone());
            vec![frame]
        };
        detour.during((port, 1), record, || _ = check_sums(&mut workers, &[16; 4]));
        drop(workers);

        let mut workers = launch();
        let replay = |frame: Vec<u8>| {
            let mut frames = recorded.clone();
            frames.retain(|old| old[IP_ADDRESSES] == frame[IP_ADDRESSES]);
            // A new launch may get the UDP ports of the last. RoCE's always does.
            for old in frames.iter_mut().filter(|_| transport == Transport::Udp) {
                old[UDP_PORTS].copy_from_slice(&frame[UDP_PORTS]);
                old[UDP_CHECKSUM].fill(0);
            }
            [frames, vec![frame]].concat()
        };
        detour.during((port, 1), replay, || check_small_calls(&mut workers, 8));
    }
}

#[test]
fn a_flipped_bit_anywhere_is_a_loss() {
    require_root!();
    let lan = Lan::new(2);
    let (detour, mut rng) = (Detour::new(&lan), Rng::with_seed(1));
    for (backend, transport) in [
        ("udp", Transport::Udp),
        ("af-packet", Transport::Udp),
        ("af-xdp", Transport::Udp),
        ("af-xdp", Transport::Roce),
    ] {
        let _daemon = lan.serve(&format!("--backend {backend} --idle-sleep 0"));
        for port in PORTS {
            let mut workers = join(&lan.workers, lan.controller_address(), |options| {
                options.transport = transport
            });
            let flip = |mut frame: Vec<u8>| {
                // Half of the flips hit the header. No kernel may catch them first.
                let end = if rng.bool() { frame.len().min(82) } else { frame.len() };
                frame[rng.usize(UDP_CHECKSUM.end..end)] ^= 1 << rng.u8(..8);
                frame[UDP_CHECKSUM].fill(0);
                vec![frame]
            };
            detour.during((port, 23), flip, || assert!(check_sums(&mut workers, &[60_000]) > 0));
        }
    }
}

#[test]
fn sends_that_the_host_refuses_for_a_while_are_losses() {
    require_root!();
    let lan = Lan::new(2);
    let _daemon = lan.serve("--idle-sleep 0");
    let host = &lan.workers[1];
    let route =
        |kind| (format!("ip route add {kind} 198.18.0.254"), "ip route delete 198.18.0.254");
    let firewall = "nft 'table inet f { chain out {
        type filter hook output priority 0; meta l4proto udp drop; }; }'";
    for tofino_format in [false, true] {
        let mut workers = join(&lan.workers, lan.controller_address(), |options| {
            options.tofino_format = tofino_format;
        });
        for (refuse, allow) in [
            (firewall.into(), "nft flush ruleset"),
            route("unreachable"),
            route("prohibit"),
            route("blackhole"),
            ("ip link set eth0 down".into(), "ip link set eth0 up"),
        ] {
            host.sh(&refuse);
            let calls: Vec<_> =
                workers.iter_mut().map(|it| it.start_in_place([1; 1000], Op::Sum)).collect();
            assert!(!calls[1].wait_for(QUIET), "the call ended after {refuse}");
            host.sh(allow);
            calls.into_iter().for_each(|call| assert_eq!(call.wait().unwrap(), [2; 1000]));
        }
    }
}
