//! Jobs whose workers are played by the test: what each sends, and what it must get back.

use std::hash::{DefaultHasher, Hash, Hasher};

use swml_proto::RdmaSessionRequest;
use swml_tests::{
    Controller, Station,
    frames::{self, Block, SWITCHML_PORT, Write},
};

use crate::rig::Rig;

/// The values and the exponents of one packet.
#[derive(Clone)]
struct Data(Vec<i32>, [i8; 2]);

impl Data {
    /// The values differ for every `key`, and span the whole range so that sums wrap.
    fn of(key: impl Hash, bytes: usize) -> Self {
        let mut hasher = DefaultHasher::new();
        key.hash(&mut hasher);
        let mut random = fastrand::Rng::with_seed(hasher.finish());
        Self((0..bytes / 4).map(|_| random.i32(..)).collect(), [random.i8(..), random.i8(..)])
    }

    fn sum(parts: impl Iterator<Item = Self>) -> Self {
        let add = |Self(left, [a, b]), Self(right, [c, d])| {
            let values = left.iter().zip(right).map(|(left, right)| left.wrapping_add(right));
            Self(values.collect(), [a.max(c), b.max(d)])
        };
        parts.reduce(add).unwrap()
    }
}

/// One use of one slot by a UDP job.
#[derive(Clone, Copy, Debug, Default, Hash)]
pub struct Round {
    pub slot: u16,
    pub set: u8,
    pub job_number: u8,
    pub tsi: u32,
}

impl Round {
    /// The slot's use number `turn`. Sets alternate.
    pub fn nth(slot: u16, turn: u32) -> Self {
        Self { slot, set: turn as u8 % 2, job_number: 0, tsi: turn }
    }
}

#[derive(Clone)]
pub struct UdpJob {
    pub switch: Station,
    pub workers: Vec<Station>,
    pub bytes: usize,
    /// The source and destination port that a rank uses for a slot.
    pub ports: fn(usize, u16) -> (u16, u16),
}

impl UdpJob {
    /// Registers the rig's first `workers` with its first controller.
    pub fn start(rig: &Rig, workers: usize, bytes: usize) -> Self {
        Self::new(rig.switch, rig.workers(0..workers), bytes).register(&rig.daemon.controller())
    }

    pub fn new(switch: Station, workers: Vec<Station>, bytes: usize) -> Self {
        Self { switch, workers, bytes, ports: |_, _| (4000, SWITCHML_PORT) }
    }

    #[track_caller]
    pub fn register(self, controller: &Controller) -> Self {
        for (rank, worker) in self.workers.iter().enumerate() {
            let request = worker.udp_session(rank, self.workers.len(), self.bytes);
            let response = controller.udp_session(request).unwrap();
            assert_eq!((response.session_id, response.ipv4), (7, self.switch.ip.into()));
        }
        self
    }

    fn data(&self, rank: usize, round: Round) -> Data {
        Data::of((self.workers[rank].ip, rank, round), self.bytes)
    }

    fn block(round: Round, Data(values, exponents): Data) -> Vec<u8> {
        let Round { slot, set, job_number, tsi } = round;
        Block { job_number, tsi, slot, set, exponents, values }.to_bytes()
    }

    fn result(&self, round: Round) -> Vec<u8> {
        Self::block(round, Data::sum((0..self.workers.len()).map(|rank| self.data(rank, round))))
    }

    pub fn request_payload(&self, rank: usize, round: Round) -> Vec<u8> {
        Self::block(round, self.data(rank, round))
    }

    pub fn request(&self, rank: usize, round: Round) -> Vec<u8> {
        let ports = (self.ports)(rank, round.slot);
        frames::udp(self.workers[rank], self.switch, ports, &self.request_payload(rank, round))
    }

    pub fn requests(&self, round: Round) -> Vec<Vec<u8>> {
        (0..self.workers.len()).map(|rank| self.request(rank, round)).collect()
    }

    pub fn reply(&self, rank: usize, round: Round) -> Vec<u8> {
        self.replies(round).swap_remove(rank)
    }

    pub fn replies(&self, round: Round) -> Vec<Vec<u8>> {
        let result = self.result(round);
        let reply = |(rank, &worker)| {
            let (source, destination) = (self.ports)(rank, round.slot);
            frames::udp(self.switch, worker, (destination, source), &result)
        };
        self.workers.iter().enumerate().map(reply).collect()
    }

    /// Every worker sends, and every worker must get the sum.
    #[track_caller]
    pub fn complete(&self, rig: &Rig, round: Round) {
        rig.exchange(&self.requests(round), &self.replies(round));
    }

    /// As [`UdpJob::complete`], with `disturbance` after rank 0's packet has been sent.
    #[track_caller]
    pub fn complete_despite(&self, rig: &Rig, round: Round, disturbance: impl FnOnce()) {
        let requests = self.requests(round);
        rig.send(&requests[0]);
        disturbance();
        rig.exchange(&requests[1..], &self.replies(round));
    }
}

/// A queue's message number `turn`. Sets alternate.
#[derive(Clone, Copy, Debug, Hash)]
pub struct Message {
    pub queue: usize,
    pub turn: u16,
}

#[derive(Clone, Copy)]
pub struct Shape {
    pub bytes: usize,
    /// The packets in a message.
    pub packets: usize,
    pub queues: usize,
    /// The PSN at which every queue pair starts, in both directions.
    pub first_psn: u32,
}

impl Default for Shape {
    fn default() -> Self {
        Self { bytes: 256, packets: 4, queues: 2, first_psn: 100 }
    }
}

pub struct RoceJob {
    pub switch: Station,
    pub workers: Vec<Station>,
    pub shape: Shape,
    /// Without an immediate, the exponents and the message id count as 0.
    pub sends_immediate: bool,
    /// The next PSNs, indexed by rank and queue.
    request_psns: Vec<Vec<u32>>,
    reply_psns: Vec<Vec<u32>>,
}

