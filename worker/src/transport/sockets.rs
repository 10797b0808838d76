//! A rank's UDP sockets, with GSO and GRO where the switch allows. They serve both formats.
//!
//! A rank sends from several ports, so that the switch can spread them over its cores. Consecutive
//! slots share a port, and so leave in one GSO batch and reach the core that owns them.

use std::{
    io,
    net::{IpAddr, SocketAddr, UdpSocket},
    ops::Range,
    os::fd::{AsFd, BorrowedFd},
    time::Duration,
};

use nix::{
    errno::Errno,
    sys::socket::{getsockopt, sockopt},
};
use swml_io::gso::{self, GroReader, MAX_MESSAGE_LEN, MAX_SEGMENTS, Outbox};
use swml_proto::DescribeResponse;

use swml_worker_core::{Error, failed_to};

use crate::{
    options::Options,
    sys::routes::{self, Attachment},
};

/// Room for one read. It stays in the CPU's cache until its values have been copied out.
const INBOX_LEN: usize = 2 * MAX_MESSAGE_LEN;
/// A send that blocks for this long counts as lost, so that the deadline still gets its turn.
const SEND_TIMEOUT: Duration = Duration::from_millis(100);

pub struct Sockets {
    sockets: Vec<UdpSocket>,
    /// An outbox for each socket, once they are connected.
    outboxes: Vec<Outbox>,
    inbox: GroReader,
    /// How many consecutive slots one core of the switch owns.
    stripe: usize,
    first_slot: usize,
    run: usize,
    /// Whether the switch reads from UDP sockets, rather than whole frames.
    switch_has_sockets: bool,
}

impl Sockets {
    /// Opens the sockets for `slots`. Unless the options set the window, it cuts those to what the
    /// kernel will hold. `steered` has the sockets that are known to lead to the switch's cores.
    pub fn bind(
        options: &Options,
        switch: Option<&DescribeResponse>,
        ip: IpAddr,
        payload: usize,
        slots: &mut Range<usize>,
        mut steered: Vec<Option<UdpSocket>>,
    ) -> Result<Self, Error> {
        let (first_slot, window) = (slots.start, slots.len());
        let (stripe, cores) = match switch {
            Some(switch) if switch.cores > 1 => {
                (switch.stripe.max(1) as usize, switch.cores as usize)
            }
            _ => (window.next_power_of_two(), 1),
        };
        let count = options.ports.unwrap_or(cores.min(window.div_ceil(stripe)));
        let sockets = (0..count).map(|index| {
            let core = (first_slot / stripe + index) % cores;
            let known = steered.get_mut(core).and_then(Option::take);
            let socket = known.map_or_else(|| bind_for_core(ip, core, cores), Ok)?;
            socket.set_write_timeout(Some(SEND_TIMEOUT)).map(|()| socket)
        });
        let sockets: Vec<_> =
            sockets.collect::<Result<_, _>>().map_err(failed_to(&format!("send from {ip}")))?;
        let room = sockets.iter().map(|socket| make_room(socket, window, payload)).min();
        if options.window.is_none() {
            slots.end = first_slot + room.unwrap_or(0).clamp(1, window);
        }
        let switch_has_sockets = switch.is_some_and(|switch| !switch.raw_frames);
        let (outboxes, inbox) = (Vec::new(), GroReader::new(0, 0));
        Ok(Self { sockets, outboxes, inbox, stripe, first_slot, run: stripe, switch_has_sockets })
    }

    pub fn ports(&self) -> Result<Vec<u16>, Error> {
        let ports = self.sockets.iter().map(|socket| Ok(socket.local_addr()?.port()));
        ports.collect::<io::Result<_>>().map_err(failed_to("read a socket's port"))
    }

    /// Gets ready for datagrams of up to `len` bytes. It may be repeated.
    pub fn connect(
        &mut self,
        attachment: &Attachment<impl Into<IpAddr> + Copy>,
        switch: SocketAddr,
        len: usize,
        slots: usize,
    ) -> Result<(), Error> {
        self.spread(slots);
        // Between virtual devices nothing cuts a merged datagram up, so a switch that reads whole
        // frames would get it as one.
        let egress = attachment.egress(switch.ip())?;
        let may_merge = self.switch_has_sockets || attachment.reaches_wire(egress);
        self.outboxes = self.sockets.iter().map(|socket| Outbox::new(socket, may_merge)).collect();

        // A switch that reads whole frames gives its replies no checksum, which GRO needs.
        let uses_gro = self.switch_has_sockets && self.sockets.iter().all(gso::enable_gro);
        // The spare byte keeps a datagram that is too long from being cut to the right length.
        let message_len = if uses_gro { MAX_MESSAGE_LEN } else { len + 1 };
        self.inbox = GroReader::new(MAX_SEGMENTS.min(INBOX_LEN / message_len), message_len);
        // From here on the kernel drops whatever does not come from the switch.
        let connect = |socket: &UdpSocket| socket.connect(switch);
        self.sockets.iter().try_for_each(connect).map_err(routes::no_route(switch.ip()))
    }

