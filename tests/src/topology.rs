//! The networks that tests run on: veth pairs, a bridged LAN, and loopback subnets.

use std::{
    net::{Ipv4Addr, SocketAddr},
    os::{
        linux::net::SocketAddrExt,
        unix::net::{self, UnixDatagram},
    },
};

use swml_proto::DEFAULT_PORT;

use crate::{Daemon, Netns, Station, wait_for, wait_until};

/// The kind of virtual cable to lay. A frame arrives on the queue with the number it was sent on.
#[derive(Clone, Copy)]
pub struct Veth {
    pub queues: usize,
    pub mtu: usize,
}

impl Default for Veth {
    fn default() -> Self {
        Self { queues: 1, mtu: 1500 }
    }
}

impl Veth {
    /// Joins two namespaces, each with the name of its end, and brings the link up. Transmit
    /// offloads are off, so that frames look as they would on a wire.
    pub fn connect(self, near: (&Netns, &str), far: (&Netns, &str)) {
        let Self { queues, mtu } = self;
        let shape = format!("mtu {mtu} numtxqueues {queues} numrxqueues {queues}");
        let peer = format!("peer name {} {shape} netns {}", far.1, far.0.path());
        near.0.sh(&format!("ip link add {} {shape} type veth {peer}", near.1));
        for (netns, name) in [near, far] {
            netns.sh(&format!("ethtool -K {name} tx off; ip link set {name} up"));
        }
        near.0.wait_until_up(near.1);
        far.0.wait_until_up(far.1);
    }
}

impl Netns {
    /// Gives `interface` the station's MAC, and its IP in a /24.
    pub fn assign(&self, interface: &str, station: Station) {
        self.sh(&format!(
            "ip link set {interface} address {}; ip address add {}/24 dev {interface}",
            station.mac_text(),
            station.ip
        ));
    }

    /// Turns IPv6 on for `eth0`, and gives it `ip` in a /64, ready for use.
    pub fn assign_ipv6(&self, ip: &str) {
        self.sh(&format!(
            "cd /proc/sys/net/ipv6/conf/eth0; echo 0 >accept_dad; echo 0 >disable_ipv6
            ip address add {ip}/64 dev eth0 nodad"
        ));
    }

    /// Waits until the kernel has noticed the carrier. Until then it drops what is sent.
    pub fn wait_until_up(&self, interface: &str) {
        let show = format!("ip link show {interface}");
        wait_until("a link to come up", || self.sh(&show).contains("state UP"));
    }
}

/// A link's rate, and the drop-tail queue in front of it.
#[derive(Clone, Copy, Debug)]
pub struct Link {
    pub megabits: u32,
    pub queue_kib: u32,
    /// The token bucket's size, if it is to hold more than a millisecond.
    pub burst_kib: u32,
}

/// Hosts on an ordinary Ethernet switch. Each has one interface, `eth0`.
pub struct Lan {
    /// Where the daemon runs, with the addresses of [`Station::SWITCH`].
    pub switch: Netns,
    /// These have the addresses of [`Station::worker`].
    pub workers: Vec<Netns>,
    /// This one holds the bridge `br0`, with the ports `switch`, `worker0`, `worker1`...
    pub fabric: Netns,
}

impl Lan {
    pub fn new(workers: usize) -> Self {
        Self::with(workers, Veth::default())
    }

    pub fn with(workers: usize, veth: Veth) -> Self {
        let fabric = Netns::private();
        fabric.sh("ip link add br0 up type bridge mcast_snooping 0");
        let host = |port: &str, station| {
            let netns = Netns::private();
            veth.connect((&netns, "eth0"), (&fabric, port));
            netns.assign("eth0", station);
            fabric.sh(&format!("ip link set {port} master br0"));
            netns
        };
        let switch = host("switch", Station::SWITCH);
        let worker = |rank| host(&format!("worker{rank}"), Station::worker(rank));
        Self { switch, workers: (0..workers).map(worker).collect(), fabric }
    }

    /// The switch has `fd00::fe` as well, and the workers `fd00::1`, `fd00::2`...
    pub fn dual_stack(workers: usize) -> Self {
        let lan = Self::new(workers);
        lan.switch.assign_ipv6("fd00::fe");
        (1..).zip(&lan.workers).for_each(|(at, host)| host.assign_ipv6(&format!("fd00::{at:x}")));
        lan
    }

