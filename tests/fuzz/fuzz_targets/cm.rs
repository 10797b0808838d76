//! Sequences of damaged CM messages, timers and resets into the Connection Manager.
//!
//! Only sound queue pairs may join, each leaves at most once, every answer is a valid message,
//! and the timers run out.
#![no_main]

use std::{
    net::Ipv4Addr,
    time::{Duration, Instant},
};

use arbitrary::Arbitrary;
use libfuzzer_sys::fuzz_target;
use swml_cm::{ConnectionManager, Departure, Jobs, QueuePair, Refusal, RefusalKind};
use swml_wire::{
    Datagram, MacAddr, PayloadSize, Route,
    cm::{Join, Mad, PortSpace, Req},
    icrc,
};

const MAC: MacAddr = MacAddr::from_u64(0x0200_0000_00fe);
const IP: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 254);
const PORT: u16 = 50099;
/// Where a MAD's attribute id and its message start in an untagged frame.
const ATTRIBUTE: usize = 78;
const MESSAGE: usize = 86;

#[derive(Arbitrary, Debug)]
enum Step {
    /// A good REQ, then damaged.
    Request {
        rank: bool,
        id: u8,
        job_id: bool,
        damage: Vec<(u16, u8)>,
        cut: Option<u16>,
    },
    /// Any message, with the ids and the QPN of a connection that may exist.
    Other {
        rank: bool,
        id: u8,
        serial: u8,
        attribute: u8,
        damage: Vec<(u8, u8)>,
    },
    Wait {
        milliseconds: u16,
    },
    Reset,
    Fill,
}

fn request(rank: bool, id: u8, job_id: bool) -> Vec<u8> {
    let join = Join {
        job_id: job_id.into(),
        rank: rank.into(),
        workers: 2,
        queues: 4,
        message_size: 4096,
        ..Join::default()
    };
    let req = Req {
        local_id: id.into(),
        local_qpn: id.into(),
        service_id: PortSpace::Ib.service_id(PORT),
        transport: Req::UC,
        partition: 0xffff,
        path_mtu: 3,
        max_cm_retries: 2,
        private_data: join.to_bytes(),
        ..Req::default()
    };
    let route = Route {
        source_mac: MacAddr::from_u64(2),
        destination_mac: MAC,
        vlan: None,
        source_ip: Ipv4Addr::new(198, 18, 0, rank.into()),
        destination_ip: IP,
        dscp: 0,
    };
    Mad::new(1, req).to_frame(&route, 1, 0)
}

#[derive(Default)]
struct Registry {
    joined: Vec<QueuePair>,
    is_full: bool,
}

impl Jobs for Registry {
    fn admit(&self, peer: Ipv4Addr) -> Result<(), String> {
        if peer.octets()[0] == 198 { Ok(()) } else { Err("é".repeat(200)) }
    }

    fn largest_payload(&self, job_port: u16) -> Option<PayloadSize> {
        let packet_size = PayloadSize::from_bytes(1024)?;
        (job_port == PORT).then_some(packet_size)
    }

    fn join(&mut self, queue_pair: &QueuePair) -> Result<u32, Refusal> {
        let Join { rank, workers, queue, queues, job_id, .. } = queue_pair.join;
        let packets = queue_pair.packets_per_message();
        assert!(rank < workers && workers <= 128 && queue < queues);
        assert!(packets.is_power_of_two() && packets * u32::from(queues) <= 16384);
        if self.is_full {
            return Err(Refusal::new(RefusalKind::Full, "full"));
        }
        self.joined.retain(|earlier| earlier.join.job_id == job_id);
        self.joined.push(*queue_pair);
        Ok(0x80_0000)
    }

    fn leave(&mut self, queue_pair: &QueuePair, _: Departure) {
        let at = self.joined.iter().position(|joined| joined == queue_pair);
        self.joined.remove(at.expect("a queue pair left a job that it was not in"));
    }

    fn has_carried_data(&mut self, queue_pair: &QueuePair) -> bool {
        queue_pair.qpn % 2 == 1
    }

    fn refused(&mut self, _: Ipv4Addr, refusal: &Refusal) {
        assert!(!refusal.text.is_empty());
    }
}

fuzz_target!(|steps: Vec<Step>| {
    let (mut manager, mut jobs) = (ConnectionManager::new(MAC, IP, 0), Registry::default());
    let (mut now, mut sent) = (Instant::now(), Vec::new());
    for step in steps {
        let frame = match step {
            Step::Request { rank, id, job_id, damage, cut } => {
                let mut frame = request(rank, id % 4, job_id);
                let len = frame.len();
                damage.into_iter().for_each(|(at, value)| frame[usize::from(at) % len] = value);
                frame.truncate(cut.map_or(len, usize::from));
                frame
            }
            Step::Other { rank, id, serial, attribute, damage } => {
                let mut frame = request(rank, 0, false);
                frame[ATTRIBUTE + 1] = 0x10 + attribute % 12;
                let message = &mut frame[MESSAGE..];
                message.fill(0);
                message[..9].copy_from_slice(&[0, 0, 0, id % 4, b'S', b'W', 0, serial % 8, 0x80]);
                damage.into_iter().for_each(|(at, value)| message[usize::from(at) % 232] = value);
                frame
            }
            Step::Wait { milliseconds } => {
                now += Duration::from_millis(milliseconds.into());
                sent.extend(manager.tick(now, &mut jobs));
                continue;
            }
            Step::Reset => {
                sent.extend(manager.disconnect_job(now, PORT, "reset"));
                jobs.joined.clear();
                continue;
            }
            Step::Fill => {
                jobs.is_full ^= true;
                continue;
            }
        };
        sent.extend(manager.receive(now, 0, &frame, &mut jobs).into_iter().flatten());
    }

    let give_up = now + Duration::from_secs(3600);
    while let Some(deadline) = manager.next_deadline() {
        assert!(deadline < give_up, "a connection lingers");
        sent.extend(manager.tick(deadline, &mut jobs));
    }
    for (_, frame) in sent {
        let datagram = Datagram::in_frame(&frame).unwrap();
        assert!(icrc::is_valid(datagram.packet) && Mad::parse(datagram.payload).is_ok());
    }
});
