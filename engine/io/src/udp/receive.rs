use std::{
    array,
    net::Ipv4Addr,
    os::fd::{AsFd, AsRawFd, BorrowedFd},
    ptr,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use libc::{iovec, mmsghdr, sockaddr_in};
use nix::sys::epoll::{EpollEvent, EpollFlags, EpollTimeout};
use swml_wire::{HeaderTemplate, MacAddr, Route, Transport, UdpPorts, switchml::PORTS};

use super::{ControlMessage, HEADERS_LEN, LaneSockets, PORT_COUNT, Shared};
use crate::{Receiver, sys::Plain};

/// Lone datagrams for each system call.
const BATCH: usize = 8;
const MESSAGE_LEN: usize = 1 << 16;
/// Room for the first segment's headers.
const HEADROOM: usize = 64;
const STRIDE: usize = HEADROOM + MESSAGE_LEN + 64;
/// A [`HeaderTemplate`] needs a payload of this length, so shorter ones are padded to it.
const MIN_PAYLOAD: usize = 4;

/// Room for a message's segment size and its TOS byte.
type Controls = [ControlMessage<i32>; 2];

/// Datagrams of one flow, back to back in the buffer. All but the last have the same length.
#[derive(Clone, Copy)]
struct Message {
    template: HeaderTemplate,
    ports: UdpPorts,
    start: usize,
    end: usize,
    segment_len: usize,
}

pub struct UdpReceiver {
    sockets: Arc<LaneSockets>,
    shared: Arc<Shared>,
    max_frame: usize,
    buffer: Box<[u8]>,
    /// What has been read but not delivered, the oldest last.
    messages: Vec<Message>,
    /// Sockets that epoll named and that have not had their turn.
    ready: Vec<usize>,
    /// Messages to ask for. Long ones are read singly, and summed while they are in the cache.
    batch: usize,
}

impl UdpReceiver {
    pub(super) fn new(sockets: Arc<LaneSockets>, shared: Arc<Shared>, max_frame: usize) -> Self {
        let buffer = vec![0; BATCH * STRIDE].into();
        let (messages, ready) = (Vec::with_capacity(BATCH), Vec::with_capacity(PORT_COUNT));
        Self { sockets, shared, max_frame, buffer, messages, ready, batch: BATCH }
    }

    /// Reads from the next socket that has anything, and returns whether there was one.
    fn refill(&mut self) -> bool {
        if self.ready.is_empty() {
            let mut events = [EpollEvent::empty(); PORT_COUNT];
            let count = self.sockets.epoll.wait(&mut events, EpollTimeout::ZERO).unwrap_or(0);
            for event in &events[..count] {
                let position = event.data() as usize;
                if event.events().contains(EpollFlags::EPOLLERR) {
                    self.shared.tx.lost.add(self.sockets.take_errors(position));
                }
                self.ready.push(position);
            }
        }
        self.ready.pop().map(|position| self.read(position)).is_some()
    }

    fn read(&mut self, position: usize) {
        let mut sources: [sockaddr_in; BATCH] = array::from_fn(|_| Plain::zeroed());
        let mut controls: [Controls; BATCH] =
            array::from_fn(|_| [Plain::zeroed(), Plain::zeroed()]);
        let buffer = self.buffer.as_mut_ptr();
        let mut parts: [iovec; BATCH] = array::from_fn(|at| iovec {
            iov_base: buffer.wrapping_add(at * STRIDE + HEADROOM).cast(),
            iov_len: MESSAGE_LEN,
        });
        let (source, control, part) =
            (sources.as_mut_ptr(), controls.as_mut_ptr(), parts.as_mut_ptr());
        let mut headers: [mmsghdr; BATCH] = array::from_fn(|at| {
            let mut message = mmsghdr::zeroed();
            let header = &mut message.msg_hdr;
            header.msg_name = source.wrapping_add(at).cast();
            header.msg_namelen = size_of::<sockaddr_in>() as _;
            header.msg_iov = part.wrapping_add(at);
            header.msg_iovlen = 1;
            header.msg_control = control.wrapping_add(at).cast();
            header.msg_controllen = size_of::<Controls>() as _;
            message
        });
        let socket = self.sockets.by_port[position].as_raw_fd();
        // SAFETY: each header points to live memory of the lengths that it states.
        let count = unsafe {
            libc::recvmmsg(socket, headers.as_mut_ptr(), self.batch as _, 0, ptr::null_mut())
        };

        for at in (0..count.max(0) as usize).rev() {
            let (start, len) = (at * STRIDE + HEADROOM, headers[at].msg_len as usize);
            self.batch = if len > MESSAGE_LEN / 4 { 1 } else { BATCH };
            let control = |kind| {
                controls[at].iter().find(|it| it.header.cmsg_type == kind).map(|it| it.value)
            };
            let dscp = control(libc::IP_TOS).map_or(0, |tos| tos.to_ne_bytes()[0] >> 2);
            self.messages.push(Message {
                template: self
                    .template_from(u32::from_be(sources[at].sin_addr.s_addr).into(), dscp),
                ports: UdpPorts {
                    source: u16::from_be(sources[at].sin_port),
                    destination: PORTS.start() + position as u16,
                },
                start,
                end: start + len,
                segment_len: control(libc::UDP_GRO).map_or(len, |size| size as usize),
            });
        }
    }

    /// A socket does not tell a sender's MAC, so it gets a locally administered one from its IP.
    fn template_from(&self, source_ip: Ipv4Addr, dscp: u8) -> HeaderTemplate {
        let route = Route {
            source_mac: MacAddr::from_u64(0x02 << 40 | u64::from(source_ip.to_bits())),
            destination_mac: MacAddr::from_u64(self.shared.mac.load(Relaxed)),
            vlan: None,
            source_ip,
            destination_ip: self.shared.ip.load(Relaxed).into(),
            dscp,
        };
        HeaderTemplate::new(&route, Transport::Udp)
    }
}

impl Receiver for UdpReceiver {
    fn receive(&mut self, limit: usize, deliver: &mut dyn FnMut(&[u8])) -> usize {
        let mut count = 0;
        let mut reads = 0;
        while count < limit {
            let Some(message) = self.messages.last_mut() else {
                reads += 1;
                if reads <= PORT_COUNT && self.refill() {
                    continue;
                }
                break;
            };
            let rest = message.end - message.start;
            // A train that is cut between two bursts is answered in two pieces.
            if count > 0 && rest > (limit - count).saturating_mul(message.segment_len) {
                break;
            }
            let len = message.segment_len.min(rest);
            if HEADERS_LEN + len > self.max_frame {
                self.shared.too_long.add(1);
            } else {
                // The headers overwrite the end of the previous segment, which has been delivered.
                let frame = &mut self.buffer
                    [message.start - HEADERS_LEN..message.start + len.max(MIN_PAYLOAD)];
                let mut first_bytes = [0; MIN_PAYLOAD];
                first_bytes.copy_from_slice(&frame[HEADERS_LEN..][..MIN_PAYLOAD]);
                message.template.write(message.ports, frame)[..MIN_PAYLOAD]
                    .copy_from_slice(&first_bytes);
                deliver(frame);
                count += 1;
            }
            message.start += len;
            if message.start == message.end {
                self.messages.pop();
            }
        }
        count
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.sockets.epoll.0.as_fd()]
    }
}
