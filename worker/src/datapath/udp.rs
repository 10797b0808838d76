//! SwitchML over UDP sockets, with GSO and GRO where the switch allows.
//!
//! A rank sends from several ports, so that the switch can spread them over its cores. Consecutive
//! slots share a port, and so leave in one GSO batch and reach the core that owns them.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, UdpSocket},
    os::fd::{AsFd, BorrowedFd},
    time::Duration,
};

use nix::{
    errno::Errno,
    sys::socket::{getsockopt, sockopt},
};
use swml_io::gso::{self, GroReader, MAX_MESSAGE_LEN, MAX_SEGMENTS, Outbox};
use swml_proto::{DescribeResponse, UdpSessionRequest};
use swml_wire::{PayloadSize, switchml};

use super::DataPath;
use crate::{
    Error, Options,
    controller::Controller,
    error::failed_to,
    host::{self, Attachment},
    offer::Offer,
    protocol::{Plan, Reducer, Values, udp},
};

/// Room for one read. It stays in the CPU's cache until its values have been copied out.
const INBOX_LEN: usize = 2 * MAX_MESSAGE_LEN;
/// A send that blocks for this long counts as lost, so that the deadline still gets its turn.
const SEND_TIMEOUT: Duration = Duration::from_millis(100);

pub struct UdpPath {
    attachment: Attachment,
    sockets: Vec<UdpSocket>,
    /// An outbox for each socket, once the rank has registered.
    outboxes: Vec<Outbox>,
    inbox: GroReader,
    /// How many consecutive slots one core of the switch owns.
    stripe: usize,
    /// How many consecutive slots use one socket.
    slots_per_socket: usize,
    /// Whether the switch reads from UDP sockets, rather than whole frames.
    switch_has_sockets: bool,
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
        let sockets = (0..count).map(|index| bind_for_core(attachment.ip, index % cores, cores));
        let sockets: Vec<_> = sockets
            .collect::<Result<_, _>>()
            .map_err(failed_to(&format!("send from {}", attachment.ip)))?;
        let room =
            sockets.iter().map(|socket| make_room(socket, offer.window, offer.payload)).min();
        if options.window.is_none() {
            offer.window = offer.window.min(room.unwrap_or(0)).max(1);
        }

        // A wrong route is best found before registering replaces the job. A Tofino names its
        // address only then.
        if switch.is_some() {
            attachment.egress(peer)?;
        }

        // A switch that reads whole frames gives its replies no checksum, which GRO needs.
        let switch_has_sockets = switch.is_some_and(|switch| !switch.raw_frames);
        let uses_gro = switch_has_sockets && sockets.iter().all(gso::enable_gro);
        // The spare byte keeps a datagram that is too long from being cut to the right length.
        let message_len =
            if uses_gro { MAX_MESSAGE_LEN } else { udp::datagram_len(offer.payload) + 1 };
        let path = Self {
            attachment,
            sockets,
            outboxes: Vec::new(),
            inbox: GroReader::new(MAX_SEGMENTS.min(INBOX_LEN / message_len), message_len),
            stripe,
            slots_per_socket: stripe,
            switch_has_sockets,
        };
        Ok((path, offer))
    }

    fn flush(&mut self, index: usize) -> Result<(), Error> {
        match self.outboxes[index].flush(&self.sockets[index]) {
            Err(errno) if !is_loss(errno) => Err(failed_to("send to the switch")(errno)),
            _ => Ok(()),
        }
    }
}

