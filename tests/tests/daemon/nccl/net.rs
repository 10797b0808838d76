//! ncclNet, which takes the place of NCCL's own sockets.

use std::{thread, time::Duration};

use nix::sys::signal::Signal;
use swml_tests::{
    Finished, Lan, Link, Netns, Process, Station,
    nccl_net::{Ring, assert_error},
    require_root, wait_until,
};

const NO_HELPERS: &str = "NCCL_SOCKET_NTHREADS=0";
const HELPERS: &str = "NCCL_SOCKET_NTHREADS=3";
const BOTH_WAYS: [&str; 2] = [NO_HELPERS, HELPERS];

fn on_loopback(settings: &str, scenario: &str) -> Finished {
    let (ring, settings) = (Ring::new(1), format!("NCCL_SOCKET_IFNAME=lo {settings}"));
    Process::run(ring.command(&Netns::machine(), 0, &settings, scenario))
}

fn two_hosts() -> Lan {
    let lan = Lan::new(2);
    (0..2).for_each(|host| lan.offload(Some(host)));
    lan
}

/// The number on the line that starts with `name`.
#[track_caller]
fn figure(output: &str, name: &str) -> usize {
    output.lines().find_map(|it| it.strip_prefix(name)?.trim().parse().ok()).expect(output)
}

/// The helpers' epoll instance, and the event that stops them.
const FOR_HELPERS: usize = 2;

#[test]
fn messages_of_every_size_arrive_in_each_version() {
    for (version, settings) in [(10, HELPERS), (11, NO_HELPERS), (12, "NCCL_SOCKET_NTHREADS=1")] {
        let (mut ring, settings) = (Ring::new(1), format!("NCCL_SOCKET_IFNAME=lo {settings}"));
        ring.version = version;
        Process::run(ring.command(&Netns::machine(), 0, &settings, "exchange 2")).success();
    }
}

#[test]
fn messages_arrive_through_a_small_queue() {
    require_root!();
    let lan = Lan::new(2);
    lan.shape(Some(0), Link { megabits: 1000, queue_kib: 256, burst_kib: 64 });
    let ring = Ring::new(2);
    let ranks = ring.start(&lan, ["", ""], "exchange 2");
    let spare_cpus = thread::available_parallelism().unwrap().get().saturating_sub(2);
    for output in ranks.map(|mut rank| rank.wait().success()) {
        // A link of 10 Gbit/s gets two data streams beside the control stream.
        assert_eq!(figure(&output, "descriptors"), 4 * 3 + FOR_HELPERS * spare_cpus.min(1));
        assert_eq!(figure(&output, "threads"), spare_cpus.min(4 * 2));
    }
}

#[test]
fn the_receivers_settings_come_first_and_then_the_senders() {
    require_root!();
    let lan = two_hosts();
    let six = "NCCL_SOCKET_NTHREADS=3 NCCL_NSOCKS_PERTHREAD=2";
    for (settings, streams) in [([six, NO_HELPERS], 7 + 1), ([six, ""], 7 + 7)] {
        let ring = Ring::new(2);
        for output in ring.start(&lan, settings, "exchange 1").map(|mut it| it.wait().success()) {
            assert_eq!(figure(&output, "descriptors"), streams + FOR_HELPERS);
            assert!(figure(&output, "threads") >= 3, "{output}");
        }
    }
}

#[test]
fn hundreds_of_comms_take_little_more_than_a_descriptor_each() {
    let output = on_loopback("", "exchange 200").success();
    assert!(figure(&output, "descriptors") <= 400 + 256 + FOR_HELPERS, "{output}");
    assert!(figure(&output, "threads") <= 32, "{output}");
}

#[test]
fn ranks_connect_by_ipv6_even_with_only_link_local_addresses() {
    require_root!();
    for prefix in ["fd00", "fe80"] {
        let (lan, ring) = (two_hosts(), Ring::new(2));
        for (index, host) in lan.workers.iter().enumerate() {
            host.sh(&format!(
                "ip link set eth0 addrgenmode none; echo 0 >/proc/sys/net/ipv6/conf/eth0/disable_ipv6
                 ip address add {prefix}::1{index}/64 dev eth0 nodad"
            ));
        }
        let ranks = ring.stopped_transfer(&lan, "NCCL_SOCKET_FAMILY=AF_INET6");
        ranks.iter().for_each(Process::resume);
        for output in ranks.map(|mut rank| rank.wait().success()) {
            assert!(output.contains(&format!("at {prefix}::1")), "{output}");
        }
    }
}

#[test]
fn senders_use_the_communicators_traffic_class() {
    require_root!();
    for version in [10, 12] {
        let (lan, mut ring) = (two_hosts(), Ring::new(2));
        ring.version = version;
        let _ranks = ring.stopped_transfer(&lan, "");
        assert_eq!(lan.workers[0].sh("ss --tcp --tos").matches("tos:0x28").count(), 3);
    }
}