    /// As [`Lan::dual_stack`], without IPv4.
    pub fn ipv6(workers: usize) -> Self {
        let lan = Self::dual_stack(workers);
        for host in lan.workers.iter().chain([&lan.switch]) {
            host.sh("ip -4 address flush dev eth0");
        }
        lan
    }

    /// Starts the daemon on the switch's `eth0`, with further `arguments`.
    #[track_caller]
    pub fn serve(&self, arguments: &str) -> Daemon {
        Daemon::start(&self.switch, &format!("--interface eth0 {arguments}"))
    }

    /// Starts a daemon with the `udp` back end on a worker's host. It spins no core.
    #[track_caller]
    pub fn serve_on(&self, worker: usize) -> Daemon {
        Daemon::start(&self.workers[worker], "--interface eth0 --backend udp --idle-sleep 0")
    }

    /// Pulls a host's cable. The host loses its carrier, and the others are told nothing.
    pub fn unplug(&self, worker: usize) {
        self.fabric.sh(&format!("ip link set worker{worker} down"));
    }

    pub fn plug(&self, worker: usize) {
        self.fabric.sh(&format!("ip link set worker{worker} up"));
    }

    /// Gives the link of a host, `None` being the switch's, a rate and a queue in each direction.
    pub fn shape(&self, worker: Option<usize>, Link { megabits, queue_kib, burst_kib }: Link) {
        let (host, port) = self.link_of(worker);
        // A timer that is later than the bucket is long costs the link some of its rate.
        let burst = (megabits * 125).max(4000).max(burst_kib * 1024);
        let tbf = format!("root tbf rate {megabits}mbit burst {burst} limit {queue_kib}k");
        host.sh(&format!("tc qdisc replace dev eth0 {tbf}"));
        self.fabric.sh(&format!("tc qdisc replace dev {port} {tbf}"));
    }

    /// Lets a host's link carry the batches of TSO and GSO whole, so that the CPU does not do a
    /// NIC's work. Only sockets can read those.
    pub fn offload(&self, worker: Option<usize>) {
        let (host, port) = self.link_of(worker);
        host.sh("ethtool -K eth0 tx on");
        self.fabric.sh(&format!("ethtool -K {port} tx on"));
    }

    /// A host, and the bridge's port that leads to it.
    pub(crate) fn link_of(&self, worker: Option<usize>) -> (&Netns, String) {
        match worker {
            Some(rank) => (&self.workers[rank], format!("worker{rank}")),
            None => (&self.switch, "switch".into()),
        }
    }

    /// Where workers find the controller.
    pub fn controller_address(&self) -> SocketAddr {
        (Station::SWITCH.ip, DEFAULT_PORT).into()
    }
}

/// A /24 of the machine's loopback that no other test is using. It needs no privileges.
pub struct Loopback {
    subnet: [u8; 2],
    _claim: UnixDatagram,
}

impl Loopback {
    pub fn claim() -> Self {
        wait_for("a free loopback subnet", || {
            let subnet = [fastrand::u8(1..255), fastrand::u8(..)];
            let name = net::SocketAddr::from_abstract_name(format!("swml-tests {subnet:?}"));
            Some(Self { subnet, _claim: UnixDatagram::bind_addr(&name.unwrap()).ok()? })
        })
    }

    pub fn switch_ip(&self) -> Ipv4Addr {
        Ipv4Addr::new(127, self.subnet[0], self.subnet[1], 254)
    }

    /// [`Station::worker`], moved into this subnet.
    pub fn worker(&self, rank: usize) -> Station {
        let station = Station::worker(rank);
        let ip = Ipv4Addr::new(127, self.subnet[0], self.subnet[1], station.ip.octets()[3]);
        Station { ip, ..station }
    }

    pub fn controller_address(&self) -> SocketAddr {
        (self.switch_ip(), DEFAULT_PORT).into()
    }

    /// The arguments of `swml serve` for the `udp` back end in this subnet.
    pub fn arguments(&self) -> String {
        let (ip, listen) = (self.switch_ip(), self.controller_address());
        format!("--backend udp --interface lo --ip {ip} --listen {listen}")
    }

    /// Starts that daemon, with further `arguments`.
    #[track_caller]
    pub fn serve(&self, arguments: &str) -> Daemon {
        Daemon::start(&Netns::machine(), &format!("{} {arguments}", self.arguments()))
    }
}
