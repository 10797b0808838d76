//! What serves an embedded share: the daemon's own pipeline, on one ordinary socket.

// The slots borrow a call's buffers for longer than the compiler can check.
#![allow(unsafe_code)]

use std::{
    io,
    net::{Ipv4Addr, UdpSocket},
    time::Instant,
};

use swml_io::{Lane, Receiver, Transmitter, gso::MAX_SEGMENTS};
use swml_switch::{JobReading, JobSpec, MemberSpec, Output, Pipeline, PortId, Recipient, Settings};
use swml_wire::{
    Burst, Datagram, Flow, MacAddr,
    native::{self, HEADER_LEN, Header},
};
use swml_worker_core::{Values, membership::EMBEDDED_JOB};

/// A pipeline needs addresses of its own, which never reach the network.
const MAC: MacAddr = MacAddr::from_u64(0x0200_0000_0001);
const IP: Ipv4Addr = Ipv4Addr::LOCALHOST;

const SOCKET: PortId = 0;
/// The port that leads to this host's leader.
const OWN: PortId = 1;
/// A burst with room for another message has left none behind, so small calls need no second look.
const BURST: usize = 2 * MAX_SEGMENTS;

/// It knows one job's key, and drops everything else.
pub struct Server {
    pipeline: Pipeline,
    job: JobSpec,
    receiver: Box<dyn Receiver>,
    has_backlog: bool,
    replies: Replies,
    started: Instant,
}

/// A reply that finds the socket full is lost, and its rank asks again.
struct Replies {
    transmitter: Box<dyn Transmitter>,
    flows: Vec<Flow>,
    for_leader: Vec<Reply>,
}

enum Reply {
    /// The result is still in this slot.
    Result(u16),
    /// A receipt, or the result of an empty block.
    Header([u8; HEADER_LEN]),
    Frame(Vec<u8>),
}

impl Server {
    pub fn new(socket: UdpSocket, job: &JobSpec) -> io::Result<Self> {
        let packets = job.layout.map_or(0, |layout| layout.slots) * usize::from(job.workers);
        let Lane { receiver, transmitter } = swml_io::udp_lane(socket, MAC, packets)?;
        let members = vec![MemberSpec::udp(IP); job.workers.into()];
        Ok(Self {
            pipeline: Pipeline::with_job(
                Settings { has_sockets: true, secret: swml_io::random(), ..Settings::new(MAC, IP) },
                job,
                &members,
            )?,
            job: job.clone(),
            receiver,
            has_backlog: false,
            replies: Replies { transmitter, flows: Vec::new(), for_leader: Vec::new() },
            started: Instant::now(),
        })
    }

    /// Answers a burst from the other hosts, and returns whether there was one.
    pub fn serve(&mut self) -> bool {
        let Self { pipeline, receiver, replies, .. } = self;
        pipeline.set_time(self.started.elapsed().as_nanos() as u64);
        let mut take = |burst: Burst<'_>| pipeline.process_burst(SOCKET, burst, replies);
        let count = receiver.receive_bursts(BURST, &mut take);
        self.has_backlog = count + MAX_SEGMENTS > BURST;
        self.flush();
        count > 0
    }

    /// Whether it may have read more than it has answered. The socket does not signal that.
    pub fn has_backlog(&self) -> bool {
        self.has_backlog
    }

    /// Takes the leader's data or query. What that has for the other hosts waits for a flush.
    pub fn serve_leader(&mut self, header: &Header, body: Values<'_>) {
        let Self { pipeline, replies, .. } = self;
        match body.is_lent() {
            // SAFETY: the values last until a recall, or until their round has its result.
            true => unsafe { pipeline.lend_own(OWN, header, body.bytes(), replies) },
            false => pipeline.serve_own(OWN, header, body.bytes(), replies),
        };
    }

    /// Has the slots copy the values that the leader has lent them.
    pub fn recall(&mut self) {
        self.pipeline.recall_own(EMBEDDED_JOB);
    }

    pub fn flush(&mut self) {
        self.replies.transmitter.flush();
    }

    pub fn has_replies_for_leader(&self) -> bool {
        !self.replies.for_leader.is_empty()
    }

