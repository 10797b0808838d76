//! The receiver's side of setting a comm up.

use std::{
    io::{self, ErrorKind},
    net::SocketAddr,
};

use bytemuck::Zeroable;
use nix::libc;
use socket2::Socket;

use super::{
    Direction,
    comm::Comm,
    handle::{Greeting, Handle, SAME_EVERYWHERE},
    socket,
    width::{Claim, MAX_STREAMS, Width},
};
use crate::{
    abi::{Failure, Status},
    devices::Device,
};

const BACKLOG: i32 = 16384;
/// Beyond this many connections that have not greeted, the oldest is taken for a stray.
const MAX_SILENT: usize = 2 * MAX_STREAMS;

pub struct Listener {
    socket: Socket,
    pub handle: Handle,
    silent: Vec<Arrival>,
    greeted: Vec<Arrival>,
    _claim: Claim,
}

struct Arrival {
    socket: Socket,
    peer: SocketAddr,
    greeting: Greeting,
    len: usize,
}

impl Listener {
    pub fn new(device: &Device) -> Result<Self, Failure> {
        let (address, width) =
            (device.socket_address(device.address.addr(), 0), Width::wanted(device));
        let listen = || {
            let socket = socket::open(address)?;
            socket.bind(&address.into())?;
            socket.listen(BACKLOG)?;
            let handle = Handle::new(socket.local_addr()?.as_socket().expect("it is TCP"), width);
            Ok(Self { socket, handle, silent: vec![], greeted: vec![], _claim: Claim::new(width) })
        };
        listen().map_err(|error: io::Error| {
            Status::SystemError.because(format!("cannot listen on {}: {error}", address.ip()))
        })
    }

    pub fn advance(&mut self) -> Result<Option<Comm>, Failure> {
        self.accept()?;
        for mut arrival in std::mem::take(&mut self.silent) {
            let rest = &mut bytemuck::bytes_of_mut(&mut arrival.greeting)[arrival.len..];
            let Ok(len) = socket::read(&arrival.socket, rest) else { continue };
            arrival.len += len;
            let (key, peer) = (arrival.greeting.key, arrival.peer.ip());
            if key == self.handle.bait {
                let text = format!("the rank at {peer} uses one of NCCL's own networks");
                return Err(Status::InvalidUsage.because(format!("{text}: {SAME_EVERYWHERE}")));
            } else if arrival.len < size_of::<Greeting>() {
                self.silent.push(arrival);
            } else if key == self.handle.key {
                self.greeted.push(arrival);
            }
        }
        self.assemble()
    }

    fn accept(&mut self) -> Result<(), Failure> {
        match self.socket.accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK) {
            Ok((socket, peer)) => {
                swml_worker::close_in_children(&socket);
                if self.silent.len() == MAX_SILENT {
                    self.silent.remove(0);
                }
                let peer = peer.as_socket().expect("it is TCP");
                self.silent.push(Arrival { socket, peer, greeting: Greeting::zeroed(), len: 0 });
                Ok(())
            }
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::ConnectionAborted) =>
            {
                Ok(())
            }
            Err(error) => {
                Err(Status::SystemError.because(format!("cannot accept a peer: {error}")))
            }
        }
    }

    /// Makes a comm of the first attempt whose streams have all arrived.
    fn assemble(&mut self) -> Result<Option<Comm>, Failure> {
        let is_whole = |greeting: &Greeting| {
            let streams = self.greeted.iter().filter(|it| it.greeting.attempt == greeting.attempt);
            streams.count() > Width::from(greeting.width).streams
        };
        let Some(Greeting { attempt, width, .. }) =
            self.greeted.iter().map(|it| it.greeting).find(is_whole)
        else {
            return Ok(None);
        };
        let mut streams: Vec<_> =
            self.greeted.extract_if(.., |it| it.greeting.attempt == attempt).collect();
        streams.sort_by_key(|it| it.greeting.index);
        let peer = streams[streams.len() - 1].peer;
        let sockets = streams.into_iter().map(|it| it.socket).collect();
        Comm::new(Direction::Receive, peer, sockets, width.into()).map(Some)
    }
}
