//! DSCP and ECN, as needed behind an Ethernet switch that has traffic classes and marks packets.

use swml_tests::{
    Station,
    frames::{self, Datagram},
    has_program, tshark, wait_until,
};

use crate::{
    rig::{Backend, Plan, Rig},
    traffic::{Message, RoceJob, Round, Shape, UdpJob},
};

test_on!(raw:
    udp_replies_have_the_dscp_of_their_workers_requests,
    roce_replies_have_the_dscp_of_their_workers_requests,
    a_marked_packet_gets_a_cnp,
);
test_on!(kernel: a_nics_cnp_is_no_drop);

const ECT: u8 = 0b10;
const CE: u8 = 0b11;
const ONE_PACKET: Shape = Shape { bytes: 256, packets: 1, queues: 2, first_psn: 100 };

/// The next `count` UDP frames, sorted by their bytes and so by their workers.
fn receive(rig: &Rig, count: usize) -> Vec<Vec<u8>> {
    let arrivals = std::iter::repeat_with(|| rig.peer().receive());
    let mut frames: Vec<_> =
        arrivals.filter(|frame| Datagram::parse(frame).is_some()).take(count).collect();
    frames.sort();
    frames
}

/// Gives each rank's frame that rank's DSCP.
fn with_dscps(frames: Vec<Vec<u8>>, dscps: [u8; 2], ecn: u8) -> Vec<Vec<u8>> {
    frames.iter().zip(dscps).map(|(frame, dscp)| frames::with_tos(frame, dscp, ecn)).collect()
}

const DSCPS: [[u8; 2]; 4] = [[26, 0], [26, 0], [0, 63], [26, 0]];

fn udp_replies_have_the_dscp_of_their_workers_requests(backend: Backend) {
    let rig = Rig::new(backend, "");
    let job = UdpJob::new(rig.switch, rig.workers(0..2), 256).register(&rig.daemon.controller());
    for (turn, dscps) in (0..).zip(DSCPS) {
        let round = Round::nth(0, turn);
        // UDP has no CNP, and its replies do not claim ECN.
        rig.send_all(&with_dscps(job.requests(round), dscps, if turn == 1 { CE } else { 0 }));
        assert_eq!(receive(&rig, 2), with_dscps(job.replies(round), dscps, 0));
    }
}

fn roce_replies_have_the_dscp_of_their_workers_requests(backend: Backend) {
    let rig = Rig::new(backend, "");
    let mut job = RoceJob::start(&rig, 2, ONE_PACKET);
    for (turn, dscps) in (0..).zip(DSCPS) {
        let message = Message { queue: 1, turn };
        rig.send_all(&with_dscps(job.requests(message), dscps, ECT));
        assert_eq!(receive(&rig, 2), with_dscps(job.replies(message), dscps, ECT));
    }
    assert_eq!(rig.daemon.admin("show workers")[0]["dscp"], 26);
}

fn a_marked_packet_gets_a_cnp(backend: Backend) {
    let rig = Rig::new(backend, "");
    let mut job = RoceJob::start(&rig, 2, ONE_PACKET);
    job.workers[1].vlan = Some(0x6005);
    job.complete(&rig, Message { queue: 1, turn: 0 });

    let message = Message { queue: 1, turn: 1 };
    rig.send(&frames::with_tos(&job.request(1, message)[0], 0, CE));
    let sent = receive(&rig, 1);
    let worker = Station { vlan: Some(0xc005), ..job.workers[1] };
    assert_eq!(sent, [frames::cnp(rig.switch, worker, 0x8001, 0x104)]);
    // The marked packet has been summed like any other.
    rig.exchange(&job.request(0, message), &job.replies(message));

    let workers = rig.daemon.admin("show workers");
    for (rank, key) in [(0, "ce_marked"), (0, "cnps_sent"), (1, "ce_marked"), (1, "cnps_sent")] {
        assert_eq!(workers[rank][key], rank, "{key}");
    }
    if has_program("tshark") {
        let summary = &tshark::decode(&sent)[0];
        // Wireshark 4.0 has no name for the opcode, in a ConnectX's CNP either.
        assert!(summary.contains("QP=0x000104"), "{summary}");
    }
}

fn a_nics_cnp_is_no_drop(backend: Backend) {
    for shares_address in [false, true] {
        let rig = Plan { shares_address, ..Plan::new(backend, "") }.build();
        let mut job = RoceJob::start(&rig, 2, ONE_PACKET);
        // The last two are for a queue pair and from a worker that the switch no longer has.
        for (sender, qpn) in [(1, 0x81_0001), (1, 0x85_0009), (7, 0x81_0001)] {
            rig.send(&frames::cnp(rig.worker(sender), rig.switch, 0, qpn));
        }
        let status = || rig.daemon.admin("top");
        wait_until("the CNPs", || status()["handled"]["congestion_notification"] == 3);
        let status = status();
        assert_eq!(status["workers"][1]["cnps_received"], 1);
        assert_eq!(status["workers"][1]["rx_packets"], 0);
        assert_eq!(status["ports"][0]["rx_discards"], 0);
        job.complete(&rig, Message { queue: 1, turn: 0 });
    }
}
