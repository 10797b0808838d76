//! SwitchML over UDP sockets, with GSO and GRO where the switch allows.

use std::{
    io::{self, IoSlice, IoSliceMut},
    net::{IpAddr, Ipv4Addr, UdpSocket},
    os::fd::{AsFd, AsRawFd, BorrowedFd},
    time::Duration,
};

use nix::{
    errno::Errno,
    sys::socket::{
        ControlMessage, MsgFlags, MultiHeaders, SockaddrIn, getsockopt, recvmmsg, sendmmsg,
        sendmsg, setsockopt, sockopt,
    },
};
use swml_proto::{DescribeResponse, UdpSessionRequest};
use swml_wire::{Datagram, PayloadSize, switchml};

use super::DataPath;
use crate::{
    Error, Options,
    controller::Controller,
    error::failed_to,
    host::{self, Attachment},
    offer::Offer,
    protocol::{Plan, Reducer, Values, udp},
};

/// What GSO and GRO can merge: the payload of the longest IP packet, and 64 datagrams.
const MAX_MERGED_LEN: usize = u16::MAX as usize - Datagram::HEADERS_LEN;
const MAX_SEGMENTS: usize = 64;
/// Room for one read. It stays in the CPU's cache until its values have been copied out.
const INBOX_LEN: usize = 2 * MAX_MERGED_LEN;
/// A send that blocks for this long counts as lost, so that the deadline still gets its turn.
const SEND_TIMEOUT: Duration = Duration::from_millis(100);

pub struct UdpPath {
    attachment: Attachment,
    ports: Vec<Port>,
    /// Slots in a row that one core of the switch owns.
    stripe: usize,
    /// Slots in a row that use one port.
    run: usize,
    datagram_len: usize,
    /// Whether the switch reads from UDP sockets.
    is_socket: bool,
    uses_gso: bool,
    uses_gro: bool,
    inbox: Vec<u8>,
}

struct Port {
    socket: UdpSocket,
    number: u16,
    outbox: Vec<u8>,
    queued: usize,
}

impl UdpPath {
    pub fn open(
        options: &Options,
        switch: Option<&DescribeResponse>,
        attachment: Attachment,
        peer: IpAddr,
    ) -> Result<(Self, Offer), Error> {
        let peer = if let IpAddr::V4(peer) = peer { peer } else { attachment.ip };
        let mtu = getsockopt(&host::route_to(peer, attachment.source())?, sockopt::IpMtu);
        let mut offer =
            Offer::new(options, switch, mtu.map_err(failed_to("read the MTU"))? as usize)?;

        let (stripe, cores) = switch.map_or((offer.window, 1), |switch| {
            (switch.stripe.max(1) as usize, switch.cores.max(1) as usize)
        });
        let count = options.ports.unwrap_or(cores.min(offer.window.div_ceil(stripe)));
        let ports =
            (0..count).map(|index| Port::bind_for_core(attachment.ip, index % cores, cores));
        let ports: Vec<_> = ports
            .collect::<Result<_, _>>()
            .map_err(failed_to(&format!("send from {}", attachment.ip)))?;
        let room = ports.iter().map(|port| port.make_room(offer.window, offer.payload)).min();
        if options.window.is_none() {
            offer.window = offer.window.min(room.unwrap_or(0)).max(1);
        }

        // A wrong route is best found before registering replaces the job. A Tofino names its
        // address only then.
        if switch.is_some() {
            attachment.egress(peer)?;
        }

        // A switch that reads whole frames gives its replies no checksum, which GRO needs.
        let is_socket = switch.is_some_and(|switch| !switch.raw_frames);
        let has_gso = setsockopt(&ports[0].socket, sockopt::UdpGsoSegment, &0).is_ok();
        let enable_gro = |port: &Port| setsockopt(&port.socket, sockopt::UdpGroSegment, &true);
        let link = Self {
            is_socket,
            uses_gso: has_gso,
            uses_gro: is_socket && ports.iter().try_for_each(enable_gro).is_ok(),
            attachment,
            ports,
            stripe,
            run: stripe,
            datagram_len: udp::datagram_len(offer.payload),
            inbox: vec![0; INBOX_LEN],
        };
        Ok((link, offer))
    }

