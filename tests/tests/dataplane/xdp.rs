//! What only the `af-xdp` back end does: its modes, its queues and the privileges that it needs.

use std::thread;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use swml_io::{Backend, Port, PortOptions};
use swml_tests::{require_root, wait_until};

use crate::cable::*;

#[test]
fn one_lane_reads_every_queue() {
    require_root!();
    let cable = Cable::new(1500, 4);
    let mut port = open(Backend::AfXdp, 1);
    assert_eq!((port.info.mode.as_str(), port.info.queues), ("copy", 4));
    let ports = |at: u16| swml_wire::UdpPorts { source: 4000 + at, ..PORTS };
    let mut sent: Vec<_> = (0..100).map(|at| frame(&TO_SWITCH, ports(at), &[0; 64])).collect();
    sent.iter().for_each(|frame| cable.send(frame));
    let mut got = receive(&mut port, sent.len());
    sent.sort();
    got.sort();
    assert!(got == sent);
}

#[test]
fn a_driver_that_refuses_xdp_gets_generic_mode_and_a_warning() {
    require_root!();
    let cable = Cable::new(1500, 2);
    // veth refuses a program when its peer has more queues.
    cable.host.sh("ethtool -L switch0 rx 1");
    let mut port = open(Backend::AfXdp, 1);
    assert_eq!(port.info.mode, "generic");
    assert!(port.info.warnings[0].contains("swml doctor --interface switch0"));
    assert!(port.info.warnings[0].contains("not less than peer tx queues"), "{:?}", port.info);
    cable.send(&request(0, 1034));
    assert_eq!(receive(&mut port, 1), [request(0, 1034)]);
    transmit(&mut port.lanes[0], &[reply(0, 1034)]);
    assert_eq!(cable.receive(), reply(0, 1034));
}

#[test]
fn copy_mode_keeps_every_buffer_in_flight_and_gets_them_back() {
    require_root!();
    let cable = Cable::new(1500, 1);
    // A queue that barely drains keeps the frames, and with them their completions.
    cable.host.sh("sysctl -qew net.bridge.bridge-nf-call-iptables=0
            ip link add br0 up type bridge; ip link add slow up type veth; ip link set veth0 up
            ip link set worker0 master br0; ip link set slow master br0
            tc qdisc add dev slow root tbf rate 8bit burst 1600 limit 100000000");
    wait_until("the bridge to forward", || {
        cable.host.sh("bridge link").matches("forwarding").count() == 2
    });
    let mut port = open(Backend::AfXdp, 1);
    let transmitter = &mut port.lanes[0].transmitter;
    let to_slow =
        swml_wire::Route { destination_mac: swml_wire::MacAddr::from_u64(2), ..TO_WORKER };
    let frame = frame(&to_slow, PORTS, &payload(0, 1034));
    for _ in 0..3000 {
        transmitter.reserve(frame.len()).into_iter().for_each(|room| room.copy_from_slice(&frame));
        transmitter.flush();
    }
    let backlog = cable.host.sh("tc -s qdisc show dev slow");
    assert!(transmitter.flush(), "{backlog}");
    let queued = backlog.split("backlog ").nth(1).and_then(|rest| rest.split([' ', 'p']).nth(1));
    assert!(queued.unwrap().parse::<usize>().unwrap() > 2000, "{backlog}");

    cable.host.sh("tc qdisc delete dev slow root");
    wait_until("the buffers to come back", || !transmitter.flush());
    assert!(transmitter.reserve(frame.len()).is_some());
}

#[test]
fn too_few_queues_are_refused_with_the_command_that_adds_some() {
    require_root!();
    let _cable = Cable::new(1500, 2);
    let message = refusal(swml_io::open(&options(Backend::AfXdp, 3)));
    assert!(message.contains("`ethtool -L switch0 rx 3 tx 3`"), "{message}");
}

#[test]
fn a_busy_queue_is_named() {
    require_root!();
    let _cable = Cable::new(1500, 1);
    let Port { lanes: _sockets, device, .. } = open(Backend::AfXdp, 1);
    drop(device);
    let message = refusal(swml_io::open(&options(Backend::AfXdp, 1)));
    assert!(message.contains("queue 0 of switch0 is in use"), "{message}");
}

#[test]
fn missing_capabilities_and_a_low_memlock_limit_are_named() {
    require_root!();
    let _cable = Cable::new(1500, 1);
    let refusal_without = |capability, options: PortOptions| {
        let attempt = move || {
            caps::drop(None, caps::CapSet::Effective, capability).unwrap();
            refusal(swml_io::open(&options))
        };
        thread::spawn(attempt).join().unwrap()
    };
    for backend in [Backend::AfXdp, Backend::AfPacket] {
        let message = refusal_without(caps::Capability::CAP_NET_RAW, options(backend, 1));
        assert!(message.contains("cap_net_raw") && message.contains("--backend udp"), "{message}");
    }
    let (_, hard) = getrlimit(Resource::RLIMIT_MEMLOCK).unwrap();
    setrlimit(Resource::RLIMIT_MEMLOCK, hard.min(1 << 20), hard).unwrap();
    let message = refusal_without(caps::Capability::CAP_IPC_LOCK, options(Backend::AfXdp, 1));
    assert!(message.contains("9 MiB") && message.contains("ulimit -l"), "{message}");
}

#[test]
fn the_capabilities_that_the_refusal_names_are_enough() {
    require_root!();
    use caps::Capability::*;
    let _cable = Cable::new(1500, 1);
    let named = [CAP_NET_ADMIN, CAP_NET_RAW, CAP_BPF, CAP_IPC_LOCK].into();
    caps::set(None, caps::CapSet::Effective, &named).unwrap();
    open(Backend::AfXdp, 1).device.set_filter(&shared_address()).unwrap();
}
