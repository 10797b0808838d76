//! A daemon on some back end, and a cable to it on which a test plays all of the workers.

use std::{
    collections::HashMap,
    net::{SocketAddr, SocketAddrV4, UdpSocket},
    os::fd::AsFd,
    sync::Mutex,
    time::Duration,
};

use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::signal::Signal,
};
use swml_tests::{
    Daemon, Loopback, Netns, Peer, Process, Station, TIMEOUT, Veth,
    frames::{self, Datagram, ROCE_PORT},
    has_root, skip, swml_binary,
};

/// How long to listen for something that must not come. A loaded machine can only make that pass.
pub const QUIET: Duration = Duration::from_millis(150);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    AfXdp,
    AfPacket,
    /// DPDK's `net_af_packet` driver on the veth.
    Dpdk,
    /// DPDK's `net_memif` driver, with `examples/memif_relay.rs` between it and the veth.
    Memif,
    Udp,
    /// The `udp` back end on the machine's loopback, which needs no privileges.
    Loopback,
}

impl Backend {
    /// Whether this back end can run here. If not, the test is reported as skipped.
    pub fn is_available(self) -> bool {
        if matches!(self, Self::Dpdk | Self::Memif) && !cfg!(feature = "dpdk") {
            skip("the dpdk feature");
            return false;
        }
        self == Self::Loopback || has_root()
    }

    /// The flag that chooses this back end, for a test that lays its own cables.
    pub fn flag(self) -> &'static str {
        match self {
            Self::AfXdp => "--backend af-xdp",
            Self::AfPacket => "--backend af-packet",
            Self::Udp | Self::Loopback => "--backend udp",
            Self::Dpdk | Self::Memif => panic!("DPDK needs a device"),
        }
    }

    /// Whether the daemon sees and makes whole frames.
    pub fn is_raw(self) -> bool {
        !matches!(self, Self::Udp | Self::Loopback)
    }
}

/// Makes a module of tests from each `fn(Backend)`, with a test for each back end of a group.
macro_rules! test_on {
    (all: $($case:ident),+ $(,)?) => {
        $(test_on!($case: af_xdp AfXdp, af_packet AfPacket, dpdk Dpdk, memif Memif, udp Udp,
            loopback Loopback);)+
    };
    (veth: $($case:ident),+ $(,)?) => {
        $(test_on!($case: af_xdp AfXdp, af_packet AfPacket, dpdk Dpdk, memif Memif, udp Udp);)+
    };
    (raw: $($case:ident),+ $(,)?) => {
        $(test_on!($case: af_xdp AfXdp, af_packet AfPacket, dpdk Dpdk, memif Memif);)+
    };
    (kernel: $($case:ident),+ $(,)?) => {
        $(test_on!($case: af_xdp AfXdp, af_packet AfPacket);)+
    };
    ($case:ident: $($name:ident $backend:ident),+) => {
        mod $case {
            $(#[test]
            fn $name() {
                let backend = $crate::rig::Backend::$backend;
                if backend.is_available() {
                    super::$case(backend);
                }
            })+
        }
    };
}

/// Describes a [`Rig`] to build. [`Rig::new`] is shorter for the common case.
#[derive(Clone)]
pub struct Plan<'a> {
    pub backend: Backend,
    /// Further arguments of `swml serve`, in which `{ip}` stands for the controller's IP.
    pub arguments: &'a str,
    pub veth: Veth,
    pub switch: Station,
    /// Whether the switch uses the interface's addresses, rather than `--ip` and `--mac`.
    pub shares_address: bool,
}

impl<'a> Plan<'a> {
    pub fn new(backend: Backend, arguments: &'a str) -> Self {
        let (veth, switch) = (Veth::default(), Station::SWITCH);
        Self { backend, arguments, veth, switch, shares_address: !backend.is_raw() }
    }

