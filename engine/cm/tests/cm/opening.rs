//! REQ, REP and RTU, and the timers that cover their loss.

use swml_cm::{Departure, HALF_OPEN_LIFETIME, MAX_HALF_OPEN, QueuePair};
use swml_wire::cm::{self, Grant, Join, Mad, Message, Mra, PortSpace, Req, reason, subject};
use swml_wire::{Datagram, Ethernet, PayloadSize, Route, roce};

use crate::bench::*;

#[test]
fn req_rep_and_rtu_add_a_queue_pair_in_both_port_spaces() {
    for (space, transport) in [(PortSpace::Ib, Req::UC), (PortSpace::Tcp, Req::RC)] {
        let mut bench = Bench::new();
        let req = Req { service_id: space.service_id(JOB), transport, ..req(0, JOIN) };
        let rep = bench.connect(req);
        assert_eq!((rep.remote_id, rep.local_qpn), (req.local_id, 0x81_0003));
        assert_eq!(rep.local_id >> 16, u32::from(roce::CM_ID_PREFIX));
        let grant = Grant { packet_size: 1024, first_slot: 12, slots: 4 };
        assert_eq!(Grant::parse(&rep.private_data), Ok(grant));
        let queue_pair = QueuePair {
            job_port: JOB,
            join: JOIN,
            packet_size: PayloadSize::from_bytes(1024).unwrap(),
            ip: WORKER,
            mac: WORKER_MAC,
            qpn: 0x10,
            psn: 0x12_3456,
        };
        assert_eq!(bench.jobs.joined, [queue_pair]);
        assert_eq!(bench.cm.next_deadline(), None);
    }
}

#[test]
fn the_packet_size_is_the_one_that_the_nic_will_send() {
    // The path MTU's code, the private data's message and packet sizes, and the result.
    for (path_mtu, message_size, packet_size, expected) in
        [(1, 4096, 0, 256), (5, 128, 0, 128), (5, 4096, 512, 512)]
    {
        let join = Join { message_size, packet_size, ..JOIN };
        let rep = Bench::new().accepted(Req { path_mtu, ..req(0, join) });
        assert_eq!(Grant::parse(&rep.private_data).unwrap().packet_size, expected);
    }
}

#[test]
fn answers_and_later_messages_go_back_along_the_requests_path() {
    let mut bench = Bench::new();
    let route = Route { vlan: Some(0x6005), dscp: 26, ..route_from(WORKER) };
    let mut sent = bench.deliver(2, &route, &Mad::new(41, req(0, JOIN)));
    assert_eq!(mad(&sent[0].1).transaction, 41);
    sent.extend(bench.cm.tick(bench.cm.next_deadline().unwrap(), &mut bench.jobs));
    sent.extend(bench.cm.disconnect_all(bench.now, "stopping"));
    assert_eq!(sent.len(), 3);
    for (port, frame) in sent {
        let (link, ip) = (Ethernet::parse(&frame).unwrap(), Datagram::in_frame(&frame).unwrap());
        assert_eq!((port, link.vlan, ip.dscp()), (2, Some(0x6005), 26));
        assert_eq!((link.source, link.destination), (SWITCH_MAC, WORKER_MAC));
        assert_eq!((ip.source, ip.destination, ip.ports.destination), (SWITCH, WORKER, roce::PORT));
    }
}

#[test]
fn a_repeated_req_gets_the_same_rep_and_joins_once() {
    let mut bench = Bench::new();
    let rep = bench.accepted(req(0, JOIN));
    assert_eq!(bench.connect(req(0, JOIN)), rep);
    assert_eq!(bench.accepted(req(0, JOIN)), rep);
    assert_eq!((bench.jobs.joined.len(), bench.cm.next_deadline()), (1, None));
}

#[test]
fn a_rep_is_resent_until_its_own_rtu_arrives() {
    let mut bench = Bench::new();
    let rep = bench.accepted(req(0, JOIN));
    assert_eq!(bench.wait(4), []);
    bench.send(NEIGHBOUR, rtu(&rep));
    bench.send(WORKER, cm::Rtu { remote_id: 5, ..rtu(&rep) });
    assert_eq!(bench.wait(5), [rep.into(), rep.into()]);
    bench.send(WORKER, rtu(&rep));
    assert_eq!(bench.wait(1000), []);
    assert_eq!(bench.jobs.left, []);
}

#[test]
fn data_stands_in_for_a_lost_rtu() {
    let mut bench = Bench::new();
    let rep = bench.accepted(req(0, JOIN));
    assert_eq!(bench.wait(5), [rep.into()]);
    bench.jobs.has_data = true;
    assert_eq!(bench.wait(1000), []);
    assert_eq!(bench.jobs.left, []);
}

#[test]
fn an_mra_extends_the_wait_but_not_for_ever() {
    let mut bench = Bench::new();
    let rep = bench.accepted(req(0, JOIN));
    let (local_id, remote_id) = (rep.remote_id, rep.local_id);
    let mra = Mra { local_id, remote_id, subject: subject::REP, ..Mra::default() };
    bench.send(WORKER, Mra { service_timeout: 24, ..mra });
    assert_eq!(bench.wait(72), []);
    assert_eq!(bench.wait(2), [rep.into()]);

    bench.send(WORKER, Mra { service_timeout: 31, ..mra });
    assert_eq!(bench.wait(HALF_OPEN_LIFETIME.as_secs() - 75), []);
    assert!(matches!(bench.wait(1)[..], [Message::Rej(_)]));
    assert_eq!(bench.jobs.left, [(0x10, Departure::TimedOut)]);
}

#[test]
fn a_half_open_connection_times_out_and_is_forgotten() {
    let mut bench = Bench::new();
    let rep = bench.accepted(Req { max_cm_retries: 2, ..req(0, JOIN) });
    let sent = bench.wait(1000);
    let [Message::Rep(_), Message::Rep(_), Message::Rej(rej)] = sent[..] else {
        panic!("{sent:?}")
    };
    assert_eq!((rej.reason, &rej.info[..8]), (reason::TIMEOUT, &rep.local_guid.to_be_bytes()[..]));
    assert_eq!(bench.jobs.left, [(0x10, Departure::TimedOut)]);
    assert_eq!(bench.cm.next_deadline(), None);
}

#[test]
fn half_open_connections_are_limited_in_number() {
    let mut bench = Bench::new();
    let first = bench.accepted(req(0, JOIN));
    let limit = MAX_HALF_OPEN as u32;
    for number in 1..limit {
        bench.send((NEIGHBOUR.to_bits() + number).into(), req(0, JOIN));
    }
    assert_eq!(bench.rejected(WORKER, req(1, JOIN)).reason, reason::NO_RESOURCES);
    assert_eq!(bench.jobs.joined.len(), MAX_HALF_OPEN);
    assert_eq!(bench.connect(req(0, JOIN)), first);
    bench.accepted(req(1, JOIN));
}

#[test]
fn the_same_switch_qpn_in_two_jobs_does_not_look_stale_to_linux() {
    let mut bench = Bench::new();
    let one = bench.connect(req(0, JOIN));
    let other =
        bench.connect(Req { service_id: PortSpace::Ib.service_id(OTHER_JOB), ..req(1, JOIN) });
    assert_eq!(one.local_qpn, other.local_qpn);
    assert_ne!(one.local_guid, other.local_guid);
    assert_ne!(one.local_id, other.local_id);
}
