//! One thread's embedded share: a real pipeline, which its own leader reaches without the network.

// Its slots borrow the calls' buffers, as a worker's do.
#![allow(unsafe_code)]

use std::{collections::VecDeque, net::Ipv4Addr};

use swml_switch::{JobSpec, MemberSpec, Pipeline, PortId, Settings};
use swml_wire::{Datagram, native::Header};
use swml_worker_core::{Values, membership::EMBEDDED_JOB};

use super::{cores::check_length, network::Network, switch};
use crate::{outbox::Outbox, rank::SWITCH_MAC};

const SOCKET: PortId = 0;
const OWN: PortId = 1;

pub struct Share {
    switch: usize,
    pipeline: Pipeline,
    /// The frames that wait in its socket.
    pub arrived: Vec<Vec<u8>>,
    pub for_leader: VecDeque<Vec<u8>>,
    for_hosts: Vec<Vec<u8>>,
    /// Whether the leader has lent it values since the last recall.
    pub has_borrowed: bool,
}

impl Share {
    pub fn new(switch: usize, job: &JobSpec) -> Self {
        let members = vec![MemberSpec::udp(Ipv4Addr::LOCALHOST); job.workers.into()];
        let settings = Settings::new(SWITCH_MAC, switch::ip_of(switch));
        let pipeline = Pipeline::with_job(settings, job, &members).unwrap();
        let (arrived, for_leader, for_hosts) = Default::default();
        Self { switch, pipeline, arrived, for_leader, for_hosts, has_borrowed: false }
    }

    /// Answers the other hosts.
    pub fn serve(&mut self, network: &mut Network) {
        self.pipeline.set_time(network.now);
        for frame in std::mem::take(&mut self.arrived) {
            let mut outbox = Outbox::default();
            self.pipeline.process(SOCKET, &frame, &mut outbox);
            outbox.sent.iter().for_each(|(_, reply)| check_length(reply, &frame));
            self.sort(outbox);
        }
        self.flush(network);
    }

    /// What this has for the other hosts waits for a flush.
    pub fn serve_leader(&mut self, header: &Header, body: Values<'_>) {
        let mut outbox = Outbox::default();
        match body.is_lent() {
            // SAFETY: the values last until a recall, or until their round has its result.
            true => unsafe { self.pipeline.lend_own(OWN, header, body.bytes(), &mut outbox) },
            false => self.pipeline.serve_own(OWN, header, body.bytes(), &mut outbox),
        };
        self.has_borrowed |= body.is_lent();
        self.sort(outbox);
    }

    pub fn recall(&mut self) {
        self.pipeline.recall_own(EMBEDDED_JOB);
        self.has_borrowed = false;
    }

    pub fn flush(&mut self, network: &mut Network) {
        self.for_hosts.drain(..).for_each(|frame| network.send_down(self.switch, frame));
    }

    fn sort(&mut self, outbox: Outbox) {
        for (port, frame) in outbox.sent {
            match port {
                OWN => {
                    self.for_leader.push_back(Datagram::in_frame(&frame).unwrap().payload.into())
                }
                _ => self.for_hosts.push(frame),
            }
        }
    }
}
