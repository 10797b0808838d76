//! `swml allreduce`.

use nix::sys::signal::Signal;
use serde_json::json;
use swml_tests::{Loopback, Netns, Process, wait_until};

fn allreduce(loopback: &Loopback, arguments: &str) -> Process {
    let controller = loopback.controller_address();
    Process::spawn(
        Netns::machine().swml(&format!("allreduce --controller {controller} {arguments}")),
    )
}

#[test]
fn it_reports_each_type_and_length_as_text_or_json() {
    let loopback = Loopback::claim();
    let _daemon = loopback.serve("");
    let job = "--workers 2 --type i32,f32 --elements 0,5000 --iterations 3 --payload 512";
    let mut late = allreduce(&loopback, &format!("{job} --rank 1 --delay 20 --window 8"));
    let report = allreduce(&loopback, &format!("{job} --rank 0 --ports 2 --json")).wait().json();

    assert_eq!((&report["verified"], &report["payload"]), (&true.into(), &512.into()));
    assert_eq!(report["window"], 8);
    let last = &report["results"][3];
    assert_eq!((&last["type"], &last["elements"]), (&"f32".into(), &5000.into()));
    assert!(last["elements_per_second"].as_f64() > Some(0.0), "{report}");
    assert!(last["latency_us"]["p50"].as_f64() > Some(0.0), "{report}");

    let text = late.wait().success();
    assert_eq!(text.lines().filter(|line| line.contains("elements/s   p50")).count(), 4, "{text}");
}

#[test]
fn it_checks_every_collective_and_mxfp8() {
    let loopback = Loopback::claim();
    let _daemon = loopback.serve("");
    for embed in ["", "--embed"] {
        let job = format!(
            "--workers 3 --call allreduce,reduce-scatter,all-gather --op sum,avg --iterations 1 \
             --type f32,f32-as-mxfp8,bf16-as-mxfp8 --elements 0,100,5000 {embed}"
        );
        let [mut first, mut second, mut last] = ["--rank 0", "--rank 1", "--rank 2 --json"]
            .map(|own| allreduce(&loopback, &format!("{job} {own}")));
        let report = last.wait().json();
        let rows = report["results"].as_array().unwrap().iter();
        let rows: Vec<_> =
            rows.map(|it| json!([it["call"], it["type"], it["op"], it["elements"]])).collect();
        assert_eq!(rows.len(), 18 + 18 + 6);
        assert_eq!(rows[17], json!(["allreduce", "bf16-as-mxfp8", "avg", 5000]));
        assert_eq!(rows[26], json!(["reduce-scatter", "f32-as-mxfp8", "sum", 5001]));
        assert_eq!(rows[41], json!(["all-gather", "bf16", null, 5001]));
        assert!(first.wait().success().contains(" 102 reduce-scatter f32-as-mxfp8 avg "));
        second.wait().success();
    }
}

#[test]
fn it_says_what_is_wrong() {
    let loopback = Loopback::claim();
    let fails = |arguments: &str, phrase| allreduce(&loopback, arguments).wait().failure(&[phrase]);
    fails("--rank 0 --workers 1 --timeout 1", "no answer from the controller");
    let _daemon = loopback.serve("");
    for (arguments, phrase) in [
        ("--rank 2 --workers 2", "ranks 0 to 1"),
        ("--rank 0 --workers 129", "1 to 128 workers"),
        ("--rank 0 --workers 1 --payload 1000", "not 1000"),
        ("--rank 0 --workers 1 --window 0", "1 to 16384 packets"),
        ("--rank 0 --workers 1 --timeout 0", "above zero"),
        ("--rank 0 --workers 1 --interface nope0", "no interface \"nope0\""),
        ("--rank 0 --workers 1 --transport roce", "does not serve RoCE"),
        ("--rank 0 --workers 1 --elements 9000000000000000000", "no room"),
        ("--rank 0 --workers 1 --op avg", "avg is for floats"),
        ("--rank 0 --workers 1 --type f32-as-mxfp8 --op max", "max"),
        (
            "--rank 0 --workers 1 --call all-gather --tofino-format",
            "has no reduce-scatter or all-gather",
        ),
        ("--rank 0 --workers 2 --timeout 3", "not all 2 ranks joined"),
        ("--rank 0 --workers 2 --timeout 3 --tofino-format", "not all 2 ranks joined"),
    ] {
        fails(arguments, phrase);
    }
}

#[test]
fn it_fails_clearly_when_the_daemon_is_killed_during_the_calls() {
    let loopback = Loopback::claim();
    // A named job waits for the daemon to come back. The Tofino's set-up only misses its results.
    for (format, phrases) in [
        ("--call-timeout 3", &["no result for 3s", "left out", "has stopped"][..]),
        ("--tofino-format --call-timeout 3", &["no result"]),
    ] {
        let mut daemon = loopback.serve("");
        let job = format!("--workers 2 --elements 100000 --iterations 1000000 {format}");
        let ranks = [0, 1].map(|rank| allreduce(&loopback, &format!("{job} --rank {rank}")));
        wait_until("both to join", || ranks.iter().all(|rank| rank.stdout().contains("in flight")));
        daemon.stop(Signal::SIGKILL);
        for mut rank in ranks {
            rank.wait().failure(phrases);
            assert!(!rank.stdout().contains("verified"));
        }
    }
}