impl RoceJob {
    pub fn start(rig: &Rig, workers: usize, shape: Shape) -> Self {
        Self::register(&rig.daemon.controller(), rig.switch, rig.workers(0..workers), shape)
    }

    #[track_caller]
    pub fn register(
        controller: &Controller,
        switch: Station,
        workers: Vec<Station>,
        shape: Shape,
    ) -> Self {
        let psns = vec![shape.first_psn; shape.queues];
        for (rank, worker) in workers.iter().enumerate() {
            let request = RdmaSessionRequest {
                rkey: rkey(rank),
                message_size: (shape.bytes * shape.packets) as u32,
                qpns: (0..shape.queues).map(|queue| worker_qpn(rank, queue)).collect(),
                psns: psns.clone(),
                ..worker.rdma_session(rank, workers.len(), shape.bytes)
            };
            let response = controller.rdma_session(request).unwrap();
            assert_eq!(Station::from_numbers(response.mac, response.ipv4), switch);
            assert_eq!(response.rkey, rkey(rank));
            assert!(response.qpns.into_iter().eq((0..shape.queues).map(|q| switch_qpn(rank, q))));
            assert!(response.psns.into_iter().eq(0..shape.queues as u32));
        }
        let psns = vec![psns; workers.len()];
        let (request_psns, reply_psns) = (psns.clone(), psns);
        Self { switch, workers, shape, sends_immediate: true, request_psns, reply_psns }
    }

    fn data(&self, rank: usize, message: Message, packet: usize) -> Data {
        Data::of((self.workers[rank].ip, message, packet), self.shape.bytes)
    }

    /// A packet of a message, with an immediate if it is the last, and without its QPN and PSN.
    fn write(&self, message: Message, packet: usize, rkey: u32, data: Data) -> Write {
        let Data(values, [e0, e1]) = data;
        let (is_first, is_last) = (packet == 0, packet + 1 == self.shape.packets);
        let opcode = match (is_first, is_last) {
            (true, true) => Write::ONLY_IMMEDIATE,
            (true, false) => Write::FIRST,
            (false, false) => Write::MIDDLE,
            (false, true) => Write::LAST_IMMEDIATE,
        };
        let length = self.shape.bytes * self.shape.packets;
        let address = (1 << 44) + (message.queue * length) as u64;
        let [low, high] = message.turn.to_le_bytes();
        let immediate = [low, high, e0.cast_unsigned(), e1.cast_unsigned()];
        Write {
            opcode,
            reth: is_first.then_some((address, rkey, length as u32)),
            immediate: is_last.then_some(if self.sends_immediate { immediate } else { [0; 4] }),
            values,
            ..Write::default()
        }
    }

    /// A rank's message, with its next PSNs, for a test to change before it is framed.
    pub fn writes(&mut self, rank: usize, message: Message) -> Vec<Write> {
        let packets = self.shape.packets;
        let pool_index = (message.queue * packets * 2) as u32 | u32::from(message.turn % 2);
        let write = |packet| {
            let mut write =
                self.write(message, packet, pool_index, self.data(rank, message, packet));
            if !self.sends_immediate && write.immediate.take().is_some() {
                write.opcode -= 1;
            }
            let psn = take_psn(&mut self.request_psns[rank][message.queue]);
            Write { qpn: switch_qpn(rank, message.queue), psn, ..write }
        };
        (0..packets).map(write).collect()
    }

    pub fn frame(&self, rank: usize, write: &Write) -> Vec<u8> {
        frames::roce(self.workers[rank], self.switch, 0xc000, &write.to_bytes())
    }

    pub fn request(&mut self, rank: usize, message: Message) -> Vec<Vec<u8>> {
        self.writes(rank, message).iter().map(|write| self.frame(rank, write)).collect()
    }

    pub fn requests(&mut self, message: Message) -> Vec<Vec<u8>> {
        (0..self.workers.len()).flat_map(|rank| self.request(rank, message)).collect()
    }

    /// One packet of the result, as the next that the switch sends on that queue pair.
    pub fn reply_packet(&mut self, rank: usize, message: Message, packet: usize) -> Vec<u8> {
        let sum = Data::sum((0..self.workers.len()).map(|rank| self.data(rank, message, packet)));
        let psn = take_psn(&mut self.reply_psns[rank][message.queue]);
        let write = self.write(message, packet, rkey(rank), sum);
        let write = Write { qpn: worker_qpn(rank, message.queue), psn, ..write };
        frames::roce(self.switch, self.workers[rank], 0x8000 | rank as u16, &write.to_bytes())
    }

    pub fn reply(&mut self, rank: usize, message: Message) -> Vec<Vec<u8>> {
        (0..self.shape.packets).map(|packet| self.reply_packet(rank, message, packet)).collect()
    }

    pub fn replies(&mut self, message: Message) -> Vec<Vec<u8>> {
        (0..self.workers.len()).flat_map(|rank| self.reply(rank, message)).collect()
    }

    #[track_caller]
    pub fn complete(&mut self, rig: &Rig, message: Message) {
        rig.exchange(&self.requests(message), &self.replies(message));
    }
}

fn take_psn(psn: &mut u32) -> u32 {
    std::mem::replace(psn, *psn + 1)
}

fn rkey(rank: usize) -> u32 {
    0x1000 + rank as u32
}

fn worker_qpn(rank: usize, queue: usize) -> u32 {
    (0x100 + 3 * rank + queue) as u32
}

fn switch_qpn(rank: usize, queue: usize) -> u32 {
    (0x80_0000 | rank << 16 | queue) as u32
}
