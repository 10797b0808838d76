//! How a connection ends, from either side.

use swml_cm::{Departure, Refusal, RefusalKind};
use swml_wire::cm::{self, Apr, Drep, Dreq, Join, Lap, Message, PortSpace, Rej, Req, reason};

use crate::bench::*;

fn in_other_job(number: u32) -> Req {
    Req { service_id: PortSpace::Ib.service_id(OTHER_JOB), ..req(number, JOIN) }
}

#[test]
fn a_dreq_gets_a_drep_every_time_and_removes_the_queue_pair_once() {
    let mut bench = Bench::new();
    let rep = bench.connect(req(0, JOIN));
    let drep = Drep { local_id: rep.local_id, remote_id: rep.remote_id, ..Drep::default() };
    for pause in [0, 1, 1000] {
        assert_eq!(bench.wait(pause), []);
        assert_eq!(bench.send(WORKER, dreq(&rep)), [drep.into()]);
        assert_eq!(bench.jobs.left, [(0x10, Departure::Disconnected)]);
    }
}

#[test]
fn a_rej_frees_the_connection_even_without_our_id() {
    for knows_our_id in [true, false] {
        let mut bench = Bench::new();
        let rep = bench.accepted(req(0, JOIN));
        let remote_id = if knows_our_id { rep.local_id } else { 0 };
        let rej = Rej { local_id: rep.remote_id, remote_id, ..Rej::default() };
        assert_eq!(bench.send(WORKER, rej), []);
        assert_eq!(bench.jobs.left, [(0x10, Departure::Rejected)]);
        assert_eq!(bench.wait(1000), []);
    }
}

#[test]
fn only_the_connections_own_peer_can_end_it() {
    let mut bench = Bench::new();
    let rep = bench.connect(req(0, JOIN));
    let rej = Rej { local_id: rep.remote_id, remote_id: rep.local_id, ..Rej::default() };
    bench.send(NEIGHBOUR, dreq(&rep));
    bench.send(NEIGHBOUR, rej);
    bench.send(NEIGHBOUR, req(0, JOIN));
    bench.send(WORKER, Rej { remote_id: 5, ..rej });
    bench.send(WORKER, Dreq { remote_id: 5, ..dreq(&rep) });
    assert_eq!(bench.send(WORKER, Dreq { remote_qpn: 5, ..dreq(&rep) }), []);
    assert_eq!(bench.jobs.left, []);
}

#[test]
fn a_late_copy_of_a_req_does_not_reopen_its_connection() {
    let mut bench = Bench::new();
    let rep = bench.connect(req(0, JOIN));
    bench.send(WORKER, dreq(&rep));
    bench.send(WORKER, rtu(&rep));
    assert_eq!(bench.rejected(WORKER, req(0, JOIN)).reason, reason::STALE_CONNECTION);
    assert_eq!(bench.jobs.joined.len(), 1);
}

#[test]
fn a_restarted_worker_may_reuse_a_qpn_or_a_communication_id() {
    let first = req(0, JOIN);
    for second in [Req { local_id: 5, ..first }, Req { local_qpn: 5, ..first }] {
        let mut bench = Bench::new();
        let old = bench.connect(first);
        bench.connect(second);
        bench.send(WORKER, dreq(&old));
        assert_eq!(bench.jobs.left, [(0x10, Departure::Superseded)]);
        assert_eq!(bench.jobs.joined.len(), 2);
    }
}

#[test]
fn resetting_a_job_sends_its_workers_a_dreq_until_they_answer() {
    let mut bench = Bench::new();
    let rep = bench.connect(req(0, JOIN));
    bench.connect(in_other_job(1));
    let (local_id, remote_id) = (rep.local_id, rep.remote_id);
    let dreq = Dreq { local_id, remote_id, remote_qpn: 0x10, private_data: cm::text("reset") };
    assert_eq!(messages(bench.cm.disconnect_job(bench.now, JOB, "reset")), [dreq.into()]);
    assert_eq!(bench.wait(5), [dreq.into()]);
    bench.send(WORKER, Drep { local_id: remote_id, remote_id: local_id, ..Drep::default() });
    assert_eq!(bench.wait(1000), []);
    assert_eq!(bench.jobs.left, []);
}

#[test]
fn stopping_sends_every_worker_a_dreq_a_bounded_number_of_times() {
    let mut bench = Bench::new();
    bench.connect(req(0, JOIN));
    bench.accepted(in_other_job(1));
    let sent = messages(bench.cm.disconnect_all(bench.now, "stopping"));
    assert!(matches!(sent[..], [Message::Dreq(_), Message::Dreq(_)]));
    assert_eq!(bench.wait(1000).len(), 2 * 15);
    assert_eq!(bench.cm.next_deadline(), None);
}

#[test]
fn a_new_job_id_ends_the_earlier_launch_only_if_it_is_accepted() {
    let mut bench = Bench::new();
    let old = bench.connect(req(0, JOIN));
    bench.connect(in_other_job(1));
    let next = Join { job_id: 8, ..JOIN };
    bench.jobs.next_refusal = Some(Refusal::new(RefusalKind::Invalid, "no"));
    bench.rejected(WORKER, req(2, next));

    let sent = bench.send(WORKER, req(3, next));
    let [Message::Dreq(ours), Message::Rep(_)] = sent[..] else { panic!("{sent:?}") };
    assert_eq!(ours.local_id, old.local_id);
    assert_eq!(cm::read_text(&ours.private_data), "job id 8 has replaced this job");
    // The old worker's own DREQ must not take the new launch's queue pair out.
    bench.send(WORKER, dreq(&old));
    assert_eq!(bench.jobs.left, []);
}

#[test]
fn a_lap_gets_an_apr() {
    let mut bench = Bench::new();
    let rep = bench.connect(req(0, JOIN));
    let lap = Lap { local_id: rep.remote_id, remote_id: rep.local_id, ..Lap::default() };
    for (peer, status) in [(WORKER, Apr::UNSUPPORTED), (NEIGHBOUR, Apr::INVALID_ID)] {
        let [Message::Apr(apr)] = bench.send(peer, lap)[..] else { panic!("no APR") };
        assert_eq!(
            (apr.local_id, apr.remote_id, apr.status),
            (lap.remote_id, lap.local_id, status)
        );
    }
}
