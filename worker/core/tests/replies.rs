//! Which replies the protocol accepts. With one rank a sum is its input, so requests serve as
//! replies.

use std::{net::Ipv4Addr, time::Duration};

use swml_wire::{
    Datagram, HeaderTemplate, MacAddr, PayloadSize, Route, Transport, UdpPorts,
    roce::{self, Bth, Reth, Write},
};
use swml_worker_core::tofino::{
    Exchange, Plan, Values,
    roce::{Connection, Queues, Registration},
    udp,
};

const START: Duration = Duration::ZERO;
const SECOND: Duration = Duration::from_secs(1);

fn begin(channels: usize, packets_per_message: usize, values: &Values) -> Exchange {
    let plan = Plan { workers: 1, payload: PayloadSize::MIN, channels, packets_per_message };
    let mut exchange = Exchange::new(plan, SECOND * 60);
    exchange.begin(values, START);
    exchange
}

fn datagrams(exchange: &mut Exchange, values: &Values) -> Vec<Vec<u8>> {
    let mut all = Vec::new();
    while let Some(request) = exchange.next_request(values, START) {
        let mut datagram = vec![0; udp::datagram_len(PayloadSize::MIN)];
        udp::write(exchange, &request, values, &mut datagram);
        all.push(datagram);
    }
    all
}

#[test]
fn a_udp_reply_counts_once_and_only_if_every_field_matches() {
    let values = &mut Values::Integers(&mut [5; 64]);
    let mut exchange = begin(2, 1, values);
    let sent = datagrams(&mut exchange, values);

    // These change the size code, the job number, the tsi, the set, and the slot in two ways.
    for (at, bit) in [(0, 1), (1, 1), (5, 1), (6, 0x80), (7, 1), (7, 2)] {
        let mut other = sent[0].clone();
        other[at] ^= bit;
        udp::read(&mut exchange, &other, values, START).unwrap();
    }
    for reply in [&sent[0][..137], &sent[0][..3], &sent[1], &sent[1]] {
        udp::read(&mut exchange, reply, values, START).unwrap();
    }
    assert_eq!((exchange.is_done(), exchange.statistics().ignored_replies), (false, 9));
    udp::read(&mut exchange, &sent[0], values, START).unwrap();
    assert!(exchange.is_done());
}

#[test]
fn only_an_overtaken_request_is_sent_again_early() {
    let values = &mut Values::Integers(&mut [5; 96]);
    let mut exchange = begin(3, 1, values);
    let sent = datagrams(&mut exchange, values);
    udp::read(&mut exchange, &sent[1], values, START).unwrap();
    exchange.tick(Duration::from_millis(2)).unwrap();
    assert_eq!(datagrams(&mut exchange, values), sent[..1]);
}

#[test]
fn silence_sends_the_oldest_request_again_and_the_rest_once_that_is_answered() {
    let values = &mut Values::Integers(&mut [5; 128]);
    let mut exchange = begin(4, 1, values);
    let sent = datagrams(&mut exchange, values);
    exchange.tick(SECOND).unwrap();
    assert_eq!(datagrams(&mut exchange, values), sent[..1]);
    udp::read(&mut exchange, &sent[0], values, SECOND).unwrap();
    exchange.tick(SECOND + Duration::from_millis(2)).unwrap();
    assert_eq!(datagrams(&mut exchange, values), sent[1..]);
}

#[test]
fn a_reply_with_another_check_byte_that_is_256_calls_late_is_ignored() {
    let values = &mut Values::Integers(&mut [5; 32]);
    let mut exchange = begin(1, 1, values);
    let mut replies: Vec<Vec<u8>> = Vec::new();
    for call in 0..300_usize {
        replies.extend(datagrams(&mut exchange, values));
        if let Some(late) = call.checked_sub(256).filter(|&late| replies[late] != replies[call]) {
            udp::read(&mut exchange, &replies[late], values, START).unwrap();
            assert!(!exchange.is_done());
        }
        udp::read(&mut exchange, &replies[call], values, START).unwrap();
        exchange.begin(values, START);
    }
}

fn route(source: u8, destination: u8) -> Route {
    Route {
        source_mac: MacAddr::from_u64(source.into()),
        destination_mac: MacAddr::from_u64(destination.into()),
        vlan: None,
        source_ip: Ipv4Addr::new(198, 18, 0, source),
        destination_ip: Ipv4Addr::new(198, 18, 0, destination),
        dscp: 0,
    }
}

fn one_queue_pair(exchange: &Exchange) -> (Registration, Queues) {
    let own = Registration::new(0, 77, 0);
    let peer = Connection { qpn: 0x80_0000, psn: 0, partition: 0xffff };
    (own, Queues::new(exchange.plan(), route(1, 254), own, [peer].into_iter()))
}

fn roce_reply(request: &[u8], own: Registration, psn: u32) -> Vec<u8> {
    let request = Datagram::in_frame(request).unwrap();
    let (bth, body) = Bth::parse(request.payload).unwrap();
    let (mut write, sums) = Write::parse(bth.opcode, body).unwrap();
    write.reth = write.reth.map(|reth| Reth { rkey: own.rkey, ..reth });
    let mut payload = request.payload.to_vec();
    write.write(own.first_qpn, psn, &mut payload).copy_from_slice(sums);
    let mut frame =
        HeaderTemplate::new(&route(254, 1), Transport::Roce).wrap(request.ports, &payload);
    swml_wire::icrc::seal(&mut frame[14..]);
    frame
}

#[test]
fn a_resend_that_crosses_a_broadcast_does_not_shuffle_a_roce_message() {
    let input: Vec<i32> = (0..128).collect();
    let mut sums = input.clone();
    let values = &mut Values::Integers(&mut sums);
    let mut exchange = begin(1, 4, values);
    let (own, mut queues) = one_queue_pair(&exchange);

    // Nothing comes back at first, and then the probe's answer. Next comes an order that a Tofino can
    // produce, then the right one.
    let mut psns = 0..;
    for (turn, order) in (1..).zip([&[][..], &[0], &[0, 2, 1, 3], &[0, 1, 2, 3]]) {
        let mut sent = Vec::new();
        let request = exchange.next_request(values, START).expect("the message is sent again");
        queues.write(&exchange, &request, values, &mut |frame| sent.push(frame.to_vec()));
        for (&packet, psn) in order.iter().zip(&mut psns) {
            queues
                .read(&mut exchange, &roce_reply(&sent[packet], own, psn), values, START)
                .unwrap();
        }
        exchange.tick(SECOND * turn).unwrap();
    }
    assert!(exchange.is_done());
    assert_eq!(sums, input);
}

#[test]
fn a_cnp_in_the_middle_of_a_message_changes_nothing() {
    let values = &mut Values::Integers(&mut [5; 64]);
    let mut exchange = begin(1, 2, values);
    let (own, mut queues) = one_queue_pair(&exchange);
    let mut sent = Vec::new();
    let request = exchange.next_request(values, START).unwrap();
    queues.write(&exchange, &request, values, &mut |frame| sent.push(frame.to_vec()));

    let ports = UdpPorts { source: 0x8000, destination: roce::PORT };
    let mut cnp = HeaderTemplate::new(&route(254, 1), Transport::Roce)
        .wrap(ports, &roce::cnp::to(own.first_qpn));
    swml_wire::icrc::seal(&mut cnp[14..]);
    for frame in [roce_reply(&sent[0], own, 0), cnp, roce_reply(&sent[1], own, 1)] {
        queues.read(&mut exchange, &frame, values, START).unwrap();
    }
    assert_eq!((exchange.is_done(), exchange.statistics().ignored_replies), (true, 0));
}