#[test]
fn a_full_comm_refuses_a_request_and_takes_it_later() {
    on_loopback("", "full").success();
}

#[test]
fn helpers_work_unattended_and_sleep_while_they_cannot() {
    on_loopback(HELPERS, "unattended").success();
    on_loopback(HELPERS, "idle").success();
}

#[test]
fn an_abort_gives_the_memory_back_when_it_is_deregistered() {
    on_loopback(HELPERS, "abort 0").success();
    on_loopback(HELPERS, "abort 1").success();
}

#[test]
fn what_a_peer_sent_before_it_closed_still_arrives() {
    for settings in BOTH_WAYS {
        let rank = on_loopback(settings, "early-close");
        assert!(rank.stdout.contains("the message is whole"), "{}", rank.stdout);
        assert_error(rank, "test", 6, &["lost the rank at 127.0.0.1:"]);
    }
}

#[test]
fn a_message_larger_than_its_receive_is_an_error() {
    for size in [0, 500_000] {
        let sizes = format!("sent {} bytes where at most {size} were", size + 1);
        let rank = on_loopback(HELPERS, &format!("too-large {size}"));
        assert_error(rank, "test", 5, &[&sizes, "the same sizes"]);
    }
}

#[test]
fn a_peer_that_dies_in_a_message_is_an_error_with_its_address() {
    require_root!();
    let lan = two_hosts();
    lan.shape(Some(0), Link { megabits: 10, queue_kib: 256, burst_kib: 64 });
    for (settings, dead) in BOTH_WAYS.into_iter().flat_map(|it| [(it, 0), (it, 1)]) {
        let received = || lan.workers[1].sh("cat /sys/class/net/eth0/statistics/rx_bytes");
        let (ring, received) = (Ring::new(2), || figure(&received(), ""));
        let small_buffers = format!("{settings} NCCL_SOCKET_SNDBUF=20000");
        let (mut ranks, before) = (ring.stopped_transfer(&lan, &small_buffers), received());
        ranks.iter().for_each(Process::resume);
        wait_until("the message to be under way", || received() > before + 100_000);
        ranks[dead].stop(Signal::SIGKILL);
        let peer = format!("lost the rank at {}:", Station::worker(dead).ip);
        assert_error(ranks[1 - dead].wait(), "test", 6, &[&peer, "ended or aborted"]);
    }
}

/// The two wait side by side, on hosts whose kernels give up resending within seconds.
#[test]
fn a_vanished_host_is_an_error_and_a_stopped_peer_is_not() {
    require_root!();
    let (lans, rings) = ([two_hosts(), two_hosts()], [Ring::new(2), Ring::new(2)]);
    for host in lans.iter().flat_map(|lan| &lan.workers) {
        host.sh("echo 3 >/proc/sys/net/ipv4/tcp_retries2");
    }
    let [vanished, stopped] = [0, 1].map(|it| rings[it].stopped_transfer(&lans[it], ""));
    lans[0].fabric.sh("ip link set worker1 nomaster");
    stopped[..1].iter().chain(&vanished).for_each(Process::resume);
    for (rank, mut process) in vanished.into_iter().enumerate() {
        let peer = format!("lost the rank at {}:", Station::worker(1 - rank).ip);
        assert_error(process.wait(), "test", 6, &[&peer, "stopped answering"]);
    }
    thread::sleep(Duration::from_secs(1));
    stopped[1].resume();
    for mut rank in stopped {
        rank.wait().success();
    }
}

#[test]
fn stray_connections_neither_fail_nor_block_a_listener() {
    on_loopback(HELPERS, "strays").success();
}

#[test]
fn a_rank_without_the_plugin_is_an_error_at_both_ends() {
    let fix = "give all ranks the same plugin";
    assert_error(on_loopback("", "foreign-handle"), "connect", 5, &["another network", fix]);
    assert_error(on_loopback("", "foreign-peer"), "accept", 5, &["rank at 127.0.0.1", fix]);
}

#[test]
fn a_refused_connection_is_tried_as_often_as_nccl_would() {
    require_root!();
    // Nothing else can take the port that the listener gives up.
    let host = Netns::private();
    let run = |settings, scenario| Process::run(Ring::new(1).command(&host, 0, settings, scenario));
    let rank = run("NCCL_SOCKET_RETRY_CNT=3 NCCL_SOCKET_RETRY_SLEEP_MSEC=1", "refused 50000");
    assert_error(rank, "connect", 6, &["cannot connect to 127.0.0.1:", "in 4 tries"]);
    // The first call opens the sockets, and the end of the communicator closes them.
    for calls in ["refused 1", "refused 100"] {
        assert_eq!(figure(&run("", calls).success(), "left open"), 0);
    }
}
