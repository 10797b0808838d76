//! The `udp` back end: ordinary sockets, which GRO and GSO make fast. It needs no privileges.
//!
//! The pipeline takes and gives Ethernet frames, so the receiver makes up headers for each datagram,
//! and the transmitter strips them again. Each lane has a socket of its own on each SwitchML port.

mod losses;
mod receive;
mod transmit;

use std::{
    io,
    net::{Ipv4Addr, SocketAddrV4, UdpSocket},
    os::fd::AsRawFd,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed},
    },
};

use nix::{
    errno::Errno,
    sys::{
        epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags},
        socket::{MsgFlags, recv, setsockopt, sockopt},
    },
};
use socket2::{Domain, Socket, Type};
use swml_wire::{Datagram, Ethernet, Ipv4, MAX_MTU, MacAddr, native, switchml::PORTS};

use self::{
    losses::{QueueDrops, ReceiveDrops},
    receive::UdpReceiver,
    transmit::UdpTransmitter,
};
use crate::{
    Device, DeviceStatus, Filter, Lane, OpenError, Port, PortInfo, PortOptions,
    error::{During, retry_while_held},
    gso,
    interface::Interface,
    monitor::Monitor,
    sys::{self, Counter, TxCounters},
};

/// What a frame has in front of its datagram's payload.
const HEADERS_LEN: usize = Ethernet::HEADER_LEN + Datagram::HEADERS_LEN;
const PORT_COUNT: usize = (*PORTS.end() - *PORTS.start() + 1) as usize;
/// What the kernel charges a socket for a lone datagram with 1024 B of values.
const CHARGE_PER_DATAGRAM: usize = 2304;
const MAX_ERRORS_AT_ONCE: usize = 64;

/// A lane's socket for each SwitchML port.
struct LaneSockets {
    by_port: Vec<Socket>,
    /// The epoll set of all these sockets. An event's data is the socket's position.
    epoll: Epoll,
}

impl LaneSockets {
    fn watch_all(&self) -> Result<(), Errno> {
        self.by_port.iter().zip(0..).try_for_each(|(socket, position)| {
            self.epoll.add(socket, EpollEvent::new(EpollFlags::EPOLLIN, position))
        })
    }

    /// Empties a socket's queue of errors, which would keep it ready for ever, and returns how many
    /// were ICMP messages about a reply that did not arrive.
    #[cold]
    fn take_errors(&self, position: usize) -> usize {
        let socket = &self.by_port[position];
        let is_loss = || {
            let mut quoted = [0; native::HEADER_LEN];
            let len = recv(socket.as_raw_fd(), &mut quoted, MsgFlags::MSG_ERRQUEUE).ok()?;
            // An echo or a status may well come after its rank has stopped listening.
            let is_spare = native::Header::parse(&quoted[..len])
                .is_some_and(|(header, _)| header.kind != native::Kind::Result);
            // ICMP quotes a reply. An error without one is local, and its system call has reported it.
            Some(len > 0 && !is_spare)
        };
        let count = std::iter::from_fn(is_loss).take(MAX_ERRORS_AT_ONCE).filter(|&it| it).count();
        socket.take_error().ok();
        count
    }
}

/// What the lanes and the device all use.
#[derive(Default)]
struct Shared {
    ip: AtomicU32,
    mac: AtomicU64,
    too_long: Counter,
    tx: TxCounters,
    /// Whether any lane has sent since the device last looked.
    has_sent: AtomicBool,
}

impl Shared {
    fn new(mac: MacAddr, ip: Ipv4Addr) -> Self {
        Self { ip: ip.to_bits().into(), mac: mac.to_u64().into(), ..Self::default() }
    }
}

/// The receive buffer that each socket asks for. The kernel doubles it, which makes room for a full
/// ring of the largest payloads.
pub fn udp_buffer_len(ring_size: usize) -> usize {
    ring_size * 2 * CHARGE_PER_DATAGRAM
}

pub fn open(options: &PortOptions) -> Result<Port, OpenError> {
    let interface = Interface::find_enabled(&options.interface)?;
    let (ip, mac) = options.filter.address().ok_or(OpenError::UdpCannotBridge)?;
    let buffer_len = udp_buffer_len(options.ring_size);
    let mut lanes = Vec::new();
    for by_port in bind_all(ip, options.cores.len(), buffer_len)? {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).during("create an epoll set")?;
        let sockets = LaneSockets { by_port, epoll };
        sockets.watch_all().during("watch the UDP sockets")?;
        lanes.push(Arc::new(sockets));
    }
    let shared = Shared::new(mac, ip);
    let device = UdpDevice {
        interface: options.interface.clone(),
        monitor: Monitor::open(&interface)?,
        lanes,
        shared: shared.into(),
        ring_size: options.ring_size,
        has_moved: false,
        earlier_drops: 0,
        receive_drops: ReceiveDrops::open()?,
        queue_drops: QueueDrops::open(&interface)?,
    };
    let (info, lanes) = device.open_lanes()?;
    Ok(Port { info, lanes, device: Box::new(device) })
}

