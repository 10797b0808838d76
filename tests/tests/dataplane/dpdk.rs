//! DPDK starts once in a process, so each of these tests runs in a process of its own.

use std::{env, fs, thread};

use nix::{sched::sched_getaffinity, unistd::Pid};
use swml_io::{Backend, Lane, LinkState, Port, PortOptions};
use swml_tests::{Netns, Process, TIMEOUT, require_root, wait_until};

use crate::{bodies, cable::*, conformance, lending};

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

/// This device receives the very mbufs that it was given to send, so a head and its body come back
/// as a chain.
const LOOP: &str = "--no-huge --vdev=net_ring0";

/// Runs `test`, which must drop its ports, and returns what they logged.
fn log_of(test: impl FnOnce()) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    tracing_subscriber::fmt().with_writer(file.reopen().unwrap()).init();
    test();
    fs::read_to_string(file).unwrap()
}

fn leaks_nothing(test: impl FnOnce()) {
    in_own_process(|| {
        let log = log_of(test);
        assert!(!log.contains("leaked"), "{log}");
    });
}

#[test]
fn mbufs_that_never_come_back_are_reported() {
    in_own_process(|| {
        let log = log_of(|| {
            let mut port = open("net_ring0", 1, LOOP).unwrap();
            transmit(&mut port.lanes[0], &[reply(0, 266)]);
            bodies::send(&mut port.lanes[0], 1, 266, 2);
        });
        assert!(log.contains("has leaked 4 packet buffers"), "{log}");
    });
}

#[test]
fn lent_frames_stay_intact_on_net_af_packet() {
    leaks_nothing(|| {
        let cable = Cable::new(1500, 2);
        let options =
            PortOptions { cores: options(Backend::Dpdk, 1).cores, ..options(Backend::Dpdk, 2) };
        let mut port = swml_io::open(&options).unwrap();
        lending::stay_intact_as_the_ring_laps(&mut port, &[18, 1400], |_, frame| cable.send(frame));
    });
}

#[test]
fn lent_frames_stay_intact_when_some_span_mbufs() {
    leaks_nothing(|| {
        let mut port = open("net_ring0", 1, LOOP).unwrap();
        lending::stay_intact_as_the_ring_laps(&mut port, &[18, 1400, 8972], |lane, frame| {
            if frame.len() < 100 {
                return transmit(lane, &[frame.to_vec()]);
            }
            let (head, body) = frame.split_at(bodies::HEAD_LEN);
            lane.transmitter.reserve_body(body.len()).unwrap().copy_from_slice(body);
            lane.transmitter.reserve_head(head.len()).unwrap()[..head.len()].copy_from_slice(head);
            assert!(!lane.transmitter.flush());
        });
    });
}

#[test]
fn bodies_arrive_whole_and_in_order() {
    leaks_nothing(|| {
        let mut port = open("net_ring0", 1, LOOP).unwrap();
        assert!(port.lanes[0].transmitter.shortest_body().is_some());
        assert_eq!((port.info.mtu, &port.info.features[..]), (9000, &["shared-bodies"][..]));
        bodies::arrive_whole_and_in_order(&mut port, receive);
    });
}

#[test]
fn heads_wait_for_a_full_ring_and_are_freed_with_their_lane() {
    leaks_nothing(|| {
        let mut port = open("net_ring0", 1, LOOP).unwrap();
        let Lane { transmitter, receiver } = &mut port.lanes[0];
        transmitter.reserve_body(2000).unwrap().copy_from_slice(noise(0, 2000));
        let accepted = (0..5000)
            .take_while(|&at| bodies::queue_head(&mut **transmitter, 0, 2000, at).is_some())
            .count();
        assert!((1000..5000).contains(&accepted) && transmitter.flush());

        let mut arrived = 0;
        let mut check = |frame: &[u8]| {
            assert!(frame == bodies::whole(0, 2000, arrived));
            arrived += 1;
        };
        assert_eq!(receiver.receive(32, &mut check), 32);
        assert!(transmitter.flush());
        while receiver.receive(64, &mut check) > 0 {}
        assert_eq!(arrived + transmitter.progress().unwrap().held, accepted);
        // The lane ends with heads that are chained, and one that is not.
        bodies::queue_head(&mut **transmitter, 0, 2000, 0).unwrap();
    });
}

#[test]
fn a_body_outlasts_the_heads_that_a_down_link_loses() {
    leaks_nothing(|| {
        let mut server = open("net_memif0", 1, MEMIF_PAIR).unwrap();
        // Only one version of this driver is given bodies.
        if server.lanes[0].transmitter.shortest_body().is_none() {
            return;
        }
        assert_eq!(server.device.status().link, LinkState::Down);
        (0..2000).for_each(|number| bodies::send(&mut server.lanes[0], number, 1400, 3));
        assert_eq!(server.device.status().tx_errors, 6000);

        let mut client = open("net_memif1", 1, "").unwrap();
        for port in [&mut server, &mut client] {
            wait_until("the link to come up", || port.device.status().link == LinkState::Up);
        }
        assert_eq!(client.lanes[0].receiver.receive(1, &mut |_| {}), 0);
        bodies::queue_head(&mut *server.lanes[0].transmitter, 1999, 1400, 7).unwrap();
        bodies::send(&mut server.lanes[0], 2000, 1400, 1);
        assert!(
            receive(&mut client, 2) == [bodies::whole(1999, 1400, 7), bodies::whole(2000, 1400, 0)]
        );
    });
}

#[test]
fn a_port_that_is_short_of_memory_gives_up_jumbo_frames_and_bodies() {
    in_own_process(|| {
        let port = open("net_ring0", 1, &format!("{LOOP} -m 48")).unwrap();
        assert_eq!((port.info.mtu, port.lanes[0].transmitter.shortest_body()), (4200, None));
        assert!(port.info.warnings[0].contains("short of memory"), "{:?}", port.info);
    });
}

#[test]
fn a_port_leaves_memory_for_the_next() {
    in_own_process(|| {
        let arguments = format!("{LOOP} --vdev=net_ring1 -m 76");
        let ports = ["net_ring0", "net_ring1"].map(|name| open(name, 1, &arguments).unwrap());
        assert_eq!(ports.map(|port| port.info.mtu), [4200; 2]);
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
