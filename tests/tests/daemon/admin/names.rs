//! Named jobs in tables, JSON, events, metrics and `reset`.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use swml_tests::{Daemon, Loopback, Netns, TIMEOUT, wait_for};
use swml_worker::{Options, Worker};

use super::{
    assert_has, assert_says, await_row, show,
    telemetry::{EventFile, get},
    terminal::shell,
    worker,
};

const ODD_NAME: &str = r#"a "b" \ <é>"#;

/// A job of one rank, which has summed `values`. Without a name it has the Tofino's format.
fn lone_rank(subnet: &Loopback, name: Option<&str>, values: usize) -> Worker {
    let mut options = Options::new(subnet.controller_address().to_string(), 0, 1);
    (options.job, options.tofino_format) = (name.map(String::from), name.is_none());
    (options.payload, options.timeout) = (Some(256), TIMEOUT);
    let mut worker = Worker::join(&options).unwrap();
    worker.allreduce(&mut vec![1; values]).unwrap();
    worker
}

fn names(daemon: &Daemon) -> Value {
    show(daemon, "jobs").iter().map(|job| job["job_name"].clone()).collect()
}

#[test]
fn jobs_of_one_port_and_one_name_are_counted_apart() {
    let (subnet, events) = (Loopback::claim(), EventFile::new());
    let metrics = (subnet.switch_ip(), 9464).into();
    let daemon = subnet.serve(&format!("--metrics {metrics} {}", events.flags(60.0)));
    let _unnamed = lone_rank(&subnet, None, 64);
    let [_short, long] = [3, 100].map(|values| lone_rank(&subnet, Some(ODD_NAME), values));

    let unnamed = show(&daemon, "jobs").remove(0);
    assert_has(
        &unnamed,
        json!({"job": 50099, "job_name": null, "job_id": null, "format": "tofino"}),
    );
    let ids = [12, 400].map(|bytes| {
        let job = await_row(&daemon, "jobs", |job| job["rx_bytes"] == bytes);
        let expected = json!({"job": 50099, "job_name": ODD_NAME, "job_id": job["job_id"],
                              "format": "native", "tx_bytes": bytes});
        assert_has(&job, expected.clone());
        assert_has(&await_row(&daemon, "workers", |worker| worker["rx_bytes"] == bytes), expected);
        job["job_id"].as_u64().unwrap()
    });
    let slots = show(&daemon, "slots");
    assert_eq!(ids.map(|id| slots.iter().filter(|set| set["job_id"] == id).count()), [1, 2]);
    let [short_label, long_label] = ids.map(|id| format!("{ODD_NAME:?}#{id}"));
    assert_says(&daemon.try_admin("show jobs").success(), &[&short_label, "native 50099"]);
    let rows = [format!("{short_label} 0 0x1 -"), format!("{long_label} 1 0x1 -")];
    assert_says(&shell(&daemon, "show_bitmap").success(), &[&rows[0], &rows[1]]);

    let (_, text) = get(&Netns::machine(), metrics, "GET /metrics");
    let mut seen = BTreeSet::new();
    for line in text.lines().filter(|line| !line.starts_with('#')) {
        assert!(seen.insert(line.rsplit_once(' ').unwrap().0), "twice: {line}");
    }
    let labels = format!(r#"swml_job="50099",job_name="a \"b\" \\ <é>",job_id="{}""#, ids[0]);
    let named = format!("swml_job_slots_used{{{labels}}} 1");
    assert_says(&text, &[&named, r#"swml_job_workers{swml_job="50099"} 1"#]);

    drop(long);
    assert_has(
        &events.await_trap("worker_left"),
        json!({"job": 50099, "job_name": ODD_NAME, "job_id": ids[1], "reason": "it has finished"}),
    );
}

#[test]
fn a_busy_job_lends_its_namesake_no_rate() {
    let subnet = Loopback::claim();
    let daemon = subnet.serve("--idle-sleep 1");
    let _idle = lone_rank(&subnet, Some("train"), 100_000);
    let _busy = worker(&subnet, 0, 1, "--job train --elements 10 --iterations 60000 --delay 5");
    wait_for("only the busy job to have a rate", || {
        let [jobs, workers] = ["jobs", "workers"].map(|topic| show(&daemon, topic));
        let has_rate = |row: &Value| row["rx_bits_per_second"] != 0;
        let is_busy = |row: &Value| row["rx_bytes"].as_u64() < Some(400_000);
        let is_right = jobs.iter().chain(&workers).all(|row| has_rate(row) == is_busy(row))
            && jobs.iter().all(|job| job["state"] == if is_busy(job) { "active" } else { "idle" });
        (jobs.len() == 2 && is_right).then_some(())
    });
}

#[test]
fn reset_takes_a_name_or_a_port() {
    let subnet = Loopback::claim();
    let daemon = subnet.serve("");
    let _ranks =
        [None, Some("a"), Some("a"), Some("7"), Some("b")].map(|name| lone_rank(&subnet, name, 1));
    daemon.try_admin("reset c").failure(&[r#"no job "c""#]);
    assert_eq!(daemon.admin("reset a"), json!({"reset": [50099], "job_name": "a"}));
    assert_eq!(daemon.try_admin("reset 7").success(), "Reset job \"7\".\n");
    assert_eq!(names(&daemon), json!([null, "b"]));
    assert_eq!(daemon.admin("reset 50099"), json!({"reset": [50099]}));
    assert_eq!(names(&daemon), json!([]));
}
