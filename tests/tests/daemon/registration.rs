//! Who may join a job. A refusal says what to change, and leaves the running job alone.

use std::{fmt::Debug, net::Ipv4Addr};

use swml_proto::{DEFAULT_PORT, RdmaSessionRequest, UdpSessionRequest};
use swml_tests::{Controller, Lan, Station, require_root};
use tonic::{Code, Status};

use crate::{
    rig::{Backend, Rig},
    traffic::{Message, RoceJob, Round, Shape, UdpJob},
};

#[track_caller]
pub fn assert_refused<T: Debug>(outcome: Result<T, Status>, phrases: &[&str]) {
    let status = outcome.expect_err("the request should have been refused");
    assert!(!matches!(status.code(), Code::Unknown | Code::Internal), "{status:?}");
    for phrase in phrases {
        assert!(status.message().contains(phrase), "no {phrase:?} in {:?}", status.message());
    }
}

#[test]
fn invalid_udp_requests_leave_the_job_alone() {
    let rig = Rig::new(Backend::Loopback, "");
    let job = UdpJob::start(&rig, 2, 256);
    let controller = rig.daemon.controller();
    let refuse =
        |request, phrases: &[&str]| assert_refused(controller.udp_session(request), phrases);
    let valid = |rank| rig.worker(rank).udp_session(rank, 2, 256);
    job.complete_despite(&rig, Round::default(), || {
        // Each would replace the job, were it let through.
        refuse(UdpSessionRequest { num_workers: 0, ..valid(0) }, &["workers"]);
        refuse(UdpSessionRequest { num_workers: 129, ..valid(0) }, &["129", "128"]);
        refuse(UdpSessionRequest { packet_size: 6, ..valid(0) }, &["size", "6"]);
        refuse(UdpSessionRequest { packet_size: -1, ..valid(0) }, &["size"]);
        refuse(UdpSessionRequest { ipv4: 0, ..valid(0) }, &["0.0.0.0"]);
        refuse(UdpSessionRequest { source_ports: vec![65536], ..valid(0) }, &["port"]);
        assert_refused(controller.rdma_session(rig.worker(0).rdma_session(0, 2, 256)), &["udp"]);

        refuse(UdpSessionRequest { rank: 2, ..valid(1) }, &["rank", "2"]);
        refuse(UdpSessionRequest { rank: 256, ..valid(1) }, &["rank", "256"]);
        refuse(UdpSessionRequest { num_workers: 3, ..valid(1) }, &["3", "2"]);
        refuse(UdpSessionRequest { packet_size: 3, ..valid(1) }, &["1024", "256"]);
        refuse(rig.worker(5).udp_session(1, 2, 256), &["rank 1", &rig.worker(1).ip.to_string()]);
    });
}

#[test]
fn a_second_rank_on_one_address_needs_ports_of_its_own() {
    let rig = Rig::new(Backend::Loopback, "");
    let (controller, host) = (rig.daemon.controller(), rig.worker(0));
    for (first, second) in [(vec![], vec![]), (vec![], vec![5]), (vec![4, 5], vec![5, 6])] {
        let request = |rank, source_ports| UdpSessionRequest {
            source_ports,
            ..host.udp_session(rank, 2, 256)
        };
        controller.udp_session(request(0, first)).unwrap();
        assert_refused(controller.udp_session(request(1, second)), &[&host.ip.to_string()]);
    }
}

#[test]
fn rank_0_comes_first() {
    let rig = Rig::new(Backend::Loopback, "");
    let request = rig.worker(1).udp_session(1, 2, 256);
    assert_refused(rig.daemon.controller().udp_session(request), &["rank 0"]);
}

