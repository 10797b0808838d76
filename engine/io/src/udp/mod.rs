//! The `udp` back end: ordinary sockets, which GRO and GSO make fast. It needs no privileges.

mod receive;
mod transmit;

use std::{
    io,
    net::{Ipv4Addr, SocketAddrV4},
    os::fd::AsRawFd,
    sync::{
        Arc,
        atomic::{AtomicU32, AtomicU64, Ordering::Relaxed},
    },
};

use nix::{
    errno::Errno,
    sys::{
        epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags},
        socket::{setsockopt, sockopt},
    },
};
use socket2::{Domain, Socket, Type};
use swml_wire::{Datagram, Ethernet, Ipv4, MacAddr, switchml::PORTS};

use self::{receive::UdpReceiver, transmit::UdpTransmitter};
use crate::{
    Device, DeviceStatus, Filter, Lane, OpenError, Port, PortOptions,
    error::{During, patiently},
    interface::Interface,
    monitor::Monitor,
    sys::{self, Counter},
};

/// What a frame has in front of its datagram's payload.
const HEADERS_LEN: usize = Ethernet::HEADER_LEN + Datagram::HEADERS_LEN;
const PORT_COUNT: usize = (*PORTS.end() - *PORTS.start() + 1) as usize;
/// What the kernel charges a socket for a lone datagram with 1024 B of values.
const CHARGE_PER_DATAGRAM: usize = 2304;

/// A lane's socket for each SwitchML port.
struct LaneSockets {
    by_port: Vec<Socket>,
    /// Watches them all. An event's data is the socket's position.
    epoll: Epoll,
}

impl LaneSockets {
    fn watch_all(&self) -> Result<(), Errno> {
        self.by_port.iter().zip(0..).try_for_each(|(socket, position)| {
            self.epoll.add(socket, EpollEvent::new(EpollFlags::EPOLLIN, position))
        })
    }
}

/// What the lanes and the device all use.
#[derive(Default)]
struct Shared {
    ip: AtomicU32,
    mac: AtomicU64,
    too_long: Counter,
    refused: Counter,
}

/// The receive buffer that each socket asks for. The kernel doubles it, which makes room for a full
/// ring of the largest payloads.
pub fn udp_buffer_len(ring_size: usize) -> usize {
    ring_size * 2 * CHARGE_PER_DATAGRAM
}

pub fn open(options: &PortOptions) -> Result<Port, OpenError> {
    let interface = Interface::find_enabled(&options.interface)?;
    let (ip, mac) = options.filter.address().ok_or(OpenError::UdpCannotBridge)?;
    let mut info = interface.port_info("sockets", options.cores.len(), options.ring_size);
    let buffer_len = udp_buffer_len(options.ring_size);

    let mut lanes = Vec::new();
    for by_port in bind_all(ip, options.cores.len(), buffer_len)? {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).during("create an epoll set")?;
        let sockets = LaneSockets { by_port, epoll };
        sockets.watch_all().during("watch the UDP sockets")?;
        lanes.push(Arc::new(sockets));
    }
    let granted = lanes[0].by_port[0].recv_buffer_size().during("read a socket's buffer size")?;
    if granted / CHARGE_PER_DATAGRAM < info.ring_size {
        info.ring_size = granted / CHARGE_PER_DATAGRAM;
        info.warnings.push(format!(
            "each UDP socket holds only {} packets, not {}: raise the limit with \
             `sysctl -w net.core.rmem_max={buffer_len} net.core.wmem_max={buffer_len}`",
            info.ring_size, options.ring_size
        ));
    }

    let shared =
        Arc::new(Shared { ip: ip.to_bits().into(), mac: mac.to_u64().into(), ..Shared::default() });
    let lane = |sockets: &Arc<LaneSockets>| {
        let receiver = UdpReceiver::new(sockets.clone(), shared.clone(), info.max_frame());
        Lane::new(receiver, UdpTransmitter::new(sockets.clone(), shared.refused.clone()))
    };
    Ok(Port {
        lanes: lanes.iter().map(lane).collect(),
        device: Box::new(UdpDevice {
            monitor: Monitor::open(&interface)?,
            lanes,
            shared,
            buffer_len,
            earlier_overruns: 0,
        }),
        info,
    })
}

/// For each lane, a socket on each port.
fn bind_all(ip: Ipv4Addr, lanes: usize, buffer_len: usize) -> Result<Vec<Vec<Socket>>, OpenError> {
    let bind_one = |lane: usize, port| {
        let socket = new_socket(buffer_len).during("open a UDP socket")?;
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

fn new_socket(buffer_len: usize) -> io::Result<Socket> {
    let socket = Socket::new(Domain::IPV4, Type::DGRAM.nonblocking(), None)?;
    // Only a privileged process may exceed the sysctl limits.
    if setsockopt(&socket, sockopt::RcvBufForce, &buffer_len).is_err() {
        socket.set_recv_buffer_size(buffer_len)?;
    }
    // Packets that wait for a dead worker's ARP reply count against this, so it is never small.
    let send_len = buffer_len.max(16 << 20);
    if setsockopt(&socket, sockopt::SndBufForce, &send_len).is_err() {
        socket.set_send_buffer_size(send_len)?;
    }
    // Without GRO, datagrams simply arrive one by one.
    let _ = setsockopt(&socket, sockopt::UdpGroSegment, &true);
    Ok(socket)
}

pub fn bind(socket: &Socket, address: SocketAddrV4) -> Result<(), OpenError> {
    let is_held = |error: &io::Error| error.kind() == io::ErrorKind::AddrInUse;
    patiently(|| socket.bind(&address.into()), is_held).map_err(|cause| match cause.kind() {
        io::ErrorKind::AddrInUse => OpenError::PortInUse(address),
        io::ErrorKind::AddrNotAvailable => OpenError::AddressNotLocal(*address.ip()),
        _ => OpenError::System { action: "bind a UDP socket", cause },
    })
}

struct UdpDevice {
    monitor: Monitor,
    lanes: Vec<Arc<LaneSockets>>,
    shared: Arc<Shared>,
    buffer_len: usize,
    /// Those of sockets that have been replaced.
    earlier_overruns: u64,
}

impl UdpDevice {
    fn overruns(&self) -> u64 {
        let drops = |socket| {
            let memory = sys::option::<[u32; 9]>(socket, libc::SOL_SOCKET, libc::SO_MEMINFO);
            memory.map_or(0, |memory| u64::from(memory[libc::SK_MEMINFO_DROPS as usize]))
        };
        let sockets = self.lanes.iter().flat_map(|lane| &lane.by_port);
        self.earlier_overruns + sockets.map(drops).sum::<u64>()
    }

    /// Puts new sockets behind the descriptors that the lanes are using.
    fn move_to(&mut self, ip: Ipv4Addr) -> io::Result<()> {
        let fresh = bind_all(ip, self.lanes.len(), self.buffer_len).map_err(io::Error::other)?;
        self.earlier_overruns = self.overruns();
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
        status.rx_overruns += self.overruns();
        status.rx_errors += self.shared.too_long.get();
        status.tx_errors += self.shared.refused.get();
        status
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

/// A control message that carries a segment size, in either direction.
#[repr(C)]
struct SegmentSize<T> {
    header: libc::cmsghdr,
    size: T,
}

// SAFETY: the structure holds only integers.
unsafe impl sys::Plain for SegmentSize<u16> {}
// SAFETY: as above.
unsafe impl sys::Plain for SegmentSize<i32> {}
