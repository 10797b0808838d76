//! Real workers get right sums on each transport and back end, with and without loss.

use std::{net::Ipv4Addr, thread};

use swml_tests::{Daemon, Lan, Loopback, Netns, Peer, Station, Veth, frames, require_root};
use swml_worker::Transport;

use super::{WAYS, check_sums, in_parallel, join};

const WINDOW: usize = 16;

/// Lengths that end around the end of a packet, and of the window.
fn awkward_lengths(payload: usize) -> [usize; 6] {
    let packet = payload / 4;
    [1, 0, packet, packet + 1, WINDOW * packet - 1, 2 * WINDOW * packet + 7]
}

fn set_loss(daemon: &Daemon, loss: f64) {
    daemon.try_admin(&format!("set loss --ingress {loss} --egress {loss} --seed 7")).success();
}

fn udp_matrix(backend: &str) {
    let lan = Lan::new(32);
    let daemon = lan.serve(&format!("--backend {backend}"));
    for count in [1, 2, 8, 32] {
        for (ports, payload, tofino_format) in
            [(1, 256, true), (1, 1024, false), (4, 256, false), (4, 1024, true)]
        {
            println!("{count} workers, {ports} ports, {payload} B, tofino_format {tofino_format}");
            let mut workers = join(&lan.workers[..count], lan.controller_address(), |options| {
                (options.ports, options.payload) = (Some(ports), Some(payload));
                (options.window, options.tofino_format) = (Some(WINDOW), tofino_format);
            });
            let before = check_sums(&mut workers, &awkward_lengths(payload));
            set_loss(&daemon, 0.05);
            assert!(check_sums(&mut workers, &awkward_lengths(payload)) > before, "nothing lost");
            set_loss(&daemon, 0.0);
        }
    }
}

#[test]
fn udp_sums_are_right_on_af_xdp() {
    require_root!();
    udp_matrix("af-xdp");
}

#[test]
fn udp_sums_are_right_on_the_udp_back_end() {
    require_root!();
    udp_matrix("udp");
}

#[test]
fn roce_sums_are_right_on_the_raw_back_ends() {
    require_root!();
    let lan = Lan::new(8);
    for (backend, tofino_format) in
        [("af-xdp", false), ("af-xdp", true), ("af-packet", false), ("af-packet", true)]
    {
        let daemon = lan.serve(&format!("--backend {backend}"));
        for (count, packets, payload) in [(1, 2, 128), (2, 4, 1024), (8, 1, 1024), (8, 4, 256)] {
            println!("{backend}: {count} workers, {packets} packets of {payload} B");
            let mut workers = join(&lan.workers[..count], lan.controller_address(), |options| {
                (options.transport, options.packets_per_message) = (Transport::Roce, packets);
                (options.payload, options.window) = (Some(payload), Some(WINDOW));
                options.tofino_format = tofino_format;
            });
            let before = check_sums(&mut workers, &awkward_lengths(payload));
            set_loss(&daemon, 0.05);
            assert!(check_sums(&mut workers, &awkward_lengths(payload)) > before, "nothing lost");
            set_loss(&daemon, 0.0);
        }
    }
}

#[test]
fn ranks_share_hosts_whose_offloads_are_on() {
    require_root!();
    let lan = Lan::new(2);
    for host in lan.workers.iter().chain([&lan.switch]) {
        host.sh("ethtool -K eth0 tx on");
    }
    lan.fabric.sh("for port in switch worker0 worker1; do ethtool -K $port tx on; done");
    let hosts = [0, 1, 0, 0, 1].map(|host| lan.workers[host].clone());
    for backend in ["af-xdp", "af-packet"] {
        let _daemon = lan.serve(&format!("--backend {backend}"));
        for way in WAYS {
            let mut workers = join(&hosts, lan.controller_address(), |options| {
                (options.transport, options.tofino_format) = way
            });
            check_sums(&mut workers, &[100_003]);
        }
    }
}

#[test]
fn ranks_settle_on_what_all_of_them_can_do() {
    require_root!();
    let lan = Lan::with(3, Veth { mtu: 9000, ..Veth::default() });
    let _daemon = lan.serve("--backend udp");
    for (tofino_format, largest, smallest) in [(false, 8928, 528), (true, 4096, 512)] {
        lan.workers[1].sh("ip link set eth0 mtu 9000");
        let mut workers = join(&lan.workers, lan.controller_address(), |options| {
            options.tofino_format = tofino_format
        });
        assert_eq!(workers[0].payload(), largest);
        check_sums(&mut workers, &[200_003]);

        lan.workers[1].sh("ip link set eth0 mtu 600");
        let mut workers = join(&lan.workers, lan.controller_address(), |options| {
            options.window = (options.rank == 2).then_some(5);
            options.ports = Some(options.rank + 1);
            options.tofino_format = tofino_format;
        });
        assert!(workers.iter().all(|worker| (worker.payload(), worker.window()) == (smallest, 5)));
        check_sums(&mut workers, &[5000]);
    }
}

#[test]
fn a_roce_rank_answers_arp_for_an_address_of_its_own() {
    require_root!();
    let lan = Lan::new(3);
    let _daemon = lan.serve("--backend af-packet");
    let own = Station { ip: Ipv4Addr::new(198, 18, 0, 77), ..Station::worker(0) };
    let mut workers = join(&lan.workers[..2], lan.controller_address(), |options| {
        options.transport = Transport::Roce;
        options.ip = (options.rank == 0).then_some(own.ip.into());
    });
    let (asker, peer) = (Station::worker(2), Peer::open(&lan.workers[2], "eth0"));
    peer.send(&frames::arp_request(asker, own.ip));
    check_sums(&mut workers, &[3000]);
    let reply = frames::arp_reply(own, asker);
    swml_tests::wait_until("the ARP reply", || peer.receive() == reply);
}

#[test]
fn only_the_floats_that_are_not_finite_come_back_so() {
    const INF: f32 = f32::INFINITY;
    let loopback = Loopback::claim();
    let _daemon = loopback.serve("");
    for tofino_format in [false, true] {
        let workers = join(&vec![Netns::machine(); 2], loopback.controller_address(), |options| {
            options.tofino_format = tofino_format
        });
        let inputs = [[f32::NAN, INF, INF, -INF, 1.5, 0.0], [1.0, 1.0, -INF, -INF, 2.0, 0.0]];
        let results =
            in_parallel(workers.into_iter().zip(inputs), |_, (mut worker, mut values)| {
                let (mut huge, mut tiny) = ([f32::MAX, 2e38 / 4.0], [1e-45_f32, 0.0]);
                for values in [&mut values[..], &mut huge, &mut tiny] {
                    worker.allreduce(values).unwrap();
                }
                format!("{values:?} {huge:?} {tiny:?}")
            });
        assert_eq!(results, ["[NaN, inf, NaN, -inf, 3.5, 0.0] [inf, 1e38] [3e-45, 0.0]"; 2]);
    }
}

#[test]
fn a_worker_joins_from_async_code_and_moves_to_another_thread() {
    let loopback = Loopback::claim();
    let _daemon = loopback.serve("");
    let options = swml_worker::Options::new(loopback.switch_ip().to_string(), 0, 1);
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let worker = runtime.block_on(async { swml_worker::Worker::join(&options) }).unwrap();
    thread::spawn(|| check_sums(&mut [worker], &[3; 300])).join().unwrap();
}
