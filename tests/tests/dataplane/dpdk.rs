//! DPDK starts once in a process, so each of these tests runs in a process of its own.

use std::{env, thread};

use nix::{sched::sched_getaffinity, unistd::Pid};
use swml_io::{Backend, LinkState, Port, PortOptions};
use swml_tests::{Netns, Process, TIMEOUT, require_root, wait_until};

use crate::{cable::*, conformance};

pub fn in_own_process(test: impl FnOnce()) {
    const IS_CHILD: &str = "SWML_TEST_IN_OWN_PROCESS";
    require_root!();
    if env::var_os(IS_CHILD).is_some() {
        enter_private_netns();
        return test();
    }
    let mut this_test = Netns::machine().command(env::current_exe().unwrap());
    this_test.args(["--exact", thread::current().name().unwrap()]).env(IS_CHILD, "1");
    let report = Process::spawn(this_test).wait_within(3 * TIMEOUT).success();
    assert!(report.contains("1 passed"), "{report}");
}

fn open(interface: &str, lanes: usize, eal_args: &str) -> Result<Port, swml_io::OpenError> {
    let eal_args =
        ["--no-pci"].into_iter().chain(eal_args.split_whitespace()).map(String::from).collect();
    swml_io::open(&PortOptions {
        interface: interface.into(),
        eal_args,
        ..options(Backend::Dpdk, lanes)
    })
}

/// The socket's name is abstract, so it belongs to the test's network namespace.
const MEMIF_PAIR: &str = "--no-huge --vdev=net_memif0,role=server,socket=swml,mac=02:00:00:00:00:fe \
                          --vdev=net_memif1,role=client,socket=swml,rsize=8";

#[test]
fn frames_arrive_on_net_af_packet() {
    in_own_process(|| {
        conformance::frames_arrive_whole_and_in_order_as_the_ring_wraps(Backend::Dpdk)
    });
}

#[test]
fn frames_leave_on_net_af_packet() {
    in_own_process(|| {
        conformance::frames_leave_whole_and_in_order_as_the_ring_wraps(Backend::Dpdk)
    });
}

#[test]
fn flows_spread_over_the_queues_of_net_af_packet() {
    in_own_process(|| conformance::flows_spread_over_lanes_and_keep_their_order(Backend::Dpdk));
}

/// Two of these devices on one interface would share its frames by a hash, so each has a test.
fn carries(slots: &str, mtu: usize) {
    in_own_process(|| {
        let cable = Cable::new(4200, 1);
        let device = format!("--no-huge --vdev=net_af_packet0,iface=switch0{slots}");
        let mut port = open("net_af_packet0", 1, &device).unwrap();
        assert_eq!(port.info.mtu, mtu);
        cable.send(&request(0, mtu - 28));
        assert!(receive(&mut port, 1) == [request(0, mtu - 28)]);
        transmit(&mut port.lanes[0], &[reply(0, mtu - 28)]);
        assert!(cable.receive() == reply(0, mtu - 28));
    });
}

#[test]
fn net_af_packet_carries_what_its_slots_hold() {
    carries("", 1920);
}

#[test]
fn net_af_packet_with_larger_slots_carries_the_whole_mtu() {
    carries(",framesz=8192,blocksz=8192", 4200);
}

#[test]
fn memif_carries_each_lane_both_ways_and_pushes_back_when_full() {
    in_own_process(|| {
        let affinity = || sched_getaffinity(Pid::from_raw(0)).unwrap();
        let before = affinity();
        let mut server = open("net_memif0", 2, MEMIF_PAIR).unwrap();
        assert_eq!(affinity(), before, "the EAL left this thread pinned");
        assert_eq!((server.info.mode.as_str(), server.info.mac), ("net_memif", SWITCH_MAC));
        assert_eq!(server.device.status().link, LinkState::Down);
        transmit(&mut server.lanes[0], &[reply(0, 266)]);
        assert_eq!(server.device.status().tx_errors, 1, "a frame is waiting for the next peer");

        let mut client = open("1", 2, "").unwrap();
        assert_eq!((client.info.name.as_str(), client.info.ring_size), ("net_memif1", 256));
        for port in [&mut server, &mut client] {
            wait_until("the link to come up", || port.device.status().link == LinkState::Up);
            // A client offers its buffers when it first polls.
            assert!(port.lanes.iter_mut().all(|lane| lane.receiver.receive(1, &mut |_| {}) == 0));
        }
        for round in 0..40 {
            let (lane, sent) =
                (round % 2, (0..200).map(|at| request(round * 200 + at, 18 + at * 7)));
            let sent: Vec<_> = sent.collect();
            transmit(&mut client.lanes[lane], &sent);
            assert!(
                receive_by_lane(&mut server.lanes[lane..=lane], 200)
                    .into_iter()
                    .map(|(_, f)| f)
                    .eq(sent.clone())
            );
            transmit(&mut server.lanes[lane], &sent);
            assert!(
                receive_by_lane(&mut client.lanes[lane..=lane], 200)
                    .into_iter()
                    .map(|(_, f)| f)
                    .eq(sent)
            );
        }

        let transmitter = &mut client.lanes[0].transmitter;
        let fill = |at| transmitter.reserve(106).map(|room| room.copy_from_slice(&request(at, 64)));
        let accepted = (0..1000).map_while(fill).count();
        assert!((256..1000).contains(&accepted) && transmitter.flush());
        let mut got = receive(&mut server, 256);
        assert!(!transmitter.flush());
        got.extend(receive(&mut server, accepted - 256));
        assert!(got.into_iter().eq((0..accepted).map(|at| request(at, 64))));
    });
}

#[test]
fn a_wrong_port_or_a_missing_server_is_named_with_its_fix() {
    in_own_process(|| {
        let clients = "--no-huge --vdev=net_memif0,socket=a --vdev=net_memif1,socket=b";
        assert!(refusal(open("eth7", 1, clients)).contains("only [net_memif0, net_memif1]"));
        assert!(refusal(open("net_memif1", 1, "")).contains("start a memif server before"));
        assert!(refusal(open("net_memif0", 300, "")).contains("fewer queues (255)"));
    });
}

#[test]
fn a_wrong_eal_argument_is_reported() {
    in_own_process(|| {
        assert!(refusal(open("0", 1, "--no-huge --misspelt")).contains("--misspelt"))
    });
}
