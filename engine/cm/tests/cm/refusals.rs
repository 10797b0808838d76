//! Requests that are refused, and the reason that each is given.

use swml_cm::{Refusal, RefusalKind};
use swml_wire::cm::reason::*;
use swml_wire::cm::{Join, Limits, Mad, Message, PortSpace, Req, SidrRep, SidrReq, read_text};

use crate::bench::*;

#[test]
fn a_bad_req_gets_the_right_reason_and_whole_readable_text() {
    let good = req(0, JOIN);
    let mut newer = good;
    newer.private_data[4] = 2;
    let cases = [
        (Req { service_id: PortSpace::Ib.service_id(9), ..good }, INVALID_SERVICE_ID, "port 9"),
        (Req { service_id: 1 << 60, ..good }, INVALID_SERVICE_ID, "not a librdmacm port"),
        (Req { transport: Req::RC, ..good }, INVALID_TRANSPORT, "IBV_QPT_UC"),
        (Req { partition: 0x8001, ..good }, CONSUMER, "0x8001"),
        (Req { path_mtu: 0, ..good }, INVALID_MTU, "code 0"),
        (Req { path_mtu: 5, ..good }, INVALID_MTU, "4096 B do not fit"),
        (Req { private_data: [0; 56], ..good }, CONSUMER, "docs/tofino/roce.md"),
        (newer, CONSUMER, "version 2"),
        (req(0, Join { message_size: 3072, ..JOIN }), CONSUMER, "power-of-two number of packets"),
        (req(0, Join { message_size: 0, ..JOIN }), CONSUMER, "0 B"),
        (req(0, Join { packet_size: 2048, ..JOIN }), CONSUMER, "from 128 to 1024"),
        (req(0, Join { rank: 2, ..JOIN }), CONSUMER, "rank 2"),
        (req(0, Join { queue: 4, ..JOIN }), CONSUMER, "queue index 4"),
        (req(0, Join { workers: 129, ..JOIN }), NO_RESOURCES, "129 workers"),
        (req(0, Join { queues: 4097, ..JOIN }), NO_RESOURCES, "16384 slots"),
        (req(0, Join { queues: 2048, message_size: 1 << 31, ..JOIN }), NO_RESOURCES, "slots"),
    ];
    for (req, reason, words) in cases {
        let mut bench = Bench::new();
        let rej = bench.rejected(WORKER, req);
        let text = read_text(&rej.private_data);
        assert_eq!((rej.remote_id, rej.reason), (req.local_id, reason), "{text}");
        assert!(text.contains(words), "{text}");
        assert_eq!(bench.jobs.refusals[0].text, text);
        assert_eq!((bench.jobs.joined.len(), bench.cm.next_deadline()), (0, None));
    }
}

#[test]
fn a_rej_names_the_mtu_or_class_version_that_would_do() {
    let mut bench = Bench::new();
    let rej = bench.rejected(WORKER, Req { path_mtu: 5, ..req(0, JOIN) });
    assert_eq!((rej.info_len, rej.info[0]), (1, 0x30));

    let old = Mad { class_version: 1, ..Mad::new(1, req(0, JOIN)) };
    let sent = messages(bench.deliver(0, &route_from(WORKER), &old));
    let [Message::Rej(rej)] = sent[..] else { panic!("{sent:?}") };
    assert_eq!((rej.reason, rej.info[0]), (INVALID_CLASS_VERSION, 2));
}

#[test]
fn the_controllers_refusals_reach_the_worker() {
    let mut bench = Bench::new();
    assert_eq!(read_text(&bench.rejected(STRANGER, req(0, JOIN)).private_data), "not in --allow");
    bench.jobs.next_refusal = Some(Refusal::new(RefusalKind::Invalid, "rank 1 is taken"));
    assert_eq!(read_text(&bench.rejected(WORKER, req(0, JOIN)).private_data), "rank 1 is taken");
    assert_eq!((bench.jobs.joined.len(), bench.cm.next_deadline()), (0, None));
}

#[test]
fn a_sidr_req_gets_the_limits_or_the_reason_why_not() {
    let ask = |peer, port| {
        let service_id = PortSpace::Udp.service_id(port);
        let sent =
            Bench::new().send(peer, SidrReq { request_id: 6, service_id, ..SidrReq::default() });
        let [Message::SidrRep(answer)] = sent[..] else { panic!("{sent:?}") };
        assert_eq!((answer.request_id, answer.service_id), (6, service_id));
        answer
    };
    let answer = ask(WORKER, JOB);
    let limits = Limits { packet_size: 1024, workers: 128, slots: 16384 };
    assert_eq!((answer.status, Limits::parse(&answer.private_data)), (SidrRep::VALID, Ok(limits)));
    assert_eq!(ask(WORKER, 9).status, SidrRep::UNSUPPORTED);
    let answer = ask(STRANGER, JOB);
    assert_eq!(answer.status, SidrRep::REJECTED);
    assert_eq!(read_text(&answer.private_data), "not in --allow");
}
