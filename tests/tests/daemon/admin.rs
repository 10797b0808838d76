//! Operating the daemon: admin commands, diagnosis, events, metrics and packaging.

mod commands;
mod decoding;
mod names;
mod outputs;
mod packaging;
mod shared_faults;
mod socket;
mod stock_setup;
pub mod telemetry;
mod terminal;
mod waiting;
mod waiting_named;

use serde_json::Value;
use swml_tests::{Daemon, Loopback, Netns, Process, wait_for};

/// Starts `swml allreduce` as one rank, from an address of its own.
fn worker(subnet: &Loopback, rank: usize, workers: usize, arguments: &str) -> Process {
    let (controller, ip) = (subnet.controller_address(), subnet.worker(rank).ip);
    Process::spawn(Netns::machine().swml(&format!(
        "allreduce --controller {controller} --ip {ip} --rank {rank} --workers {workers} \
         --timeout 600 {arguments}"
    )))
}

/// The rows of `swml show TOPIC`.
#[track_caller]
pub fn show(daemon: &Daemon, topic: &str) -> Vec<Value> {
    serde_json::from_value(daemon.admin(&format!("show {topic}"))).unwrap()
}

/// The first row of `swml show TOPIC` that is `wanted`, once there is one.
#[track_caller]
pub fn await_row(daemon: &Daemon, topic: &str, wanted: impl Fn(&Value) -> bool) -> Value {
    wait_for(&format!("a row of `show {topic}`"), || show(daemon, topic).into_iter().find(&wanted))
}

/// The count of a reason for drops, once it is above 0.
#[track_caller]
pub fn await_drops(daemon: &Daemon, reason: &str) -> u64 {
    let row = await_row(daemon, "drops", |row| row["reason"] == reason && row["count"] != 0);
    row["count"].as_u64().unwrap()
}

/// `object` must have every key of `expected`, with that value.
#[track_caller]
fn assert_has(object: &Value, expected: Value) {
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(&object[key], value, "{key} in {object}");
    }
}

/// `text` must hold each of `phrases`, however many spaces there are between its words.
#[track_caller]
pub fn assert_says(text: &str, phrases: &[&str]) {
    let squeezed = text.split_whitespace().collect::<Vec<_>>().join(" ");
    for phrase in phrases {
        assert!(squeezed.contains(phrase), "no {phrase:?} in:\n{text}");
    }
}
