//! Checks that a job was spread over its daemons.

use serde_json::{Deserializer, Value};

/// `reports` is what `swml allreduce --json` printed on all ranks, one after another.
#[track_caller]
pub fn assert_ranks_used(reports: &str, ranks: usize, daemons: &[&str]) {
    let parsed = Deserializer::from_str(reports).into_iter().collect::<Result<Vec<Value>, _>>();
    let parsed = parsed.unwrap_or_else(|error| panic!("{error} in:\n{reports}"));
    assert_eq!(parsed.len(), ranks, "{reports}");
    for report in parsed {
        assert!(report["verified"] == true && report["workers"] == ranks, "{report}");
        for daemon in daemons {
            let shares = report["shares"].as_array().expect("the report has shares");
            let share = shares.iter().find(|share| share["address"] == format!("{daemon}:50099"));
            assert!(share.is_some_and(|it| it["fraction"].as_f64() > Some(0.0)), "{report}");
        }
    }
}

/// `metrics` is a daemon's own account, in Prometheus text.
#[track_caller]
pub fn assert_daemon_reduced(metrics: &str) {
    let series = r#"swml_frames_total{verdict="completed"} "#;
    let rounds = metrics.lines().find_map(|line| line.strip_prefix(series)?.parse::<f64>().ok());
    assert!(rounds > Some(100.0), "the daemon completed {rounds:?} rounds:\n{metrics}");
}
