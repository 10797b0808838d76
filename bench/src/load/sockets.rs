//! The generator on UDP sockets, with GSO and GRO.

use std::{
    io,
    net::{Ipv4Addr, SocketAddrV4, UdpSocket},
};

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
use swml_io::gso::{self, GroReader, Outbox};

use super::{DataPath, Format, Job, Packet};

const SOCKET_BUFFER: usize = 16 << 20;

/// A socket for each rank.
pub struct Sockets {
    sockets: Vec<UdpSocket>,
    pub format: Format,
    outbox: Outbox,
    /// The rank whose packets are in the outbox.
    sender: u8,
    inbox: GroReader,
    /// A failure to send, which the next `flush` reports.
    error: Option<Errno>,
}

impl Sockets {
    /// Returns a socket with large buffers and GRO, which never blocks.
    pub fn bind_one(ip: Ipv4Addr) -> Result<UdpSocket> {
        let socket = UdpSocket::bind((ip, 0)).with_context(|| format!("cannot bind to {ip}"))?;
        socket.set_nonblocking(true)?;
        ensure!(gso::enable_gro(&socket), "the generator needs UDP GRO, from Linux 5.0");
        gso::set_send_buffer(&socket, SOCKET_BUFFER)?;
        gso::set_receive_buffer(&socket, SOCKET_BUFFER)?;
        Ok(socket)
    }

    pub fn bind(ip: Ipv4Addr, job: &Job) -> Result<Self> {
        let sockets: Vec<_> =
            (0..job.workers).map(|_| Self::bind_one(ip)).collect::<Result<_>>()?;
        let outbox = Outbox::new(&sockets[0], true);
        let inbox = GroReader::new(1, gso::MAX_MESSAGE_LEN);
        Ok(Self { sockets, format: job.format, outbox, sender: 0, inbox, error: None })
    }

    /// Returns the UDP port of each rank.
    pub fn ports(&self) -> io::Result<Vec<u16>> {
        self.sockets.iter().map(|socket| Ok(socket.local_addr()?.port())).collect()
    }

    pub fn connect(&self, peer: SocketAddrV4) -> io::Result<()> {
        self.sockets.iter().try_for_each(|socket| socket.connect(peer))
    }

    fn send_batch(&mut self) {
        match self.outbox.flush(&self.sockets[usize::from(self.sender)]) {
            Ok(()) | Err(Errno::EAGAIN) => {}
            Err(error) => self.error = Some(error),
        }
    }
}

impl DataPath for Sockets {
    fn send(&mut self, packet: Packet, fill: impl FnOnce(&mut [u8])) {
        let len = self.format.datagram_len();
        if packet.rank != self.sender || !self.outbox.has_room(len) {
            self.send_batch();
            self.sender = packet.rank;
        }
        self.format.write(packet, self.outbox.append(len), fill);
    }

    fn flush(&mut self) -> Result<()> {
        self.send_batch();
        self.error.take().map_or(Ok(()), Err).context("cannot send")
    }

    fn receive(&mut self, mut deliver: impl FnMut(Packet, &[u8])) -> usize {
        let mut count = 0;
        for (rank, socket) in (0..).zip(&self.sockets) {
            for datagram in self.inbox.receive(socket).into_iter().flatten() {
                count += 1;
                if let Some((packet, values)) = self.format.parse(rank, datagram) {
                    deliver(packet, values);
                }
            }
        }
        count
    }
}