/// Makes one lane of a socket that is bound to any port, with room for `packets`. Its frames are to
/// `mac`, `ip` and the first SwitchML port.
pub fn udp_lane(socket: UdpSocket, mac: MacAddr, ip: Ipv4Addr, packets: usize) -> io::Result<Lane> {
    let socket = prepare(socket.into(), udp_buffer_len(packets))?;
    let sockets =
        LaneSockets { by_port: vec![socket], epoll: Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)? };
    sockets.watch_all()?;
    let (sockets, shared) = (Arc::new(sockets), Arc::new(Shared::new(mac, ip)));
    let receiver =
        UdpReceiver::new(sockets.clone(), shared.clone(), Ethernet::HEADER_LEN + MAX_MTU);
    Ok(Lane::new(receiver, UdpTransmitter::new(sockets, shared)))
}

/// Returns, for each lane, a socket on each port.
fn bind_all(ip: Ipv4Addr, lanes: usize, buffer_len: usize) -> Result<Vec<Vec<Socket>>, OpenError> {
    let bind_one = |lane: usize, port| {
        let socket = Socket::new(Domain::IPV4, Type::DGRAM, None);
        let socket = socket.and_then(|it| prepare(it, buffer_len)).during("open a UDP socket")?;
        // The first lane binds before it offers to share, so a second daemon finds the port taken.
        socket.set_reuse_port(lane > 0).during("share a UDP port")?;
        bind(&socket, SocketAddrV4::new(ip, port))?;
        socket.set_reuse_port(lanes > 1).during("share a UDP port")?;
        Ok(socket)
    };
    let by_lane = (0..lanes).map(|lane| PORTS.map(|port| bind_one(lane, port)).collect());
    let by_lane: Vec<Vec<_>> = by_lane.collect::<Result<_, _>>()?;
    if lanes > 1 {
        // If this fails the kernel hashes the flows, and more of them are handed off.
        by_lane[0].iter().for_each(|socket| _ = steer_by_source_port(socket, lanes));
    }
    Ok(by_lane)
}

