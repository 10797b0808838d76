//! The controller's gRPC interface, generated from `switchml.proto`.

use std::net::{IpAddr, Ipv6Addr};

tonic::include_proto!("switchml_proto");

/// The TCP port that stock workers expect the controller on.
pub const DEFAULT_PORT: u16 = 50099;

impl From<IpAddr> for IpAddress {
    fn from(ip: IpAddr) -> Self {
        let bits = match ip {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().to_bits(),
            IpAddr::V6(ip) => ip.to_bits(),
        };
        Self { high: (bits >> 64) as u64, low: bits as u64 }
    }
}

impl From<IpAddress> for IpAddr {
    fn from(IpAddress { high, low }: IpAddress) -> Self {
        Ipv6Addr::from_bits(u128::from(high) << 64 | u128::from(low)).to_canonical()
    }
}

/// TCP keepalive, with which each end of a connection finds out that the other's host has vanished.
/// A kernel answers it for a process that is stopped or busy, as nobody would an HTTP/2 ping.
pub mod keepalive {
    use std::{io, os::fd::AsFd, time::Duration};

    use socket2::{SockRef, TcpKeepalive};

    /// Silence counts from the last answer, so a longer pause would leave less for a link to be down.
    const INTERVAL: Duration = Duration::from_secs(1);
    /// The silence after which a controller gives a connection up. News that it sends meanwhile
    /// starts the count again, so this can take twice as long.
    pub const TIMEOUT: Duration = Duration::from_secs(11);
    /// After this silence a rank of a named job tries a new connection, since TCP's pauses grow.
    pub const STALE_AFTER: Duration = Duration::from_secs(6);
    /// It keeps the old one until that has been replaced or the controller has given it up, since a
    /// closed connection is its death.
    pub const RANK_TIMEOUT: Duration = Duration::from_secs(40);

    pub fn enable(stream: &impl AsFd, timeout: Duration) -> io::Result<()> {
        let socket = SockRef::from(stream);
        socket
            .set_tcp_keepalive(&TcpKeepalive::new().with_time(INTERVAL).with_interval(INTERVAL))?;
        // This ends the probing, and also covers the time when news is not acknowledged.
        socket.set_tcp_user_timeout(Some(timeout))
    }
}