#[test]
fn invalid_rdma_requests_leave_the_job_alone() {
    require_root!();
    let rig = Rig::new(Backend::AfXdp, "");
    let mut job = RoceJob::start(&rig, 2, Shape { packets: 1, queues: 1, ..Shape::default() });
    let message = Message { queue: 0, turn: 0 };
    rig.send_all(&job.request(0, message));

    let controller = rig.daemon.controller();
    let refuse =
        |request, phrases: &[&str]| assert_refused(controller.rdma_session(request), phrases);
    let valid = |rank| rig.worker(rank).rdma_session(rank, 2, 256);
    let queues = |count| RdmaSessionRequest {
        qpns: (2..count + 2).collect(),
        psns: (0..count).collect(),
        ..valid(0)
    };
    for message_size in [0, 128, 300, 768] {
        refuse(RdmaSessionRequest { message_size, ..valid(0) }, &["message", "power"]);
    }
    refuse(RdmaSessionRequest { psns: vec![1, 2], ..valid(0) }, &["QPN", "PSN"]);
    refuse(queues(0), &["queue pair"]);
    refuse(queues(16385), &["16384"]);
    refuse(RdmaSessionRequest { message_size: 1024, ..queues(4097) }, &["16384"]);
    refuse(RdmaSessionRequest { message_size: 1 << 31, ..valid(0) }, &["16384"]);
    refuse(RdmaSessionRequest { ipv4: 0, ..valid(0) }, &["0.0.0.0", "GID"]);
    refuse(RdmaSessionRequest { num_workers: 129, ..valid(0) }, &["128"]);
    refuse(rig.worker(0).rdma_session(0, 2, 2048), &["MTU"]);
    assert_refused(controller.udp_session(rig.worker(0).udp_session(0, 2, 2048)), &["MTU"]);

    refuse(RdmaSessionRequest { rank: 2, ..valid(1) }, &["rank", "2"]);
    refuse(RdmaSessionRequest { num_workers: 3, ..valid(1) }, &["3", "2"]);
    refuse(RdmaSessionRequest { message_size: 512, ..valid(1) }, &["message size"]);
    assert_refused(controller.udp_session(rig.worker(1).udp_session(1, 2, 256)), &["RoCE"]);

    rig.exchange(&job.request(1, message), &job.replies(message));
}

#[test]
fn an_oversized_request_is_refused() {
    let rig = Rig::new(Backend::Loopback, "");
    let job = UdpJob::start(&rig, 2, 256);
    job.complete_despite(&rig, Round::default(), || {
        let source_ports = vec![u32::MAX; 1 << 20];
        let request = UdpSessionRequest { source_ports, ..rig.worker(0).udp_session(0, 2, 256) };
        assert_refused(rig.daemon.controller().udp_session(request), &["limit"]);
    });
}

#[test]
fn a_worker_on_the_switchs_own_host_is_pointed_to_the_udp_back_end() {
    require_root!();
    let lan = Lan::new(0);
    lan.switch.sh("ip address add 198.18.0.77/24 dev eth0");
    let daemon = lan.serve(&format!("--ip {}", Station::SWITCH.ip));
    for ip in [Station::SWITCH.ip, Ipv4Addr::new(198, 18, 0, 77), Ipv4Addr::LOCALHOST] {
        let request = Station { ip, ..Station::worker(0) }.udp_session(0, 1, 256);
        assert_refused(daemon.controller().udp_session(request), &["--backend udp"]);
    }
}

#[test]
fn only_attached_subnets_may_join_unless_allow_names_others() {
    require_root!();
    let lan = Lan::new(2);
    // Worker 1 moves to a subnet that the switch's host reaches by a route.
    let (near, routed) =
        (Station::worker(0), Station { ip: Ipv4Addr::new(198, 19, 0, 2), ..Station::worker(1) });
    lan.workers[1].sh("ip address flush eth0; ip address add 198.19.0.2/24 dev eth0
        ip route add 198.18.0.0/24 dev eth0");
    lan.switch.sh("ip route add 198.19.0.0/24 via 198.18.0.2 dev eth0 onlink
        ip neighbour add 198.18.0.2 lladdr 02:00:00:00:00:02 dev eth0");
    let connect = |index: usize| {
        Controller::connect(&lan.workers[index], (Station::SWITCH.ip, DEFAULT_PORT).into())
    };
    for (arguments, allowed, refused) in
        [("", 0, 1), ("--allow 198.19.0.0/24 --allow 198.18.9.0/24", 1, 0)]
    {
        let _daemon = lan.serve(arguments);
        let request = |index: usize| [near, routed][index].udp_session(0, 1, 256);
        connect(allowed).udp_session(request(allowed)).unwrap();
        assert_refused(connect(refused).udp_session(request(refused)), &["--allow"]);
        assert_refused(connect(refused).barrier(1).wait(), &["--allow"]);
    }
}
