//! The sockets of one lane, and how they are bound.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    os::fd::AsRawFd,
    sync::Arc,
};

use nix::sys::{
    epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags},
    socket::{MsgFlags, recv, setsockopt, sockopt},
};
use socket2::{Domain, Socket, Type};
use swml_wire::{Ipv4, extra_header_len, native};

use crate::{
    OpenError,
    error::{During, retry_while_held},
    gso, sys,
};

const MAX_ERRORS_AT_ONCE: usize = 64;

/// A socket, and the address that its frames are to. If the IP is unspecified, the kernel says for
/// each datagram which one was called.
#[derive(Clone)]
pub struct Bound {
    pub socket: Arc<Socket>,
    pub address: SocketAddr,
}

pub struct LaneSockets {
    pub all: Vec<Bound>,
    /// The epoll set of all these sockets. An event's data is the socket's position.
    pub epoll: Epoll,
}

impl LaneSockets {
    pub fn watch(all: Vec<Bound>) -> nix::Result<Arc<Self>> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        for (Bound { socket, .. }, position) in all.iter().zip(0..) {
            epoll.add(socket, EpollEvent::new(EpollFlags::EPOLLIN, position))?;
        }
        Ok(Arc::new(Self { all, epoll }))
    }

    /// The socket that takes what is sent to `ip` and `port`, and so sends from there.
    #[inline]
    pub fn at(&self, ip: IpAddr, port: u16) -> Option<&Bound> {
        self.all.iter().find(|Bound { address, .. }| {
            address.port() == port && (address.ip() == ip || address.ip().is_unspecified())
        })
    }

    /// Empties a socket's queue of errors, which would keep it ready for ever, and returns how many
    /// were ICMP messages about a reply that did not arrive.
    #[cold]
    pub fn take_errors(&self, position: usize) -> usize {
        let socket = &self.all[position].socket;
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

/// Returns a socket on `address` for each lane. `is_assigned` says that an interface has the IP.
pub fn bind_lanes(
    address: SocketAddr,
    is_assigned: bool,
    lanes: usize,
    buffer_len: usize,
) -> Result<Vec<Bound>, OpenError> {
    let bind_one = |lane: usize| {
        let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None);
        let socket = socket.and_then(|it| prepare(it, address.ip(), buffer_len));
        let socket = socket.during("open a UDP socket")?;
        // A new IPv6 address cannot be bound otherwise until the kernel has looked for duplicates.
        if address.is_ipv6() && is_assigned {
            socket.set_freebind_v6(true).ok();
        }
        // The first lane binds before it offers to share, so a second daemon finds the port taken.
        socket.set_reuse_port(lane > 0).during("share a UDP port")?;
        bind(&socket, address)?;
        socket.set_reuse_port(lanes > 1).during("share a UDP port")?;
        Ok(Bound { socket: socket.into(), address })
    };
    let by_lane: Vec<_> = (0..lanes).map(bind_one).collect::<Result<_, OpenError>>()?;
    if lanes > 1 {
        // If this fails the kernel hashes the flows, and more of them are handed off.
        steer_by_source_port(&by_lane[0], lanes).ok();
    }
    Ok(by_lane)
}

/// Gives each flow to the lane `source port % lanes`, so that a worker can choose its slots' owner.
fn steer_by_source_port(Bound { socket, address }: &Bound, lanes: usize) -> nix::Result<()> {
    use libc::{BPF_A, BPF_ABS, BPF_ALU, BPF_H, BPF_LD, BPF_MOD, BPF_RET, SKF_NET_OFF};
    let op = |code: u32, k| libc::sock_filter { code: code as u16, jt: 0, jf: 0, k };
    let source_port = Ipv4::HEADER_LEN + extra_header_len(address.ip());
    let mut steps = [
        op(BPF_LD | BPF_H | BPF_ABS, (SKF_NET_OFF + source_port as i32) as u32),
        op(BPF_ALU | BPF_MOD, lanes as u32),
        op(BPF_RET | BPF_A, 0),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    setsockopt(socket, sockopt::AttachReusePortCbpf, &program)
}

/// Sets up a socket for `ip`.
pub fn prepare(socket: Socket, ip: IpAddr, buffer_len: usize) -> io::Result<Socket> {
    socket.set_nonblocking(true)?;
    sys::set_receive_buffer(&socket, buffer_len)?;
    // Packets that wait for a dead worker's ARP reply count against this, so it is never small.
    sys::set_send_buffer(&socket, buffer_len.max(16 << 20))?;
    // Without the first, sending into a full queue looks like success. A sandbox may lack any of
    // them, and sums need none.
    let ipv4 = [libc::IP_RECVERR, libc::IP_RECVTOS, libc::IP_PKTINFO];
    let ipv6 = [libc::IPV6_RECVERR, libc::IPV6_RECVTCLASS, libc::IPV6_RECVPKTINFO];
    let wanted = if ip.is_unspecified() { 3 } else { 2 };
    // A socket for IPv6 may get IPv4 too. One for IPv4 refuses the options of IPv6.
    for (level, names) in [(libc::SOL_IP, ipv4), (libc::SOL_IPV6, ipv6)] {
        names[..wanted].iter().for_each(|&name| _ = sys::set_option(&socket, level, name, &1));
    }
    // Without GRO, datagrams simply arrive one by one.
    gso::enable_gro(&socket);
    Ok(socket)
}

pub fn bind(socket: &Socket, address: SocketAddr) -> Result<(), OpenError> {
    let is_held = |error: &io::Error| error.kind() == io::ErrorKind::AddrInUse;
    retry_while_held(|| socket.bind(&address.into()), is_held).map_err(|cause| match cause.kind() {
        io::ErrorKind::AddrInUse => OpenError::PortInUse(address),
        io::ErrorKind::AddrNotAvailable => OpenError::AddressNotLocal(address.ip()),
        _ => OpenError::System { action: "bind a UDP socket", cause },
    })
}