    /// Gives `take` each datagram for the leader.
    pub fn take_replies<E>(
        &mut self,
        mut take: impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        self.replies.for_leader.drain(..).try_for_each(|reply| {
            let datagram = match &reply {
                Reply::Result(slot) => self.pipeline.native_result(EMBEDDED_JOB, *slot),
                Reply::Header(header) => Some(&header[..]),
                Reply::Frame(frame) => Datagram::in_frame(frame).ok().map(|it| it.payload),
            };
            datagram.map_or(Ok(()), &mut take)
        })
    }

    /// The hosts that some unfinished slot waits for.
    pub fn missing_hosts(&self) -> Vec<usize> {
        let (mut reading, mut sets, mut next) = (JobReading::new(&self.job), Vec::new(), Some(0));
        while let Some(first) = next {
            next = self.pipeline.read_sets(EMBEDDED_JOB, first, &mut sets);
            reading.add_sets(&sets);
        }
        let hosts = reading.ranks.iter().enumerate();
        hosts.filter_map(|(host, reading)| reading.owed_since.map(|_| host)).collect()
    }
}

impl Output for Replies {
    const MAY_OBSERVE: bool = false;

    fn transmit(&mut self, port: PortId, len: usize, write: impl FnOnce(&mut [u8])) {
        if port == OWN {
            let mut frame = vec![0; len];
            write(&mut frame);
            self.for_leader.push(Reply::Frame(frame));
        } else if let Some(frame) = self.transmitter.reserve(len) {
            write(frame);
        }
    }

    fn multicast<'a, const N: usize>(
        &mut self,
        recipients: impl Iterator<Item = Recipient<'a>>,
        _: [u8; N],
        result: &[u8],
    ) {
        self.flows.clear();
        for to in recipients {
            match to.port {
                OWN if let Ok(header) = result.try_into() => {
                    self.for_leader.push(Reply::Header(header))
                }
                OWN => self.for_leader.extend(native::slot_of(result).map(Reply::Result)),
                _ => self.flows.push(to.template.flow(to.ports)),
            }
        }
        // A flush makes room, unless the socket is full.
        for _ in 0..2 {
            if self.flows.is_empty() {
                return;
            }
            match self.transmitter.reserve_shared(&self.flows, result.len()) {
                Some(payload) => return payload.copy_from_slice(result),
                None => self.transmitter.flush(),
            };
        }
    }

    fn hand_off(&mut self, _: usize, _: PortId, _: &Burst<'_>, _: usize) {
        unreachable!("there is one core");
    }

    fn to_connection_manager(&mut self, _: PortId, _: &[u8]) -> bool {
        false
    }
}

#[cfg(test)]
mod tests {
    use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
    use std::os::fd::AsFd;
    use swml_io::gso::Outbox;
    use swml_switch::{Layout, job_key};
    use swml_wire::native::Kind;

    use super::*;

    fn is_readable(socket: &UdpSocket, timeout: PollTimeout) -> bool {
        poll(&mut [PollFd::new(socket.as_fd(), PollFlags::POLLIN)], timeout) == Ok(1)
    }

    #[test]
    fn it_says_when_datagrams_wait_that_its_socket_no_longer_has() {
        const MESSAGES: usize = 3;
        const SEGMENTS: usize = 50;
        let [socket, host] = [(); 2].map(|()| UdpSocket::bind((IP, 0)).unwrap());
        host.connect(socket.local_addr().unwrap()).unwrap();
        let key = job_key(EMBEDDED_JOB, 1);
        let job = JobSpec::native(2, key, Layout { payload: 128, slots: 4 });
        let mut server = Server::new(socket.try_clone().unwrap(), &job).unwrap();
        let query = Header { kind: Kind::Query, rank: 1, key, ..Header::default() };
        let mut outbox = Outbox::new(&host, true);
        for _ in 0..MESSAGES {
            (0..SEGMENTS).for_each(|_| query.write(&[0], outbox.append(HEADER_LEN + 1)));
            outbox.flush(&host).unwrap();
        }
        let (patience, mut answers) = (PollTimeout::from(10_000_u16), 0);
        while answers < MESSAGES * SEGMENTS {
            assert!(server.has_backlog() || is_readable(&socket, patience), "after {answers}");
            server.serve();
            while is_readable(&host, PollTimeout::ZERO) {
                answers += usize::from(host.recv(&mut [0; 64]).is_ok());
            }
        }
        assert!(!server.has_backlog());
    }
}