    fn flush(&mut self, port: usize) -> Result<(), Error> {
        let port = &mut self.ports[port];
        let mut rest = &port.outbox[..port.queued];
        port.queued = 0;
        while !rest.is_empty() {
            match transmit(&port.socket, rest, self.datagram_len, self.uses_gso) {
                Ok(sent) => rest = &rest[sent..],
                // The refusal is news of an earlier datagram. These have not been tried yet.
                Err(Errno::EINTR | Errno::ECONNREFUSED) => {}
                Err(Errno::EIO | Errno::EINVAL) if self.uses_gso => self.uses_gso = false,
                Err(errno) if is_loss(errno) => break,
                Err(errno) => return Err(failed_to("send to the switch")(errno)),
            }
        }
        Ok(())
    }
}

impl DataPath for UdpPath {
    fn register(&mut self, controller: &Controller, session: u64, plan: Plan) -> Result<(), Error> {
        let switch = controller.udp_session(UdpSessionRequest {
            session_id: session,
            mac: self.attachment.interface.mac.to_u64(),
            ipv4: self.attachment.ip.into(),
            packet_size: plan.payload.code().into(),
            source_ports: self.ports.iter().map(|port| port.number.into()).collect(),
            reorder_safe: true,
            window: plan.window() as u32,
            ..Default::default()
        })?;
        self.run = self.stripe.min(plan.channels.div_ceil(self.ports.len()));
        self.datagram_len = udp::datagram_len(plan.payload);
        let batch = (MAX_MERGED_LEN / self.datagram_len).min(MAX_SEGMENTS);
        let ip = Ipv4Addr::from(switch.ipv4);
        let egress = self.attachment.egress(ip)?;
        // Between virtual devices nothing cuts a merged datagram up, so a switch that reads whole
        // frames would get it as one.
        self.uses_gso &= self.is_socket || self.attachment.reaches_wire(egress);
        for port in &mut self.ports {
            port.outbox = vec![0; batch * self.datagram_len];
            // From here on the kernel drops whatever does not come from the switch.
            let connected = port.socket.connect((ip, *switchml::PORTS.start()));
            connected.map_err(host::no_route(ip))?;
        }
        Ok(())
    }

    fn send(&mut self, reducer: &mut Reducer, values: &Values, now: Duration) -> Result<(), Error> {
        while let Some(request) = reducer.next_request(values, now) {
            let index = request.channel / self.run % self.ports.len();
            let port = &mut self.ports[index];
            let datagram = &mut port.outbox[port.queued..][..self.datagram_len];
            udp::write(reducer, &request, values, datagram);
            port.queued += self.datagram_len;
            if port.queued == port.outbox.len() {
                self.flush(index)?;
            }
        }
        (0..self.ports.len()).try_for_each(|index| self.flush(index))
    }

    fn receive(
        &mut self,
        reducer: &mut Reducer,
        values: &mut Values,
        now: Duration,
    ) -> Result<bool, Error> {
        // The spare byte keeps a datagram that is too long from being cut to the right length.
        let buffer_len = if self.uses_gro { MAX_MERGED_LEN } else { self.datagram_len + 1 };
        let mut received_any = false;
        for port in &self.ports {
            let lengths = match read_batch(&port.socket, &mut self.inbox, buffer_len) {
                Ok(lengths) => lengths,
                Err(errno) if is_loss(errno) => continue,
                Err(errno) => return Err(failed_to("receive from the switch")(errno)),
            };
            received_any = true;
            for (buffer, len) in self.inbox.chunks(buffer_len).zip(lengths) {
                let is_merged = len.is_multiple_of(self.datagram_len);
                let step = if is_merged { self.datagram_len } else { len };
                for datagram in buffer[..len].chunks(step) {
                    udp::read(reducer, datagram, values, now)?;
                }
            }
        }
        Ok(received_any)
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.ports.iter().map(|port| port.socket.as_fd()).collect()
    }
}

