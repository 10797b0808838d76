//! The sender's side of setting a comm up. It never waits, not even for the peer's `accept`.

use std::{
    io::{self, ErrorKind},
    net::SocketAddr,
    time::{Duration, Instant},
};

use nix::libc;
use socket2::Socket;

use super::{
    Direction,
    comm::Comm,
    handle::{Greeting, Handle},
    socket,
    width::{Claim, Width},
};
use crate::{
    abi::{Failure, Status},
    devices::{Device, settings},
};

/// NCCL's defaults. Each pause is a step longer than the last, so they add up to a minute.
const RETRIES: usize = 34;
const PAUSE_STEP_MILLIS: usize = 100;

pub struct Attempt {
    peer: SocketAddr,
    traffic_class: Option<u8>,
    width: Width,
    streams: Vec<Opening>,
    _claim: Claim,
}

struct Opening {
    greeting: Greeting,
    state: State,
    failures: usize,
}

enum State {
    Paused { until: Instant },
    Connecting(Socket),
    Greeted(Socket),
}

impl Attempt {
    pub fn new(device: &Device, handle: &Handle, traffic_class: Option<u8>) -> Self {
        let width = Width::agree(Width::wanted(device), handle.width());
        let (key, attempt) = (handle.key, handle.attempt);
        let opening = |index| Opening {
            greeting: Greeting { key, attempt, width: width.into(), index },
            state: State::Paused { until: Instant::now() },
            failures: 0,
        };
        Self {
            peer: device.socket_address(handle.ip(), handle.port()),
            traffic_class,
            width,
            streams: (0..=width.streams as u8).map(opening).collect(),
            _claim: Claim::new(width),
        }
    }

    pub fn advance(&mut self) -> Result<Option<Comm>, Failure> {
        for stream in &mut self.streams {
            if let Err(error) = stream.advance(self.peer, self.traffic_class) {
                stream.retry(self.peer, error)?;
            }
        }
        if !self.streams.iter().all(|it| matches!(it.state, State::Greeted(_))) {
            return Ok(None);
        }
        let sockets = self.streams.drain(..).filter_map(|it| match it.state {
            State::Greeted(socket) => Some(socket),
            _ => None,
        });
        Comm::new(Direction::Send, self.peer, sockets.collect(), self.width).map(Some)
    }
}

impl Opening {
    fn advance(&mut self, peer: SocketAddr, traffic_class: Option<u8>) -> io::Result<()> {
        let now = Instant::now();
        self.state = match std::mem::replace(&mut self.state, State::Paused { until: now }) {
            State::Paused { until } if until <= now => {
                State::Connecting(dial(peer, traffic_class)?)
            }
            // A send fails as the connection did, and a new one has room for all of a greeting.
            State::Connecting(socket) => {
                match socket.send_with_flags(bytemuck::bytes_of(&self.greeting), libc::MSG_NOSIGNAL)
                {
                    Ok(_) => State::Greeted(socket),
                    Err(error) if error.kind() == ErrorKind::WouldBlock => {
                        State::Connecting(socket)
                    }
                    Err(error) => return Err(error),
                }
            }
            unchanged => unchanged,
        };
        Ok(())
    }

    fn retry(&mut self, peer: SocketAddr, error: io::Error) -> Result<(), Failure> {
        use ErrorKind::{ConnectionRefused, HostUnreachable, TimedOut, WouldBlock};
        let text = format!("cannot connect to {peer}: {error}");
        let advice = "NCCL_SOCKET_IFNAME must name a network that all nodes share";
        match error.kind() {
            ConnectionRefused | HostUnreachable | TimedOut | WouldBlock => self.failures += 1,
            ErrorKind::NetworkUnreachable => {
                return Err(Status::SystemError.because(format!("{text}. {advice}")));
            }
            _ => return Err(Status::SystemError.because(text)),
        }
        if self.failures > settings::number("NCCL_SOCKET_RETRY_CNT").unwrap_or(RETRIES) {
            let tries = self.failures;
            let text = format!("{text}, in {tries} tries. If that rank is still running, {advice}");
            return Err(Status::RemoteError.because(text));
        }
        let step = settings::number("NCCL_SOCKET_RETRY_SLEEP_MSEC").unwrap_or(PAUSE_STEP_MILLIS);
        let pause = Duration::from_millis(step.saturating_mul(self.failures) as u64);
        self.state = State::Paused { until: Instant::now() + pause };
        Ok(())
    }
}

/// As with NCCL's own sockets, the kernel's routes choose the interface.
fn dial(peer: SocketAddr, traffic_class: Option<u8>) -> io::Result<Socket> {
    let socket = socket::open(peer)?;
    match traffic_class {
        Some(class) if peer.is_ipv4() => socket.set_tos_v4(class.into())?,
        Some(class) => socket.set_tclass_v6(class.into())?,
        None => {}
    }
    match socket.connect(&peer.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
        _ => Ok(socket),
    }
}
