//! The generator on UDP sockets, with GSO and GRO.

use std::{
    io,
    net::{Ipv4Addr, SocketAddrV4, UdpSocket},
};

use anyhow::{Context, Result};
use nix::sys::socket::{setsockopt, sockopt};
use swml_wire::{PayloadSize, switchml};

use super::{Job, Link, Packet};

const MAX_SEGMENTS: usize = 64;
const MAX_TRAIN: usize = 65_507;
const SOCKET_BUFFER: usize = 16 << 20;

/// A socket for each rank.
pub struct Sockets {
    sockets: Vec<UdpSocket>,
    size: PayloadSize,
    /// Packets of `train_rank`, back to back, of which `train_len` bytes are in use.
    train: Vec<u8>,
    train_len: usize,
    train_rank: u8,
    received: Vec<u8>,
    error: Option<io::Error>,
}

impl Sockets {
    /// A socket whose large writes are cut into packets of `size`, and whose reads are merged.
    pub fn bind_one(ip: Ipv4Addr, port: u16, size: PayloadSize) -> Result<UdpSocket> {
        let socket = UdpSocket::bind((ip, port)).with_context(|| format!("cannot bind to {ip}"))?;
        socket.set_nonblocking(true)?;
        setsockopt(&socket, sockopt::UdpGroSegment, &true)?;
        setsockopt(&socket, sockopt::UdpGsoSegment, &(packet_len(size) as i32))?;
        setsockopt(&socket, sockopt::SndBuf, &SOCKET_BUFFER)?;
        if setsockopt(&socket, sockopt::RcvBufForce, &SOCKET_BUFFER).is_err() {
            setsockopt(&socket, sockopt::RcvBuf, &SOCKET_BUFFER)?;
        }
        Ok(socket)
    }

    pub fn bind(ip: Ipv4Addr, job: &Job) -> Result<Self> {
        let sockets =
            (0..job.workers).map(|_| Self::bind_one(ip, 0, job.size)).collect::<Result<_>>()?;
        let len = packet_len(job.size);
        let train = vec![0; len * (MAX_TRAIN / len).min(MAX_SEGMENTS)];
        Ok(Self {
            sockets,
            size: job.size,
            train,
            train_len: 0,
            train_rank: 0,
            received: vec![0; 1 << 16],
            error: None,
        })
    }

    /// By rank.
    pub fn ports(&self) -> io::Result<Vec<u16>> {
        self.sockets.iter().map(|socket| Ok(socket.local_addr()?.port())).collect()
    }

    pub fn connect(&self, peer: SocketAddrV4) -> io::Result<()> {
        self.sockets.iter().try_for_each(|socket| socket.connect(peer))
    }

    fn send_train(&mut self) {
        let train = &self.train[..std::mem::take(&mut self.train_len)];
        if !train.is_empty()
            && let Err(error) = self.sockets[usize::from(self.train_rank)].send(train)
            && error.kind() != io::ErrorKind::WouldBlock
        {
            self.error = Some(error);
        }
    }
}

fn packet_len(size: PayloadSize) -> usize {
    switchml::HEADER_LEN + size.bytes()
}

impl Link for Sockets {
    fn send(&mut self, packet: Packet, fill: impl FnOnce(&mut [u8])) {
        if packet.rank != self.train_rank || self.train_len == self.train.len() {
            self.send_train();
            self.train_rank = packet.rank;
        }
        let payload = &mut self.train[self.train_len..][..packet_len(self.size)];
        self.train_len += payload.len();
        let (header, values) = payload.split_at_mut(switchml::HEADER_LEN);
        header.copy_from_slice(&packet.header(self.size).to_bytes());
        fill(values);
    }

    fn flush(&mut self) -> Result<()> {
        self.send_train();
        self.error.take().map_or(Ok(()), Err).context("cannot send")
    }

    fn receive(&mut self, mut deliver: impl FnMut(Packet, &[u8])) -> usize {
        let mut count = 0;
        for (rank, socket) in (0..).zip(&self.sockets) {
            let Ok(len) = socket.recv(&mut self.received) else { continue };
            let payloads = self.received[..len].chunks(packet_len(self.size));
            count += payloads.len();
            payloads
                .filter_map(|payload| Packet::parse(rank, payload))
                .for_each(|(packet, values)| deliver(packet, values));
        }
        count
    }
}
