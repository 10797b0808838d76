//! Sockets for all of the host's addresses, of both versions of IP if the kernel has both.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, UdpSocket},
};

use socket2::{Domain, Socket, Type};

/// Makes a socket that can be bound to the address that it returns. That is `address`, unless it is
/// `[::]` on a kernel without IPv6.
pub fn socket_for(address: SocketAddr, kind: Type) -> io::Result<(Socket, SocketAddr)> {
    let socket = match Socket::new(Domain::for_address(address), kind, None) {
        Err(_) if address.ip() == Ipv6Addr::UNSPECIFIED => {
            return socket_for((Ipv4Addr::UNSPECIFIED, address.port()).into(), kind);
        }
        socket => socket?,
    };
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    Ok((socket, address))
}

/// Listens on `port`, or on a free one for 0.
pub fn tcp(port: u16) -> io::Result<TcpListener> {
    listen((Ipv6Addr::UNSPECIFIED, port).into())
}

/// Listens on `address`, where `[::]` stands for all.
pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let (socket, address) = socket_for(address, Type::STREAM)?;
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())?;
    socket.listen(libc::SOMAXCONN).map(|()| socket.into())
}

/// Binds a free port.
pub fn udp() -> io::Result<UdpSocket> {
    let (socket, address) = socket_for((Ipv6Addr::UNSPECIFIED, 0).into(), Type::DGRAM)?;
    socket.bind(&address.into()).map(|()| socket.into())
}