    pub fn build(self) -> Rig {
        // Cores that go to sleep at once spare the machine, and have their waking tested too.
        let idle_sleep =
            if self.arguments.contains("--idle-sleep") { "" } else { "--idle-sleep 1" };
        let arguments = format!("{} {idle_sleep}", self.arguments);
        if self.backend == Backend::Loopback {
            return self.on_loopback(&arguments);
        }

        let (host, far) = (Netns::private(), Netns::private());
        self.veth.connect((&host, "eth0"), (&far, "eth0"));
        let mut arguments = arguments.replace("{ip}", "127.0.0.1");
        if self.shares_address {
            host.assign("eth0", self.switch);
        } else {
            arguments += &format!(" --ip {} --mac {}", self.switch.ip, self.switch.mac_text());
        }
        let arguments = format!("{} {arguments}", self.port_arguments());
        let daemon = Daemon::start(&host, &arguments);
        let relay = (self.backend == Backend::Memif).then(|| start_relay(&host, self.veth.mtu));
        let cable = Cable::Veth { peer: Peer::open(&far, "eth0"), far, _relay: relay };
        let rig =
            Rig { backend: self.backend, switch: self.switch, daemon, host, arguments, cable };
        rig.introduce_workers();
        rig
    }

    fn on_loopback(self, arguments: &str) -> Rig {
        let (subnet, host) = (Loopback::claim(), Netns::machine());
        let switch = Station { ip: subnet.switch_ip(), ..self.switch };
        let arguments = format!("{} {arguments}", subnet.arguments());
        let arguments = arguments.replace("{ip}", &switch.ip.to_string());
        let daemon = Daemon::start(&host, &arguments);
        let cable = Cable::Sockets { subnet, sockets: Mutex::default() };
        Rig { backend: self.backend, switch, daemon, host, arguments, cable }
    }

    fn port_arguments(&self) -> String {
        let dpdk = |device: &str, options: &str| {
            format!("--backend dpdk --interface {device} --eal '{EAL} --vdev {device},{options}'")
        };
        match self.backend {
            Backend::Memif => dpdk("net_memif0", &format!("role=server,{MEMIF}")),
            Backend::Dpdk => dpdk("net_af_packet0", "iface=eth0,framecnt=4096"),
            Backend::AfXdp => "--interface eth0".into(),
            backend => format!("--interface eth0 {}", backend.flag()),
        }
    }
}

const EAL: &str = "--no-pci --no-huge";
/// The socket's name is abstract, so each namespace has its own.
const MEMIF: &str = "socket=/swml-memif,rsize=12";

fn start_relay(host: &Netns, mtu: usize) -> Process {
    let mut command = host.command(swml_binary().with_file_name("examples/memif_relay"));
    command.args(["eth0", "net_memif0"]).args(EAL.split(' '));
    command.args(["--vdev", &format!("net_memif0,role=client,{MEMIF},bsize={}", mtu + 548)]);
    let relay = Process::spawn(command);
    relay.wait_for_log("relaying");
    relay
}

enum Cable {
    Veth { peer: Peer, far: Netns, _relay: Option<Process> },
    Sockets { subnet: Loopback, sockets: Mutex<HashMap<SocketAddrV4, UdpSocket>> },
}

pub struct Rig {
    pub backend: Backend,
    pub switch: Station,
    pub daemon: Daemon,
    /// Where the daemon runs. Its end of the cable is `eth0`.
    pub host: Netns,
    arguments: String,
    cable: Cable,
}

impl Rig {
    pub fn new(backend: Backend, arguments: &str) -> Self {
        Plan::new(backend, arguments).build()
    }

    /// Starts the daemon again, once it has ended.
    pub fn restart(&mut self) {
        self.daemon = Daemon::start(&self.host, &self.arguments);
    }

