//! Frames that the kernel loses around a port are counted, and under the right reason.

use std::{iter, time::Duration};

use swml_tests::{frames, require_root, wait_until};

use crate::{
    admin::{await_drops, show},
    rig::{Backend, Rig},
    traffic::{Round, UdpJob},
};

test_on!(replies_that_the_link_drops_are_counted: af_xdp AfXdp, af_packet AfPacket, udp Udp);

const SLOTS: u16 = 200;

fn drops(rig: &Rig, prefix: &str) -> u64 {
    let rows = show(&rig.daemon, "drops");
    let wanted = rows.iter().filter(|row| row["reason"].as_str().unwrap().starts_with(prefix));
    wanted.map(|row| row["count"].as_u64().unwrap()).sum()
}

/// Has the daemon answer a burst at once, and waits until each reply has come or been counted.
#[track_caller]
fn assert_each_reply_comes_or_is_counted(rig: &Rig, job: &UdpJob, disturb: impl FnOnce()) {
    rig.while_paused(|| {
        (0..SLOTS).for_each(|slot| rig.send(&job.request(0, Round::nth(slot, 0))));
        disturb();
    });
    let mut received = 0;
    wait_until("each reply to come or be counted", || {
        received += iter::from_fn(|| rig.receive_within(Duration::ZERO)).count() as u64;
        received + drops(rig, "tx_") >= SLOTS.into()
    });
    assert!(received < SLOTS.into(), "nothing was dropped");
}

fn replies_that_the_link_drops_are_counted(backend: Backend) {
    let rig = Rig::new(backend, "");
    let job = UdpJob::start(&rig, 1, 1024);
    assert_each_reply_comes_or_is_counted(&rig, &job, || {
        rig.far().sh("ip link set eth0 mtu 500");
    });
}

#[test]
fn replies_that_a_full_queue_drops_are_counted() {
    require_root!();
    // The first refuses whole messages. The second takes them, cuts them up, and drops some parts.
    for shape in ["burst 70000 limit 70000", "burst 3000 limit 20000"] {
        let rig = Rig::new(Backend::Udp, "");
        let job = UdpJob::start(&rig, 1, 1024);
        rig.host.sh(&format!("tc qdisc add dev eth0 root tbf rate 1mbit {shape}"));
        assert_each_reply_comes_or_is_counted(&rig, &job, || {});
    }
}

#[test]
fn a_reply_that_a_host_turns_away_is_counted_and_costs_no_other() {
    require_root!();
    let rig = Rig::new(Backend::Udp, "");
    // Rank 0's kernel answers each reply with "port unreachable".
    rig.far().assign("eth0", rig.worker(0));
    let job = UdpJob::start(&rig, 2, 256);
    (0..50).for_each(|turn| job.complete(&rig, Round::nth(0, turn)));
    await_drops(&rig.daemon, "tx_error");
}

#[test]
fn a_wrong_checksum_is_an_error_and_no_overrun() {
    require_root!();
    let rig = Rig::new(Backend::Udp, "");
    let job = UdpJob::start(&rig, 1, 1024);
    let mut damaged = job.request(0, Round::default());
    damaged[40..42].copy_from_slice(&[0x12, 0x34]);
    (0..5).for_each(|_| rig.send(&damaged));
    wait_until("the drops to be counted", || drops(&rig, "rx_") == 5);
    assert_eq!(drops(&rig, "rx_error"), 5);
}

#[test]
fn sockets_answer_with_the_dscp_of_the_request() {
    require_root!();
    let rig = Rig::new(Backend::Udp, "");
    let job = UdpJob::start(&rig, 1, 1024);
    for (turn, dscp) in (0..).zip([26, 0, 46]) {
        // A burst is answered with one message, and a lone request with a plain datagram.
        for slots in [0..8, 8..9] {
            let request = |slot| frames::with_tos(&job.request(0, Round::nth(slot, turn)), dscp, 0);
            rig.while_paused(|| slots.clone().for_each(|slot| rig.send(&request(slot))));
            slots.for_each(|_| assert_eq!(rig.peer().receive()[15], dscp << 2));
        }
    }
}
