//! A Connection Manager in virtual time, with jobs that record what they are asked.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use swml_cm::{ConnectionManager, Departure, Jobs, Outgoing, QueuePair, Refusal};
use swml_wire::cm::{Dreq, Join, Mad, Message, PortSpace, Rej, Rep, Req, Rtu};
use swml_wire::roce::SwitchQpn;
use swml_wire::{Datagram, MacAddr, PayloadSize, Route, icrc};

pub const JOB: u16 = 50099;
pub const OTHER_JOB: u16 = 50100;
pub const SWITCH: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 254);
pub const WORKER: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
pub const NEIGHBOUR: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 2);
pub const STRANGER: Ipv4Addr = Ipv4Addr::new(198, 19, 0, 1);
pub const SWITCH_MAC: MacAddr = MacAddr::from_u64(0x0200_0000_00fe);
pub const WORKER_MAC: MacAddr = MacAddr::from_u64(0x0200_0000_0001);

pub const JOIN: Join = Join {
    packet_size: 0,
    job_id: 7,
    rank: 1,
    workers: 2,
    queue: 3,
    queues: 4,
    rkey: 0xabc,
    message_size: 4096,
};

/// A REQ as Linux sends it for `RDMA_PS_IB`. Each `number` gives another id and QPN.
pub fn req(number: u32, join: Join) -> Req {
    Req {
        local_id: 0x1000_0000 + number,
        service_id: PortSpace::Ib.service_id(JOB),
        local_guid: 0x5054,
        local_qpn: 0x10 + number,
        transport: Req::UC,
        starting_psn: 0x12_3456,
        local_response_timeout: 20,
        partition: 0xffff,
        path_mtu: 3,
        max_cm_retries: 15,
        private_data: join.to_bytes(),
        ..Req::default()
    }
}

pub fn rtu(rep: &Rep) -> Rtu {
    Rtu { local_id: rep.remote_id, remote_id: rep.local_id, ..Rtu::default() }
}

pub fn dreq(rep: &Rep) -> Dreq {
    let (local_id, remote_id) = (rep.remote_id, rep.local_id);
    Dreq { local_id, remote_id, remote_qpn: rep.local_qpn, ..Dreq::default() }
}

#[derive(Default)]
pub struct Recorder {
    pub joined: Vec<QueuePair>,
    pub left: Vec<(u32, Departure)>,
    pub refusals: Vec<Refusal>,
    pub next_refusal: Option<Refusal>,
    pub has_data: bool,
}

impl Jobs for Recorder {
    fn admit(&self, peer: Ipv4Addr) -> Result<(), String> {
        if peer == STRANGER { Err("not in --allow".into()) } else { Ok(()) }
    }

    fn largest_payload(&self, job_port: u16) -> Option<PayloadSize> {
        let packet_size = PayloadSize::from_bytes(1024).unwrap();
        [JOB, OTHER_JOB].contains(&job_port).then_some(packet_size)
    }

    fn join(&mut self, queue_pair: &QueuePair) -> Result<u32, Refusal> {
        self.next_refusal.take().map_or(Ok(()), Err)?;
        self.joined.push(*queue_pair);
        Ok(SwitchQpn { rank: queue_pair.join.rank as u8, queue: queue_pair.join.queue }.number())
    }

    fn leave(&mut self, queue_pair: &QueuePair, why: Departure) {
        self.left.push((queue_pair.qpn, why));
    }

    fn has_carried_data(&mut self, _: &QueuePair) -> bool {
        self.has_data
    }

    fn refused(&mut self, _: Ipv4Addr, refusal: &Refusal) {
        self.refusals.push(refusal.clone());
    }
}

pub struct Bench {
    pub cm: ConnectionManager,
    pub jobs: Recorder,
    pub now: Instant,
}

pub fn route_from(peer: Ipv4Addr) -> Route {
    Route {
        source_mac: WORKER_MAC,
        destination_mac: SWITCH_MAC,
        vlan: None,
        source_ip: peer,
        destination_ip: SWITCH,
        dscp: 0,
    }
}

pub fn mad(frame: &[u8]) -> Mad {
    let datagram = Datagram::in_frame(frame).unwrap();
    assert!(icrc::is_valid(datagram.packet));
    Mad::parse(datagram.payload).unwrap()
}

pub fn messages(sent: Vec<Outgoing>) -> Vec<Message> {
    sent.iter().map(|(_, frame)| mad(frame).message).collect()
}

impl Bench {
    pub fn new() -> Self {
        let cm = ConnectionManager::new(SWITCH_MAC, SWITCH, u32::MAX - 1);
        Self { cm, jobs: Recorder::default(), now: Instant::now() }
    }

    pub fn deliver(&mut self, port: u8, route: &Route, mad: &Mad) -> Vec<Outgoing> {
        self.cm.receive(self.now, port, &mad.to_frame(route, 0xd872, 0), &mut self.jobs).unwrap()
    }

    pub fn send(&mut self, peer: Ipv4Addr, message: impl Into<Message>) -> Vec<Message> {
        messages(self.deliver(0, &route_from(peer), &Mad::new(99, message)))
    }

    pub fn accepted(&mut self, req: Req) -> Rep {
        match self.send(WORKER, req)[..] {
            [Message::Rep(rep)] => rep,
            ref other => panic!("expected a REP, got {other:?}"),
        }
    }

    pub fn rejected(&mut self, peer: Ipv4Addr, req: Req) -> Rej {
        match self.send(peer, req)[..] {
            [Message::Rej(rej)] => rej,
            ref other => panic!("expected a REJ, got {other:?}"),
        }
    }

    pub fn connect(&mut self, req: Req) -> Rep {
        let rep = self.accepted(req);
        assert_eq!(self.send(WORKER, rtu(&rep)), []);
        rep
    }

    /// Lets time pass, ticking only when the manager asks for it.
    pub fn wait(&mut self, seconds: u64) -> Vec<Message> {
        let end = self.now + Duration::from_secs(seconds);
        let mut sent = Vec::new();
        while let Some(deadline) = self.cm.next_deadline().filter(|&deadline| deadline <= end) {
            sent.extend(self.cm.tick(deadline, &mut self.jobs));
        }
        self.now = end;
        messages(sent)
    }
}
