//! Aggregation over UDP.

use swml_proto::UdpSessionRequest;
use swml_tests::{
    Station, Veth,
    frames::{self, SWITCHML_PORT},
};

use crate::{
    rig::{Backend, Plan, Rig},
    traffic::{Round, UdpJob},
};

test_on!(all:
    a_retransmission_adds_nothing_and_is_answered_alone,
    ports_belong_to_a_worker_and_a_slot,
    ranks_with_their_own_ports_share_an_address,
    every_payload_size_is_summed,
    size_code_0_takes_the_size_of_the_first_packet,
    jobs_of_1_to_128_workers_use_the_first_and_last_slot,
    ignored_header_bits_are_ignored,
    rank_0_replaces_the_job_and_clears_its_slots,
);
test_on!(veth: eight_default_windows_at_once_lose_nothing);
test_on!(raw: replies_follow_the_tag_and_the_next_hop, checksums_are_not_verified);

fn a_retransmission_adds_nothing_and_is_answered_alone(backend: Backend) {
    let rig = Rig::new(backend, "");
    let job = UdpJob::start(&rig, 3, 256);
    let [first, second, third] = [0, 1, 2].map(|turn| Round::nth(5, turn));
    job.complete_despite(&rig, first, || rig.send(&job.request(0, first)));
    rig.exchange(&[job.request(1, first)], &[job.reply(1, first)]);
    // The finished set still answers while the other one fills.
    job.complete_despite(&rig, second, || {
        rig.exchange(&[job.request(2, first)], &[job.reply(2, first)]);
    });
    job.complete(&rig, third);
    rig.expect_silence();
}

fn ports_belong_to_a_worker_and_a_slot(backend: Backend) {
    let rig = Rig::new(backend, "");
    let ports = |rank, slot| (4000 + 100 * rank as u16 + slot, SWITCHML_PORT + slot);
    let job = UdpJob { ports, ..UdpJob::start(&rig, 2, 256) };
    let rounds: Vec<_> = (0..16).map(|slot| Round::nth(slot, 0)).collect();
    // Rank 0's latest port is that of another slot by the time each result is sent.
    rounds.iter().for_each(|&round| rig.send(&job.request(0, round)));
    for round in rounds {
        rig.exchange(&[job.request(1, round)], &job.replies(round));
    }
}

fn ranks_with_their_own_ports_share_an_address(backend: Backend) {
    let rig = Rig::new(backend, "");
    let mut job = UdpJob::new(rig.switch, vec![rig.worker(0); 3], 256);
    job.ports = |rank, slot| (5000 + 2 * rank as u16 + slot, SWITCHML_PORT);
    for rank in 0..3 {
        let source_ports = [0, 1].map(|slot| (job.ports)(rank, slot).0.into()).to_vec();
        let request = UdpSessionRequest { source_ports, ..rig.worker(0).udp_session(rank, 3, 256) };
        rig.daemon.controller().udp_session(request).unwrap();
    }
    job.complete(&rig, Round::nth(0, 0));
    job.complete(&rig, Round::nth(1, 0));
}

fn every_payload_size_is_summed(backend: Backend) {
    let rig = Plan { veth: Veth { mtu: 4200, queues: 1 }, ..Plan::new(backend, "") }.build();
    let largest = rig.daemon.controller().describe().unwrap().max_udp_payload as usize;
    assert!(largest >= if backend.is_raw() { 1024 } else { 4096 });
    for bytes in (0..6).map(|code| 128 << code).take_while(|&bytes| bytes <= largest) {
        let job = UdpJob::start(&rig, 2, bytes);
        (0..3).for_each(|turn| job.complete(&rig, Round::nth(9, turn)));
    }
}

fn size_code_0_takes_the_size_of_the_first_packet(backend: Backend) {
    let rig = Rig::new(backend, "");
    let registered = UdpJob::start(&rig, 2, 128);
    let job = UdpJob { bytes: 1024, ..registered.clone() };
    let round = Round::nth(0, 0);
    job.complete_despite(&rig, round, || rig.send(&registered.request(1, round)));
}

fn jobs_of_1_to_128_workers_use_the_first_and_last_slot(backend: Backend) {
    let rig = Rig::new(backend, "");
    for workers in [1, 2, 33, 65, 128] {
        let job = UdpJob::start(&rig, workers, 256);
        for turn in 0..3 {
            job.complete(&rig, Round::nth(0, turn));
            job.complete(&rig, Round::nth(16383, turn));
        }
        let (last, round) = (workers - 1, Round::nth(16383, 2));
        rig.exchange(&[job.request(last, round)], &[job.reply(last, round)]);
    }
}

fn ignored_header_bits_are_ignored(backend: Backend) {
    let rig = Rig::new(backend, "");
    let job = UdpJob::start(&rig, 2, 256);
    let round = Round { slot: 3, set: 1, job_number: 0xa7, tsi: 0x0102_0304 };
    let mut payload = job.request_payload(1, round);
    payload[0] |= 0xf8;
    payload[6] |= 0x40;
    let odd = frames::udp(rig.worker(1), rig.switch, (4000, SWITCHML_PORT), &payload);
    rig.exchange(&[job.request(0, round), odd], &job.replies(round));
}

fn rank_0_replaces_the_job_and_clears_its_slots(backend: Backend) {
    let rig = Rig::new(backend, "");
    let old = UdpJob::start(&rig, 3, 256);
    let round = Round::nth(0, 0);
    rig.send(&old.request(1, Round { tsi: 99, ..round }));
    old.complete(&rig, Round::nth(1, 0));

    let new = UdpJob::start(&rig, 2, 256);
    new.complete_despite(&rig, round, || rig.send(&old.request(2, round)));
    new.complete(&rig, Round::nth(1, 0));
    rig.expect_silence();
}

fn eight_default_windows_at_once_lose_nothing(backend: Backend) {
    let rig = Rig::new(backend, "");
    let job = UdpJob::start(&rig, 8, 1024);
    for turn in 0..3 {
        let rounds = || (0..256).map(|slot| Round::nth(slot, turn));
        let window = |rank| rounds().map(|round| job.request(rank, round)).collect::<Vec<_>>();
        rig.while_paused(|| (0..8).for_each(|rank| rig.send_all(&window(rank))));
        rig.expect(&rounds().flat_map(|round| job.replies(round)).collect::<Vec<_>>());
    }
}

fn replies_follow_the_tag_and_the_next_hop(backend: Backend) {
    let rig = Rig::new(backend, "");
    let mut job = UdpJob::start(&rig, 4, 1024);
    job.workers[0].vlan = Some(5);
    job.workers[1].vlan = Some(0x6000 | 4094);
    job.workers[2].mac = Station::numbered(200).mac;
    job.complete(&rig, Round::nth(0, 0));
    job.workers[0].vlan = None;
    job.complete(&rig, Round::nth(0, 1));
}

fn checksums_are_not_verified(backend: Backend) {
    let rig = Rig::new(backend, "");
    let job = UdpJob::start(&rig, 2, 256);
    let round = Round::nth(0, 0);
    let mut requests = job.requests(round);
    requests[0][24] ^= 0x55;
    requests[1][40] ^= 0x55;
    rig.exchange(&requests, &job.replies(round));
}
