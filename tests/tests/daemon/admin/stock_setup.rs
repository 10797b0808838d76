//! Mistakes in a job of stock workers, whose calls the test makes in their order.

use serde_json::json;
use swml_proto::{BroadcastRequest, UdpSessionRequest};
use swml_tests::{Controller, Lan, Station, frames::SWITCHML_PORT, require_root};

use super::{
    assert_says,
    waiting::{EARLY_STALL, await_causes},
};
use crate::{
    rig::{Backend, Rig},
    traffic::{Round, UdpJob},
};

fn broadcast(rank: u32, num_workers: u32) -> BroadcastRequest {
    BroadcastRequest { value: 7, rank, num_workers, root: 0 }
}

/// Takes the worker on `host` up to its first barrier.
fn begin(rig: &Rig, host: usize, rank: u32, workers: u32) -> Controller {
    let controller = rig.daemon.controller();
    controller.broadcast(broadcast(rank, workers)).wait().unwrap();
    if rank == 0 {
        controller.udp_session(rig.worker(host).udp_session(0, workers as usize, 256)).unwrap();
    }
    controller
}

#[test]
fn two_claim_one_rank_and_those_in_the_barrier_are_not_named() {
    let rig = Rig::new(Backend::Loopback, EARLY_STALL);
    let workers = [begin(&rig, 0, 0, 3), begin(&rig, 1, 1, 3)];
    let _barriers = workers.each_ref().map(|worker| worker.barrier(3));
    let double = rig.daemon.controller();
    let _call = double.broadcast(broadcast(1, 3));
    let causes = json!([[1, "claimed_twice"], [2, "never_registered"]]);
    assert_says(&await_causes(&rig.daemon, "setting_up", causes), &["its own rank"]);
}

#[test]
fn two_claim_rank_0_and_get_through_the_barriers() {
    let rig = Rig::new(Backend::Loopback, EARLY_STALL);
    let _workers = [0, 1].map(|host| begin(&rig, host, 0, 2));
    rig.send_all(&UdpJob::new(rig.switch, rig.workers(0..2), 256).requests(Round::default()));
    let text = await_causes(&rig.daemon, "waiting", json!([[1, "never_registered"]]));
    let sender = format!("rank 0 still sends from {}", rig.worker(0).ip);
    assert_says(&text, &[&sender, "two workers claim rank 0"]);
}

#[test]
fn a_rank_that_was_refused_or_has_stopped_is_not_said_to_be_absent() {
    let rig = Rig::new(Backend::Loopback, EARLY_STALL);
    let [root, refused, _stopped] = [0, 1, 2].map(|rank| begin(&rig, rank, rank as u32, 3));
    refused.udp_session(rig.worker(1).udp_session(1, 3, 1024)).unwrap_err();
    let _barrier = root.barrier(3);
    let text = await_causes(&rig.daemon, "setting_up", json!([[1, "refused"], [2, "gone_silent"]]));
    assert_says(&text, &["give every rank the same size", "began the set-up"]);
}

#[test]
fn ranks_that_send_from_other_addresses_than_they_registered() {
    require_root!();
    let lan = Lan::new(2);
    let daemon = lan.serve(&format!("{EARLY_STALL} --backend udp --idle-sleep 1"));
    let job = UdpJob::new(Station::SWITCH, (0..2).map(Station::worker).collect(), 256);
    for (rank, host) in lan.workers.iter().enumerate() {
        // This is what the switch sees of a container whose host does NAT.
        let inner = u32::from_be_bytes([198, 19, rank as u8, 2]);
        let request =
            UdpSessionRequest { ipv4: inner, ..job.workers[rank].udp_session(rank, 2, 256) };
        Controller::connect(host, lan.controller_address()).udp_session(request).unwrap();
    }
    for (rank, host) in lan.workers.iter().enumerate() {
        let socket = host.run(|| std::net::UdpSocket::bind("0.0.0.0:4000").unwrap());
        let payload = job.request_payload(rank, Round::default());
        socket.send_to(&payload, (Station::SWITCH.ip, SWITCHML_PORT)).unwrap();
    }
    let text =
        await_causes(&daemon, "waiting", json!([[0, "other_address"], [1, "other_address"]]));
    assert_says(&text, &["Rank 1 (198.19.1.2)", "sends from 198.18.0.2", "NAT"]);
}
