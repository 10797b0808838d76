//! The controller's gRPC interface, generated from `switchml.proto`.

tonic::include_proto!("switchml_proto");

/// The TCP port that stock workers expect the controller on.
pub const DEFAULT_PORT: u16 = 50099;

/// TCP keepalive, with which each end of a connection finds out that the other's host has vanished.
/// A kernel answers it for a process that is stopped or busy, as nobody would an HTTP/2 ping.
pub mod keepalive {
    use std::{io, os::fd::AsFd, time::Duration};

    use socket2::{SockRef, TcpKeepalive};

    /// Silence counts from the last answer, so a longer pause would leave less for a link to be down.
    pub const IDLE: Duration = Duration::from_secs(1);
    pub const INTERVAL: Duration = Duration::from_secs(1);
    pub const RETRIES: u32 = 10;
    /// The silence after which a host is given up.
    pub const TIMEOUT: Duration = IDLE.saturating_add(INTERVAL.saturating_mul(RETRIES));

    /// Turns it on for a connection that a controller has accepted.
    pub fn enable(stream: &impl AsFd) -> io::Result<()> {
        let socket = SockRef::from(stream);
        socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(IDLE).with_interval(INTERVAL))?;
        // This ends the probing, and also covers the time when news is not acknowledged.
        socket.set_tcp_user_timeout(Some(TIMEOUT))
    }
}
