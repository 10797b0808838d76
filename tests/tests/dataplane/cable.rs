//! A veth pair in a private network namespace, with a worker's raw socket at one end.

use std::{iter, net::Ipv4Addr, sync::LazyLock, time::Instant};

use nix::{
    poll::{PollFd, PollFlags, poll},
    sched::sched_getcpu,
};
use swml_io::{Backend, Filter, Lane, OpenError, Port, PortOptions};
use swml_tests::{Netns, Peer, Station, TIMEOUT, Veth, wait_until};
use swml_wire::{HeaderTemplate, MacAddr, Route, Transport, UdpPorts};

pub const SWITCH_IP: Ipv4Addr = Station::SWITCH.ip;
pub const SWITCH_MAC: MacAddr = MacAddr(Station::SWITCH.mac);
pub const WORKER_IP: Ipv4Addr = Station::worker(0).ip;
/// The address that the `udp` back end makes up for [`WORKER_IP`].
pub const WORKER_MAC: MacAddr = MacAddr::from_u64(0x0200_c612_0001);
pub const CM_PORT: u16 = 50099;

pub const TO_SWITCH: Route = Route {
    source_mac: WORKER_MAC,
    destination_mac: SWITCH_MAC,
    vlan: None,
    source_ip: WORKER_IP,
    destination_ip: SWITCH_IP,
    dscp: 0,
};
pub const TO_WORKER: Route = Route {
    source_mac: SWITCH_MAC,
    destination_mac: WORKER_MAC,
    vlan: None,
    source_ip: SWITCH_IP,
    destination_ip: WORKER_IP,
    dscp: 0,
};
pub const PORTS: UdpPorts = UdpPorts { source: 4000, destination: 0xbee0 };

/// Moves this thread into a new network namespace, where the ports that it opens will be.
pub fn enter_private_netns() -> Netns {
    let netns = Netns::private();
    netns.enter();
    netns
}

/// A payload that no other `number` or position shares.
pub fn payload(number: usize, len: usize) -> Vec<u8> {
    (0..).flat_map(|at: u32| (at << 20 | number as u32).to_le_bytes()).take(len).collect()
}

/// As [`payload`], but quick enough for many thousands of jumbo frames in a debug build.
pub fn noise(number: usize, len: usize) -> &'static [u8] {
    static BYTES: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut rng = fastrand::Rng::with_seed(0);
        iter::repeat_with(|| rng.u8(..)).take(1 << 16).collect()
    });
    &BYTES[number..][..len]
}

pub fn frame(route: &Route, ports: UdpPorts, payload: &[u8]) -> Vec<u8> {
    HeaderTemplate::new(route, Transport::Udp).wrap(ports, payload)
}

pub fn request(number: usize, len: usize) -> Vec<u8> {
    frame(&TO_SWITCH, PORTS, &payload(number, len))
}

pub fn reply(number: usize, len: usize) -> Vec<u8> {
    frame(&TO_WORKER, PORTS.swapped(), &payload(number, len))
}

pub fn shared_address() -> Filter {
    Filter::SharedAddress { ip: SWITCH_IP, mac: SWITCH_MAC, cm_ports: vec![1, CM_PORT] }
}

pub fn options(backend: Backend, lanes: usize) -> PortOptions {
    PortOptions {
        backend,
        interface: "switch0".into(),
        filter: shared_address(),
        cores: vec![sched_getcpu().unwrap(); lanes],
        ring_size: 1024,
        eal_args: vec![
            "--no-pci".into(),
            "--no-huge".into(),
            format!("--vdev=net_af_packet0,iface=switch0,framecnt=1024,qpairs={lanes}"),
        ],
    }
}

pub fn open(backend: Backend, lanes: usize) -> Port {
    swml_io::open(&options(backend, lanes)).unwrap()
}

pub fn refusal(result: Result<Port, OpenError>) -> String {
    result.err().expect("the port should not open").to_string()
}

/// A veth pair: `switch0` has the switch's addresses, and the test plays a worker on `worker0`.
pub struct Cable {
    pub host: Netns,
    pub worker: Peer,
}

impl Cable {
    /// Lays the cable in a new namespace, and moves this thread there.
    pub fn new(mtu: usize, queues: usize) -> Self {
        let host = enter_private_netns();
        Veth { queues, mtu }.connect((&host, "switch0"), (&host, "worker0"));
        host.assign("switch0", Station::SWITCH);
        host.sh(&format!(
            "ip link set worker0 address {WORKER_MAC}
            ip neighbour add {WORKER_IP} lladdr {WORKER_MAC} dev switch0"
        ));
        Self { worker: Peer::open(&host, "worker0"), host }
    }

    pub fn send(&self, frame: &[u8]) {
        wait_until("the link to take a frame", || self.worker.try_send(frame).is_ok());
    }

    pub fn receive(&self) -> Vec<u8> {
        self.worker.receive()
    }
}

/// Receives `count` frames as a poll core does, sleeping on the lanes' descriptors, and says which
/// lane each came from.
pub fn receive_by_lane(lanes: &mut [Lane], count: usize) -> Vec<(usize, Vec<u8>)> {
    let (mut frames, deadline) = (Vec::new(), Instant::now() + TIMEOUT);
    while frames.len() < count {
        assert!(Instant::now() < deadline, "only {} of {count} frames arrived", frames.len());
        let before = frames.len();
        for (at, lane) in lanes.iter_mut().enumerate() {
            let (earlier, limit) = (frames.len(), (count - frames.len()).min(7));
            let told = lane.receiver.receive(limit, &mut |frame| frames.push((at, frame.to_vec())));
            assert!(told == frames.len() - earlier && told <= limit);
        }
        if frames.len() == before {
            let descriptors = lanes.iter().flat_map(|lane| lane.receiver.descriptors());
            let mut watched: Vec<_> =
                descriptors.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
            let timeout = if watched.is_empty() { 1 } else { TIMEOUT.as_millis() as u16 };
            poll(&mut watched, timeout).unwrap();
        }
    }
    frames
}

pub fn receive(port: &mut Port, count: usize) -> Vec<Vec<u8>> {
    receive_by_lane(&mut port.lanes, count).into_iter().map(|(_, frame)| frame).collect()
}

/// Queues frames, flushing only when there is no room, and at the end.
pub fn transmit(lane: &mut Lane, frames: &[Vec<u8>]) {
    let transmitter = &mut lane.transmitter;
    for frame in frames {
        wait_until("room to transmit", || {
            let queued = transmitter.reserve(frame.len()).map(|room| room.copy_from_slice(frame));
            if queued.is_none() {
                transmitter.flush();
            }
            queued.is_some()
        });
    }
    wait_until("the frames to leave", || !transmitter.flush());
}