impl DataPath for UdpPath {
    fn register(&mut self, controller: &Controller, session: u64, plan: Plan) -> Result<(), Error> {
        let port_of = |socket: &UdpSocket| Ok(socket.local_addr()?.port().into());
        let ports: io::Result<_> = self.sockets.iter().map(port_of).collect();
        let switch = controller.udp_session(UdpSessionRequest {
            session_id: session,
            mac: self.attachment.interface.mac.to_u64(),
            ipv4: self.attachment.ip.into(),
            packet_size: plan.payload.code().into(),
            source_ports: ports.map_err(failed_to("read a socket's port"))?,
            reorder_safe: true,
            window: plan.window() as u32,
            ..Default::default()
        })?;
        self.slots_per_socket = self.stripe.min(plan.channels.div_ceil(self.sockets.len()));
        let ip = Ipv4Addr::from(switch.ipv4);
        let egress = self.attachment.egress(ip)?;
        // Between virtual devices nothing cuts a merged datagram up, so a switch that reads whole
        // frames would get it as one.
        let may_merge = self.switch_has_sockets || self.attachment.reaches_wire(egress);
        let outbox = |socket| Outbox::new(socket, udp::datagram_len(plan.payload), may_merge);
        self.outboxes = self.sockets.iter().map(outbox).collect();
        for socket in &self.sockets {
            // From here on the kernel drops whatever does not come from the switch.
            socket.connect((ip, *switchml::PORTS.start())).map_err(host::no_route(ip))?;
        }
        Ok(())
    }

    fn send(&mut self, reducer: &mut Reducer, values: &Values, now: Duration) -> Result<(), Error> {
        while let Some(request) = reducer.next_request(values, now) {
            let index = request.channel / self.slots_per_socket % self.sockets.len();
            udp::write(reducer, &request, values, self.outboxes[index].append());
            if self.outboxes[index].is_full() {
                self.flush(index)?;
            }
        }
        (0..self.outboxes.len()).try_for_each(|index| self.flush(index))
    }

    fn receive(
        &mut self,
        reducer: &mut Reducer,
        values: &mut Values,
        now: Duration,
    ) -> Result<bool, Error> {
        let mut received_any = false;
        for socket in &self.sockets {
            match self.inbox.receive(socket) {
                Ok(mut all) => {
                    all.try_for_each(|datagram| udp::read(reducer, datagram, values, now))?
                }
                Err(errno) if is_loss(errno) => continue,
                Err(errno) => return Err(failed_to("receive from the switch")(errno)),
            }
            received_any = true;
        }
        Ok(received_any)
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.sockets.iter().map(AsFd::as_fd).collect()
    }
}

/// The switch's `udp` back end reads a flow on the core `port % cores`, so such a port saves a
/// hand-off. The kernel picks ports at random, and any will do if none fits.
fn bind_for_core(ip: Ipv4Addr, core: usize, cores: usize) -> io::Result<UdpSocket> {
    let mut socket = UdpSocket::bind((ip, 0))?;
    for _ in 0..16 * cores {
        if usize::from(socket.local_addr()?.port()) % cores == core {
            break;
        }
        socket = UdpSocket::bind((ip, 0))?;
    }
    socket.set_write_timeout(Some(SEND_TIMEOUT))?;
    Ok(socket)
}

/// Asks for buffers that hold `packets`, and returns how many replies the kernel will hold.
fn make_room(socket: &UdpSocket, packets: usize, payload: PayloadSize) -> usize {
    // The kernel charges a datagram the power of two above its size, and its bookkeeping.
    let cost = 2 * payload.bytes().max(1024) + 512;
    let _ = gso::set_send_buffer(socket, packets * cost);
    let _ = gso::set_receive_buffer(socket, packets * cost);
    // The kernel keeps charging for datagrams already read, up to a quarter of the buffer.
    getsockopt(socket, sockopt::RcvBuf).map_or(0, |granted| granted * 3 / 4 / cost)
}

/// Whether the error may pass, and can be left to retransmission and the deadline.
fn is_loss(errno: Errno) -> bool {
    use Errno::*;
    matches!(
        errno,
        EAGAIN | EINTR | ENOBUFS | ECONNREFUSED | ENETDOWN | ENETUNREACH | EHOSTDOWN | EHOSTUNREACH
    )
}