    /// Gives the kernel the workers' MACs if it sends the replies, since these workers answer no ARP.
    pub fn introduce_workers(&self) {
        if self.backend == Backend::Udp {
            self.host.sh("for n in $(seq 253); do
                printf 'neighbour replace 198.18.0.%d lladdr 02:00:00:00:00:%02x dev eth0\\n' $n $n
            done | ip -batch -");
        }
    }

    pub fn worker(&self, index: usize) -> Station {
        match &self.cable {
            Cable::Veth { .. } => Station::worker(index),
            Cable::Sockets { subnet, .. } => subnet.worker(index),
        }
    }

    pub fn workers(&self, indexes: std::ops::Range<usize>) -> Vec<Station> {
        indexes.map(|index| self.worker(index)).collect()
    }

    /// The namespace at the workers' end of the cable, which is `eth0` there too.
    pub fn far(&self) -> &Netns {
        let Cable::Veth { far, .. } = &self.cable else { panic!("loopback has no far end") };
        far
    }

    pub fn peer(&self) -> &Peer {
        let Cable::Veth { peer, .. } = &self.cable else { panic!("loopback has no frames") };
        peer
    }

    /// On loopback, a frame that holds no datagram for the switch is not sent.
    pub fn send(&self, frame: &[u8]) {
        match &self.cable {
            Cable::Veth { peer, .. } => peer.send(frame),
            Cable::Sockets { sockets, .. } => {
                let Some(Datagram { from, to, ports, payload }) = Datagram::parse(frame) else {
                    return;
                };
                assert!(from.ip.is_loopback() && to.ip == self.switch.ip);
                let source = SocketAddrV4::new(from.ip, ports.0);
                let mut sockets = sockets.lock().unwrap();
                let socket =
                    sockets.entry(source).or_insert_with(|| socket_with_large_buffer(source));
                socket.send_to(&payload, (to.ip, ports.1)).unwrap();
            }
        }
    }

    pub fn send_all(&self, frames: &[Vec<u8>]) {
        frames.iter().for_each(|frame| self.send(frame));
    }

    /// The next UDP frame. From a raw back end its headers must be exactly the switch's.
    pub fn receive_within(&self, timeout: Duration) -> Option<Datagram> {
        match &self.cable {
            Cable::Veth { peer, .. } => loop {
                let frame = peer.receive_within(timeout)?;
                match Datagram::parse(&frame) {
                    Some(_) if self.backend.is_raw() => return Some(Datagram::from_switch(&frame)),
                    Some(datagram) => return Some(datagram),
                    None => {}
                }
            },
            Cable::Sockets { sockets, .. } => receive_from_any(&sockets.lock().unwrap(), timeout),
        }
    }

    /// The next frames must be these. Only order within a slot or a queue pair matters.
    #[track_caller]
    pub fn expect(&self, frames: &[Vec<u8>]) {
        let mut expected: Vec<_> = frames.iter().map(|f| Datagram::parse(f).unwrap()).collect();
        let mut received: Vec<_> =
            frames.iter().map_while(|_| self.receive_within(TIMEOUT)).collect();
        assert_eq!(received.len(), expected.len(), "replies are missing");
        expected.sort_by_key(flow);
        received.sort_by_key(flow);
        for (received, expected) in received.iter().zip(&expected) {
            assert_eq!(received, expected);
        }
    }

    #[track_caller]
    pub fn expect_silence(&self) {
        assert_eq!(self.receive_within(QUIET), None);
    }

    #[track_caller]
    pub fn exchange(&self, requests: &[Vec<u8>], replies: &[Vec<u8>]) {
        self.send_all(requests);
        self.expect(replies);
    }

    /// Runs `work` with the daemon stopped, so that whatever it sends piles up in the rings.
    pub fn while_paused(&self, work: impl FnOnce()) {
        self.daemon.signal(Signal::SIGSTOP);
        self.daemon.wait_until_stopped();
        work();
        self.daemon.signal(Signal::SIGCONT);
    }
}

/// The key within which replies keep their order: the worker, and the QPN or the slot.
fn flow(datagram: &Datagram) -> (u32, u16, Vec<u8>) {
    let Datagram { to, ports, payload, .. } = datagram;
    let field = if ports.1 == ROCE_PORT { 5..8 } else { 6..8 };
    (to.ip.into(), ports.1, payload[field].to_vec())
}

fn socket_with_large_buffer(address: SocketAddrV4) -> UdpSocket {
    let socket = UdpSocket::bind(address).unwrap();
    socket2::SockRef::from(&socket).set_recv_buffer_size(1 << 22).unwrap();
    socket
}

fn receive_from_any(
    sockets: &HashMap<SocketAddrV4, UdpSocket>,
    timeout: Duration,
) -> Option<Datagram> {
    let mut waiting: Vec<_> =
        sockets.values().map(|socket| PollFd::new(socket.as_fd(), PollFlags::POLLIN)).collect();
    poll(&mut waiting, PollTimeout::try_from(timeout).unwrap()).unwrap();
    let ((local, socket), _) = sockets.iter().zip(&waiting).find(|(_, w)| w.any() == Some(true))?;
    let mut buffer = [0; 1 << 13];
    let (len, SocketAddr::V4(remote)) = socket.recv_from(&mut buffer).unwrap() else {
        unreachable!("the socket is IPv4")
    };
    let station =
        |at: &SocketAddrV4| Station { ip: *at.ip(), ..Station::numbered(at.ip().octets()[3]) };
    let ports = (remote.port(), local.port());
    Datagram::parse(&frames::udp(station(&remote), station(local), ports, &buffer[..len]))
}
