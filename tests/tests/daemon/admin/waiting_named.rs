//! Each way for a named job to hang, and what the daemon says about it.

use nix::sys::signal::Signal;
use serde_json::json;
use swml_tests::{Lan, Loopback, Process, has_program, require_root, wait_for};

use super::{
    assert_has, assert_says, await_row, show,
    telemetry::EventFile,
    waiting::{await_causes, await_stall},
    worker,
};

const EARLY_STALL: &str = "--stall-after 0.1 --idle-sleep 1";
const ENDLESS: &str = "--job train --elements 1000 --iterations 60000 --delay 5";

#[test]
fn a_forming_job_says_who_has_not_started_and_who_has_left() {
    let (subnet, events) = (Loopback::claim(), EventFile::new());
    let daemon = subnet.serve(&format!("{EARLY_STALL} {}", events.flags(60.0)));
    let [_first, mut second] = [0, 1].map(|rank| worker(&subnet, rank, 3, "--job train"));
    let text = await_causes(&daemon, "setting_up", json!([[2, "never_registered"]]));
    assert_says(&text, &[r#"Job "train"#, "is stalled in set-up", "Rank 2", "its job's name"]);
    assert_has(&events.await_trap("job_stalled"), json!({"job": 50099, "job_name": "train"}));
    assert_has(&show(&daemon, "jobs")[0], json!({"state": "stalled", "rx_packets": 0}));

    second.stop(Signal::SIGKILL);
    let text = await_causes(&daemon, "setting_up", json!([[1, "left"], [2, "never_registered"]]));
    assert_says(&text, &["has left, since its process has ended"]);

    // A stall on the same port is news of its own.
    let _other = worker(&subnet, 0, 2, "--job other");
    wait_for("the second stall", || {
        events.with("job_name", "other").into_iter().find(|event| event["trap"] == "job_stalled")
    });
    assert_eq!(events.with("trap", "job_stalled").len(), 2);
}

#[test]
fn a_probing_rank_shows_which_direction_is_blocked() {
    for (loss, phrase) in [("--ingress", "none of its probes"), ("--egress", "block the replies")] {
        let subnet = Loopback::claim();
        let daemon = subnet.serve(EARLY_STALL);
        daemon.admin(&format!("set loss {loss} 1"));
        let rank = worker(&subnet, 0, 1, "");
        await_row(&daemon, "ports", |port| port["rx_packets"] != 0);
        // Otherwise it would soon give up.
        rank.signal(Signal::SIGSTOP);
        let text = await_causes(&daemon, "setting_up", json!([[0, "probing"]]));
        assert_says(&text, &[phrase, "ports 48864 to 48879"]);
    }
}

#[test]
fn a_job_whose_ranks_only_ask_is_not_active() {
    let subnet = Loopback::claim();
    let daemon = subnet.serve("--stall-after 600 --idle-sleep 1");
    let ranks = [0, 1].map(|rank| worker(&subnet, rank, 2, ENDLESS));
    await_row(&daemon, "jobs", |job| job["completed"].as_u64() > Some(10));
    ranks[1].signal(Signal::SIGSTOP);
    await_row(&daemon, "waiting", |job| job["waiting_seconds"].as_f64() > Some(0.5));
    let before = await_row(&daemon, "jobs", |job| job["state"] == "idle");
    let queries = show(&daemon, "workers")[0]["queries"].as_u64();
    await_row(&daemon, "workers", |rank| rank["rank"] == 0 && rank["queries"].as_u64() > queries);
    let expected =
        json!({"state": "idle", "rx_packets": before["rx_packets"], "retransmissions": 0});
    assert_has(&show(&daemon, "jobs")[0], expected);
}

#[test]
fn a_stopped_rank_holds_up_the_slots() {
    let (subnet, events) = (Loopback::claim(), EventFile::new());
    let daemon = subnet.serve(&format!("{EARLY_STALL} {}", events.flags(60.0)));
    let ranks = [0, 1].map(|rank| worker(&subnet, rank, 2, ENDLESS));
    await_row(&daemon, "jobs", |job| job["completed"].as_u64() > Some(10));
    ranks[1].signal(Signal::SIGSTOP);
    let (_, text) = await_stall(&daemon, 1, "gone_silent");
    assert_says(&text, &[r#"Job "train"#, "Rank 1 (127.", "still in the job"]);
    wait_for("the event", || {
        let stall = events.with("trap", "job_stalled").pop()?;
        let is_in_slots = stall["cause"].as_str()?.contains("unfinished slot");
        (is_in_slots && stall["job_name"] == "train" && stall["missing_ranks"] == json!([1]))
            .then_some(())
    });
}

#[test]
fn a_rank_whose_data_is_lost_keeps_asking() {
    require_root!();
    if !has_program("nft") {
        return;
    }
    let lan = Lan::new(2);
    let daemon = lan.serve(&format!("{EARLY_STALL} --backend af-packet"));
    let _ranks = [0, 1].map(|rank| {
        let controller = lan.controller_address();
        let command =
            format!("allreduce --controller {controller} --rank {rank} --workers 2 {ENDLESS}");
        Process::spawn(lan.workers[rank].swml(&command))
    });
    await_row(&daemon, "jobs", |job| job["completed"].as_u64() > Some(10));
    lan.workers[1].sh("nft 'add table ip narrow
        add chain ip narrow out { type filter hook output priority 0; }
        add rule ip narrow out udp dport 48864-48879 meta length > 500 drop'");
    assert_says(&await_stall(&daemon, 1, "querying").1, &["its queries arrive, but no data"]);
}
