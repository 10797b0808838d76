//! A veth pair in a private network namespace, with a worker's raw socket at one end.

use std::{
    env,
    io::Read,
    net::Ipv4Addr,
    process::Command,
    thread,
    time::{Duration, Instant},
};

use nix::{
    poll::{PollFd, PollFlags, poll},
    sched::{CloneFlags, sched_getcpu, unshare},
    sys::socket::{setsockopt, sockopt},
};
use socket2::{Domain, Socket, Type};
use swml_io::{Backend, Filter, Lane, OpenError, Port, PortOptions, interface::Interface};
use swml_wire::{HeaderTemplate, MacAddr, Route, Transport, UdpPorts};

pub const SWITCH_IP: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 254);
pub const SWITCH_MAC: MacAddr = MacAddr::from_u64(0x0200_0000_00fe);
pub const WORKER_IP: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
/// The address that the `udp` back end makes up for [`WORKER_IP`].
pub const WORKER_MAC: MacAddr = MacAddr::from_u64(0x0200_c612_0001);
pub const CM_PORT: u16 = 50099;
pub const TIMEOUT: Duration = Duration::from_secs(30);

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

/// Runs `test` with this thread in a new network namespace.
pub fn isolated(test: impl FnOnce()) {
    if let Err(error) = unshare(CloneFlags::CLONE_NEWNET) {
        assert!(env::var_os("CI").is_none(), "CI must run this test as root: {error}");
        // Through the handle, so that the test runner does not swallow it.
        let note = format!("SKIPPED {}: needs root\n", thread::current().name().unwrap_or("test"));
        return std::io::Write::write_all(&mut std::io::stderr(), note.as_bytes()).unwrap();
    }
    sh("ip link set lo up; sysctl -qew net.ipv6.conf.default.disable_ipv6=1");
    test();
}

pub fn sh(script: &str) -> String {
    let output = Command::new("sh").args(["-ec", script]).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + TIMEOUT;
    while !condition() {
        assert!(Instant::now() < deadline, "timed out waiting until {what}");
        thread::sleep(Duration::from_millis(2));
    }
}

/// A payload that no other `number` or position shares.
pub fn payload(number: usize, len: usize) -> Vec<u8> {
    (0..).flat_map(|at: u32| (at << 20 | number as u32).to_le_bytes()).take(len).collect()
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

pub fn refusal(result: Result<Port, OpenError>) -> String {
    result.err().expect("the port should not open").to_string()
}

/// `worker0`, whose peer `switch0` has the switch's addresses.
pub struct Cable {
    socket: Socket,
    index: u32,
}

impl Cable {
    pub fn new(mtu: usize, queues: usize) -> Self {
        let shape = format!("mtu {mtu} numrxqueues {queues} numtxqueues {queues}");
        sh(&format!(
            "ip link add switch0 address {SWITCH_MAC} {shape} type veth \
                peer name worker0 address {WORKER_MAC} {shape}
            ethtool -K switch0 tx off
            ip address add {SWITCH_IP}/24 dev switch0
            ip link set switch0 up
            ip link set worker0 up
            ip neighbour add {WORKER_IP} lladdr {WORKER_MAC} dev switch0"
        ));
        wait_until("the link is up", || sh("ip link show switch0").contains("state UP"));
        let all = i32::from((libc::ETH_P_ALL as u16).to_be());
        let socket =
            Socket::new(Domain::PACKET, Type::from(libc::SOCK_RAW), Some(all.into())).unwrap();
        setsockopt(&socket, sockopt::RcvBufForce, &(64 << 20)).unwrap();
        let cable = Self { socket, index: Interface::find("worker0").unwrap().index };
        cable.bind();
        cable
    }

    #[allow(unsafe_code)]
    fn bind(&self) {
        let mut storage = socket2::SockAddrStorage::zeroed();
        // SAFETY: the storage has room for any address, and this one is of the stated family and size.
        let address = unsafe {
            let link = storage.view_as::<libc::sockaddr_ll>();
            (link.sll_family, link.sll_ifindex) = (libc::AF_PACKET as u16, self.index as i32);
            socket2::SockAddr::new(storage, size_of::<libc::sockaddr_ll>() as _)
        };
        self.socket.bind(&address).unwrap();
    }

    /// Sends a frame, and returns whether the link took it.
    pub fn try_send(&self, frame: &[u8]) -> bool {
        self.socket.send(frame).is_ok()
    }

    pub fn send(&self, frame: &[u8]) {
        wait_until("the link takes a frame", || self.try_send(frame));
    }

    pub fn receive(&self) -> Vec<u8> {
        self.socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        let mut frame = vec![0; 1 << 16];
        let len = (&self.socket).read(&mut frame).expect("a frame should reach the worker");
        frame.truncate(len);
        frame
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
        wait_until("there is room to transmit", || {
            let queued = transmitter.reserve(frame.len()).map(|room| room.copy_from_slice(frame));
            if queued.is_none() {
                transmitter.flush();
            }
            queued.is_some()
        });
    }
    wait_until("the frames have left", || !transmitter.flush());
}
