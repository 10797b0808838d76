//! Operating the daemon: admin commands, diagnosis, events, metrics and packaging.

mod commands;
mod packaging;
mod socket;
pub mod telemetry;
mod terminal;
mod waiting;

use serde_json::Value;
use swml_tests::{Daemon, wait_for};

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