/// Gives each flow to the lane `source port % lanes`, so that a worker can choose its slots' owner.
fn steer_by_source_port(socket: &Socket, lanes: usize) -> nix::Result<()> {
    use libc::{BPF_A, BPF_ABS, BPF_ALU, BPF_H, BPF_LD, BPF_MOD, BPF_RET, SKF_NET_OFF};
    let op = |code: u32, k| libc::sock_filter { code: code as u16, jt: 0, jf: 0, k };
    let mut steps = [
        op(BPF_LD | BPF_H | BPF_ABS, (SKF_NET_OFF + Ipv4::HEADER_LEN as i32) as u32),
        op(BPF_ALU | BPF_MOD, lanes as u32),
        op(BPF_RET | BPF_A, 0),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    setsockopt(socket, sockopt::AttachReusePortCbpf, &program)
}

fn prepare(socket: Socket, buffer_len: usize) -> io::Result<Socket> {
    socket.set_nonblocking(true)?;
    sys::set_receive_buffer(&socket, buffer_len)?;
    // Packets that wait for a dead worker's ARP reply count against this, so it is never small.
    sys::set_send_buffer(&socket, buffer_len.max(16 << 20))?;
    // Without this, sending into a full queue looks like success.
    setsockopt(&socket, sockopt::Ipv4RecvErr, &true)?;
    setsockopt(&socket, sockopt::IpRecvTos, &true)?;
    // Without GRO, datagrams simply arrive one by one.
    gso::enable_gro(&socket);
    Ok(socket)
}

pub fn bind(socket: &Socket, address: SocketAddrV4) -> Result<(), OpenError> {
    let is_held = |error: &io::Error| error.kind() == io::ErrorKind::AddrInUse;
    retry_while_held(|| socket.bind(&address.into()), is_held).map_err(|cause| match cause.kind() {
        io::ErrorKind::AddrInUse => OpenError::PortInUse(address),
        io::ErrorKind::AddrNotAvailable => OpenError::AddressNotLocal(*address.ip()),
        _ => OpenError::System { action: "bind a UDP socket", cause },
    })
}

struct UdpDevice {
    interface: String,
    monitor: Monitor,
    lanes: Vec<Arc<LaneSockets>>,
    shared: Arc<Shared>,
    ring_size: usize,
    /// Whether a new address has given it new sockets, which may have been granted smaller buffers.
    has_moved: bool,
    /// The drops of sockets that have been replaced.
    earlier_drops: u64,
    receive_drops: ReceiveDrops,
    queue_drops: QueueDrops,
}

impl UdpDevice {
    fn open_lanes(&self) -> Result<(PortInfo, Vec<Lane>), OpenError> {
        let mut info =
            self.monitor.interface().port_info("sockets", self.lanes.len(), self.ring_size);
        let granted =
            self.lanes[0].by_port[0].recv_buffer_size().during("read a socket's buffer size")?;
        if granted / CHARGE_PER_DATAGRAM < self.ring_size {
            let buffer_len = udp_buffer_len(self.ring_size);
            info.ring_size = granted / CHARGE_PER_DATAGRAM;
            info.warnings.push(format!(
                "each UDP socket holds only {} packets, not {}: raise the limit with \
                 `sysctl -w net.core.rmem_max={buffer_len} net.core.wmem_max={buffer_len}`",
                info.ring_size, self.ring_size
            ));
        }
        let lane = |sockets: &Arc<LaneSockets>| {
            let receiver = UdpReceiver::new(sockets.clone(), self.shared.clone(), info.max_frame());
            Lane::new(receiver, UdpTransmitter::new(sockets.clone(), self.shared.clone()))
        };
        let lanes = self.lanes.iter().map(lane).collect();
        Ok((info, lanes))
    }

    fn socket_drops(&self) -> u64 {
        let drops = |socket| {
            let memory = sys::option::<[u32; 9]>(socket, libc::SOL_SOCKET, libc::SO_MEMINFO);
            memory.map_or(0, |memory| u64::from(memory[libc::SK_MEMINFO_DROPS as usize]))
        };
        let sockets = self.lanes.iter().flat_map(|lane| &lane.by_port);
        self.earlier_drops + sockets.map(drops).sum::<u64>()
    }

    /// Puts new sockets behind the descriptors that the lanes are using.
    fn move_to(&mut self, ip: Ipv4Addr) -> io::Result<()> {
        let fresh = bind_all(ip, self.lanes.len(), udp_buffer_len(self.ring_size))
            .map_err(io::Error::other)?;
        self.has_moved = true;
        self.earlier_drops = self.socket_drops();
        self.shared.ip.store(ip.to_bits(), Relaxed);
        for (lane, fresh) in self.lanes.iter().zip(fresh) {
            for (old, new) in lane.by_port.iter().zip(fresh) {
                lane.epoll.delete(old)?;
                // SAFETY: `old` stays an open UDP socket throughout, and keeps its one owner.
                Errno::result(unsafe {
                    libc::dup3(new.as_raw_fd(), old.as_raw_fd(), libc::O_CLOEXEC)
                })?;
            }
            lane.watch_all()?;
        }
        Ok(())
    }
}

impl Device for UdpDevice {
    fn status(&mut self) -> DeviceStatus {
        let mut status = self.monitor.status();
        self.receive_drops.update(self.socket_drops());
        let Shared { too_long, tx, has_sent, .. } = &*self.shared;
        let in_queues = self.queue_drops.total(has_sent.swap(false, Relaxed));
        status.rx_overruns += self.receive_drops.overruns;
        status.rx_errors += self.receive_drops.bad_checksums + too_long.get();
        status.tx_errors +=
            tx.lost.get() + self.monitor.unreported_drops(in_queues, tx.reported.get());
        status
    }

    fn outdated_by(&mut self) -> Option<String> {
        self.monitor.mtu_change().or(self.has_moved.then(|| "its address has changed".into()))
    }

    /// The sockets stay, since new ones would not get the buffers that start-up's privileges gave.
    fn restart(&mut self) -> Option<Result<(PortInfo, Vec<Lane>), OpenError>> {
        Some(Interface::find_enabled(&self.interface).and_then(|interface| {
            self.monitor = Monitor::open(&interface)?;
            self.queue_drops = QueueDrops::open(&interface)?;
            self.shared.tx.reported.clear();
            self.has_moved = false;
            self.open_lanes()
        }))
    }

    fn set_filter(&mut self, filter: &Filter) -> io::Result<()> {
        let (ip, mac): (_, MacAddr) =
            filter.address().ok_or_else(|| io::Error::other(OpenError::UdpCannotBridge))?;
        if ip.to_bits() != self.shared.ip.load(Relaxed) {
            self.move_to(ip)?;
        }
        self.shared.mac.store(mac.to_u64(), Relaxed);
        Ok(())
    }
}