impl Port {
    /// The switch's `udp` back end reads a flow on the core `port % cores`, so such a port saves a
    /// hand-off. The kernel picks ports at random, and any will do if none fits.
    fn bind_for_core(ip: Ipv4Addr, core: usize, cores: usize) -> io::Result<Self> {
        for _ in 0..16 * cores {
            let port = Self::bind(ip)?;
            if usize::from(port.number) % cores == core {
                return Ok(port);
            }
        }
        Self::bind(ip)
    }

    fn bind(ip: Ipv4Addr) -> io::Result<Self> {
        let socket = UdpSocket::bind((ip, 0))?;
        socket.set_write_timeout(Some(SEND_TIMEOUT))?;
        Ok(Self { number: socket.local_addr()?.port(), socket, outbox: Vec::new(), queued: 0 })
    }

    /// Asks for buffers that hold `packets`, and returns how many replies the kernel will hold.
    fn make_room(&self, packets: usize, payload: PayloadSize) -> usize {
        // The kernel charges a datagram the power of two above its size, and its bookkeeping.
        let cost = 2 * payload.bytes().max(1024) + 512;
        let wanted = packets * cost;
        // Only a privileged process may pass the host's limits. The others get what they allow.
        let _ = setsockopt(&self.socket, sockopt::SndBufForce, &wanted)
            .or_else(|_| setsockopt(&self.socket, sockopt::SndBuf, &wanted));
        let _ = setsockopt(&self.socket, sockopt::RcvBufForce, &wanted)
            .or_else(|_| setsockopt(&self.socket, sockopt::RcvBuf, &wanted));
        // It also keeps charging for datagrams already read, up to a quarter of the buffer.
        getsockopt(&self.socket, sockopt::RcvBuf).map_or(0, |granted| granted * 3 / 4 / cost)
    }
}

/// Sends `datagrams`, which are `len` bytes each, and returns how many bytes went.
fn transmit(socket: &UdpSocket, datagrams: &[u8], len: usize, gso: bool) -> nix::Result<usize> {
    let (socket, flags) = (socket.as_raw_fd(), MsgFlags::empty());
    if gso {
        let segment = [ControlMessage::UdpGsoSegments(&(len as u16))];
        return sendmsg::<SockaddrIn>(socket, &[IoSlice::new(datagrams)], &segment, flags, None);
    }
    let slices: Vec<_> = datagrams.chunks(len).map(|datagram| [IoSlice::new(datagram)]).collect();
    let mut headers = MultiHeaders::<SockaddrIn>::preallocate(slices.len(), None);
    Ok(sendmmsg(socket, &mut headers, &slices, [None; MAX_SEGMENTS], [], flags)?.count() * len)
}

/// Reads into successive buffers of `len` bytes, and returns how much each got.
fn read_batch(socket: &UdpSocket, inbox: &mut [u8], len: usize) -> nix::Result<Vec<usize>> {
    let buffers = inbox.chunks_exact_mut(len).take(MAX_SEGMENTS);
    let mut slices: Vec<_> = buffers.map(|buffer| [IoSliceMut::new(buffer)]).collect();
    let mut headers = MultiHeaders::<SockaddrIn>::preallocate(slices.len(), None);
    let messages =
        recvmmsg(socket.as_raw_fd(), &mut headers, &mut slices, MsgFlags::MSG_DONTWAIT, None)?;
    Ok(messages.map(|message| message.bytes).collect())
}

/// Errors that may pass, and that retransmission and the deadline deal with.
fn is_loss(errno: Errno) -> bool {
    use Errno::*;
    matches!(
        errno,
        EAGAIN | EINTR | ENOBUFS | ECONNREFUSED | ENETDOWN | ENETUNREACH | EHOSTDOWN | EHOSTUNREACH
    )
}
