//! Hangs in which no slot need wait: faults that all ranks share, and those of the switch itself.

use std::thread;

use serde_json::json;
use swml_tests::{Daemon, Lan, Process, require_root, wait_until};

use super::{
    assert_has, assert_says, await_row, show,
    telemetry::EventFile,
    waiting::{EARLY_STALL, await_causes},
};
use crate::{
    rig::{Backend, QUIET, Rig},
    traffic::{Round, UdpJob},
    worker::tampering::Rule,
};

/// The native protocol, and the Tofino's format over UDP and over RoCE.
const WAYS: [&str; 3] = ["", "--tofino-format", "--transport roce"];

/// Two real ranks that keep making calls, once they have made some.
fn busy_job(lan: &Lan, way: &str) -> (Daemon, [Process; 2]) {
    let daemon = lan.serve(&format!("{EARLY_STALL} --idle-sleep 0 --backend af-packet"));
    let ranks = [0, 1].map(|rank| {
        Process::spawn(lan.workers[rank].swml(&format!(
            "allreduce --controller {} --rank {rank} --workers 2 --elements 100 --timeout 600 \
             --iterations 100000 --delay 10 {way}",
            lan.controller_address()
        )))
    });
    await_row(&daemon, "jobs", |job| job["completed"].as_u64() > Some(2));
    (daemon, ranks)
}

#[test]
fn a_job_that_has_never_been_heard_is_told_what_its_path_must_carry() {
    let events = EventFile::new();
    let rig = Rig::new(Backend::Loopback, &format!("{EARLY_STALL} {}", events.flags(60.0)));
    let job = UdpJob::start(&rig, 2, 1024);
    let text =
        await_causes(&rig.daemon, "waiting", json!([[0, "never_heard"], [1, "never_heard"]]));
    assert_says(&text, &["Ranks 0-1", "ports 48864 to 48879", "at least 1062", "firewall"]);
    wait_until("the event", || {
        let stalls = events.with("trap", "job_stalled");
        stalls.iter().any(|stall| stall["missing_ranks"] == json!([0, 1]))
    });

    rig.send(&UdpJob { bytes: 256, ..job.clone() }.request(0, Round::default()));
    await_causes(&rig.daemon, "waiting", json!([[0, "frames_dropped"], [1, "never_heard"]]));
    job.complete(&rig, Round::default());
    rig.daemon.wait_for_log("no longer waits");
    assert_eq!(rig.daemon.log().matches("is stalled").count(), 1);
}

#[test]
fn a_job_that_rests_after_a_lost_result_raises_no_alarm() {
    let rig = Rig::new(Backend::Loopback, EARLY_STALL);
    let (job, round) = (UdpJob::start(&rig, 2, 256), Round::default());
    job.complete(&rig, round);
    for _ in 0..2 {
        thread::sleep(QUIET);
        rig.exchange(&[job.request(1, round)], &[job.reply(1, round)]);
    }
    assert_eq!(rig.daemon.try_admin("show waiting").success(), "No job is waiting.\n");

    wait_until("the asking to be noticed", || {
        rig.exchange(&[job.request(1, round)], &[job.reply(1, round)]);
        show(&rig.daemon, "waiting").first().is_some_and(|job| job["missing_ranks"] == json!([1]))
    });
    job.complete(&rig, Round::nth(0, 1));
    assert_eq!(rig.daemon.admin("show waiting"), json!([]));
}

#[test]
fn a_rank_that_waits_for_a_dead_one_is_not_named_with_it() {
    let rig = Rig::new(Backend::Loopback, EARLY_STALL);
    let job = UdpJob::start(&rig, 3, 256);
    job.complete(&rig, Round::default());
    rig.send_all(&[job.request(0, Round::nth(1, 0)), job.request(1, Round::nth(2, 0))]);
    await_row(&rig.daemon, "waiting", |job| job["unfinished_slots"] == 2);
    await_causes(&rig.daemon, "waiting", json!([[2, "gone_silent"]]));
}

#[test]
fn results_that_do_not_reach_one_rank_or_any() {
    require_root!();
    let lan = Lan::new(2);
    for way in WAYS {
        let (daemon, _ranks) = busy_job(&lan, way);
        let rule = Rule::add(&lan, "switch", "ip daddr 198.18.0.2 drop");
        let text = await_causes(&daemon, "waiting", json!([[1, "results_lost"]]));
        assert_says(&text, &["Rank 1 (198.18.0.2)", "UDP from 198.18.0.254", "firewall"]);
        let completed = show(&daemon, "jobs")[0]["completed"].as_u64().unwrap();
        drop(rule);
        await_row(&daemon, "jobs", |job| job["completed"].as_u64() > Some(completed + 1));

        let _rule = Rule::add(&lan, "switch", "drop");
        await_causes(&daemon, "waiting", json!([[0, "results_lost"], [1, "results_lost"]]));
    }
}

#[test]
fn requests_of_a_named_job_that_all_stop_arriving() {
    require_root!();
    let lan = Lan::new(2);
    let blocks = [("drop", "path_blocked"), ("ip length > 300 drop", "querying")];
    for (rule, cause) in blocks {
        let (daemon, _ranks) = busy_job(&lan, "");
        let _rules = ["worker0", "worker1"].map(|port| Rule::add(&lan, port, rule));
        let job = await_row(&daemon, "waiting", |job| job["ranks"][0]["cause"] == cause);
        assert_says(&job.to_string(), &["UDP to 198.18.0.254", "at least 1500"]);
    }
}

#[test]
fn the_switchs_own_link_and_address_are_blamed_on_no_rank() {
    require_root!();
    let rig = Rig::new(Backend::AfPacket, EARLY_STALL);
    let job = UdpJob::start(&rig, 2, 256);
    let await_fault = |cause: &str| {
        let job = await_row(&rig.daemon, "waiting", |job| job["cause"] == cause);
        assert_has(&job, json!({"missing_ranks": [], "ranks": []}));
        rig.daemon.try_admin("show waiting").success()
    };
    job.complete_despite(&rig, Round::default(), || {
        await_row(&rig.daemon, "waiting", |job| job["unfinished_slots"] == 1);
        rig.far().sh("ip link set eth0 down");
        assert_says(&await_fault("link_down"), &["The link of port eth0 is down"]);
        rig.far().sh("ip link set eth0 up");
        rig.far().wait_until_up("eth0");
        await_causes(&rig.daemon, "waiting", json!([[1, "never_heard"]]));
    });

    let job = UdpJob::start(&rig, 2, 256);
    job.complete(&rig, Round::default());
    let set_ip = |ip| rig.daemon.admin(&format!("set address {} {ip}", rig.switch.mac_text()));
    set_ip("198.18.0.200");
    assert_says(&await_fault("address_changed"), &["from 198.18.0.254 at", "to 198.18.0.200 at"]);
    set_ip("198.18.0.254");
    assert_eq!(rig.daemon.admin("show waiting"), json!([]));
}