    /// Takes on other slots. Its ports may no longer suit their cores, which costs only hand-offs.
    pub fn cover(&mut self, slots: Range<usize>, payload: usize) {
        self.sockets.iter().for_each(|socket| _ = make_room(socket, slots.len(), payload));
        self.first_slot = slots.start;
        self.spread(slots.len());
    }

    fn spread(&mut self, slots: usize) {
        let per_socket = slots.div_ceil(self.sockets.len());
        // A run must not straddle two stripes, which are a power of two long.
        self.run = if slots <= self.stripe {
            per_socket
        } else {
            self.stripe.min(1 << per_socket.ilog2())
        };
    }

    /// How many consecutive slots use one socket and one core of the switch.
    pub fn run(&self) -> usize {
        self.run
    }

    /// Queues a datagram for `slot`, which the caller must fill.
    #[inline]
    pub fn append(&mut self, slot: usize, len: usize) -> Result<&mut [u8], Error> {
        let count = self.sockets.len();
        let index = if count == 1 { 0 } else { (slot - self.first_slot) / self.run % count };
        if !self.outboxes[index].has_room(len) {
            self.flush_one(index)?;
        }
        Ok(self.outboxes[index].append(len))
    }

    pub fn flush(&mut self) -> Result<(), Error> {
        (0..self.outboxes.len()).try_for_each(|index| self.flush_one(index))
    }

    fn flush_one(&mut self, index: usize) -> Result<(), Error> {
        match self.outboxes[index].flush(&self.sockets[index]) {
            Err(errno) if !is_loss(errno) => Err(failed_to("send to the switch")(errno)),
            _ => Ok(()),
        }
    }

    /// Gives `take` a batch of datagrams from each socket, and returns whether there were any.
    #[inline]
    pub fn receive(
        &mut self,
        mut take: impl FnMut(&[u8]) -> Result<(), Error>,
    ) -> Result<bool, Error> {
        let mut has_received = false;
        for socket in &self.sockets {
            match self.inbox.receive(socket) {
                Ok(mut all) => all.try_for_each(&mut take)?,
                Err(errno) if is_loss(errno) => continue,
                Err(errno) => return Err(failed_to("receive from the switch")(errno)),
            }
            has_received = true;
        }
        Ok(has_received)
    }

    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.sockets.iter().map(AsFd::as_fd)
    }
}

/// The switch's `udp` back end reads a flow on the core `port % cores`, so such a port saves a
/// hand-off. The kernel picks ports at random, and any will do if none fits.
fn bind_for_core(ip: IpAddr, core: usize, cores: usize) -> io::Result<UdpSocket> {
    let mut socket = UdpSocket::bind((ip, 0))?;
    for _ in 0..16 * cores {
        if usize::from(socket.local_addr()?.port()) % cores == core {
            break;
        }
        socket = UdpSocket::bind((ip, 0))?;
    }
    Ok(socket)
}

/// Asks for buffers that hold `packets`, and returns how many replies the kernel will hold.
fn make_room(socket: &UdpSocket, packets: usize, payload: usize) -> usize {
    // The kernel charges a datagram the power of two above its size, and its bookkeeping.
    let cost = 2 * payload.max(1024) + 512;
    let _ = gso::set_send_buffer(socket, packets * cost);
    let _ = gso::set_receive_buffer(socket, packets * cost);
    // The kernel keeps charging for datagrams already read, up to a quarter of the buffer.
    getsockopt(socket, sockopt::RcvBuf).map_or(0, |granted| granted * 3 / 4 / cost)
}

/// Whether the error may pass, and can be left to retransmission and the deadline. Netfilter gives
/// `EPERM` for what it drops, and a route or an address that is being replaced gives the last few.
fn is_loss(errno: Errno) -> bool {
    use Errno::*;
    matches!(
        errno,
        EAGAIN
            | EINTR
            | EPERM
            | ENOBUFS
            | ENOMEM
            | EMSGSIZE
            | ECONNREFUSED
            | ENETDOWN
            | ENETUNREACH
            | EHOSTDOWN
            | EHOSTUNREACH
            | EACCES
            | EINVAL
            | EADDRNOTAVAIL
    )
}
