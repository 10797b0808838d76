//! The files that `swml profile` reads and writes.

mod flaws;
mod native;
mod segments;

use std::{
    fs, mem,
    path::{Path, PathBuf},
    time::Duration,
};

use pcap_file::pcap::{PcapPacket, PcapWriter};
use serde_json::{Value, json};
use swml_tests::{
    Finished, Netns, Process, Station, capture_path,
    frames::{self, Block, SWITCHML_PORT},
    has_program, require_root, swml_binary,
};
use tempfile::TempDir;

const FILES: [&str; 3] = ["report.html", "summary.json", "trace.json"];
const HOSTILE: &str = "<img src=x onerror=document.title='pwned'>&amp;\"\u{1b}[2J";

/// A temporary directory in which `swml profile` runs.
struct WorkDir(TempDir);

impl WorkDir {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Profiles `capture` into the directory `out`.
    fn profile(&self, capture: &Path, arguments: &str) -> Finished {
        let mut command = Netns::machine().swml(&format!("profile --out out {arguments} --pcap"));
        command.arg(capture).current_dir(self.0.path());
        Process::run(command)
    }

    fn json(&self, name: &str) -> Value {
        serde_json::from_slice(&fs::read(self.path(name)).unwrap()).unwrap()
    }

    /// Every file in `out`, with its content.
    fn output(&self) -> Vec<(String, Vec<u8>)> {
        let mut files: Vec<_> = (fs::read_dir(self.path("out")).unwrap().map(Result::unwrap))
            .map(|file| (file.file_name().into_string().unwrap(), fs::read(file.path()).unwrap()))
            .collect();
        files.sort();
        files
    }

    /// Eight calls of one packet from three workers. The one at 198.18.0.2 is `late_ms` behind.
    fn capture(&self, name: &str, late_ms: u64) -> PathBuf {
        let mut writer = PcapWriter::new(fs::File::create(self.path(name)).unwrap()).unwrap();
        for call in 0..8 {
            for (host, delay_ms) in [(3, 0), (1, 0), (2, late_ms)] {
                let worker = Station { vlan: Some(7), ..Station::numbered(host) };
                let block = Block {
                    job_number: call,
                    set: call % 2,
                    values: vec![0; 256],
                    ..Block::default()
                };
                let frame =
                    frames::udp(worker, Station::SWITCH, (4000, SWITCHML_PORT), &block.to_bytes());
                let time = Duration::from_millis(u64::from(call) * 100 + delay_ms);
                writer.write_packet(&PcapPacket::new(time, frame.len() as u32, &frame)).unwrap();
            }
        }
        self.path(name)
    }
}

#[test]
fn the_stock_workers_captures_are_understood() {
    let work = WorkDir::new();
    let job = |name: &str| {
        let summary = work.profile(&capture_path(&format!("{name}.pcap")), "--json").json();
        assert_eq!(summary, work.json("out/summary.json"));
        assert_eq!(summary["jobs"].as_array().unwrap().len(), 1);
        summary["jobs"][0].clone()
    };
    let total = |job: &Value, key| -> u64 {
        job["ranks"].as_array().unwrap().iter().map(|rank| rank[key].as_u64().unwrap()).sum()
    };

    let udp = job("udp-int32-256B-2w");
    assert_eq!(json!([udp["workers"], udp["call_count"], udp["window"]]), json!([2, 3, 4]));
    assert_eq!(udp["ranks"][1]["address"], "198.18.0.11");
    assert_eq!((total(&udp, "retransmissions"), &udp["slow_ranks"]), (0, &json!([])));
    let lossy = job("udp-int32-256B-2w-loss");
    // As tshark counts them: 189 requests, of which 180 differ.
    assert_eq!((total(&lossy, "packets"), total(&lossy, "retransmissions")), (189, 9));

    let roce = job("roce-float32-1024B-2w");
    assert_eq!(roce["ranks"][0]["message_sizes"][0]["bytes"], 4096);
    assert_eq!((total(&roce, "sequence_violations"), &roce["transport"]), (0, &json!("roce")));
    assert!(total(&job("roce-int32-256B-2w-loss"), "sequence_violations") > 0);
}

#[test]
fn pcapng_and_a_short_snap_length_give_the_same_figures() {
    if !has_program("editcap") {
        return;
    }
    let (work, original) = (WorkDir::new(), capture_path("roce-int32-256B-2w-loss.pcap"));
    let expected = work.profile(&original, "--json").json()["jobs"].take();
    for format in ["-F pcapng", "-F nsecpcap", "-F pcap -s 96", "-F pcap -C 14 -T rawip"] {
        let converted = work.path("converted");
        Netns::machine().sh(&format!("editcap {format} {original:?} {converted:?}"));
        assert_eq!(work.profile(&converted, "--json").json()["jobs"], expected, "{format}");
    }
}

#[test]
fn bad_input_is_named_and_leaves_earlier_output_whole() {
    let work = WorkDir::new();
    let good = work.capture("good.pcap", 30);
    work.profile(&good, "").success();
    let before = work.output();
    assert!(before.iter().map(|(name, _)| name).eq(FILES));

    let whole = fs::read(&good).unwrap();
    let mut damaged = whole.clone();
    damaged[28..32].fill(0xff);
    for (content, complaint) in [
        (&whole[..whole.len() - 5], "truncated after 23 whole packets"),
        (&whole[..10], "not a pcap or pcapng"),
        (&whole[..24], "no SwitchML requests"),
        (&damaged, "damaged after 0 packets"),
        (b"", "not a pcap or pcapng"),
        (&[b'x'; 100], "not a pcap or pcapng"),
    ] {
        fs::write(work.path("bad.pcap"), content).unwrap();
        work.profile(&work.path("bad.pcap"), "").failure(&["bad.pcap", complaint]);
    }
    work.profile(&work.path("absent.pcap"), "").failure(&["absent.pcap", "No such file"]);
    work.profile(&capture_path("rxe-cm.pcap"), "").failure(&["no SwitchML requests"]);

    work.profile(&good, "--baseline old").failure(&["old/summary.json", "--out directory"]);
    fs::create_dir(work.path("old")).unwrap();
    for (content, complaint) in [
        (r#"{"format_version": 2, "jobs": 0}"#, "format version 2"),
        (r#"{"format_version": 1, "jo"#, "not a profile's summary"),
    ] {
        fs::write(work.path("old/summary.json"), content).unwrap();
        work.profile(&good, "--baseline old").failure(&[complaint]);
    }
    fs::File::create(work.path("old/summary.json")).unwrap().set_len(1 << 40).unwrap();
    work.profile(&good, "--baseline old").failure(&["over 128 MiB"]);
    assert_eq!(work.output(), before);
}

#[test]
fn no_damage_to_a_capture_causes_a_panic() {
    let work = WorkDir::new();
    let mut profiled = 0;
    for seed in 0..300 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let name = ["udp-int32-256B-2w-loss.pcap", "roce-int32-256B-2w-loss.pcap"][rng.usize(..2)];
        let mut bytes = fs::read(capture_path(name)).unwrap();
        for _ in 0..rng.usize(1..80) {
            let at = rng.usize(..bytes.len());
            bytes[at] = rng.u8(..);
        }
        fs::write(work.path("damaged"), bytes).unwrap();
        if let Ok(mut profile) = swml_profile::capture::profile(&work.path("damaged")) {
            profiled += 1;
            if seed % 10 == 0 {
                let output = swml_profile::Output::prepare(&work.path("out"), None).unwrap();
                output.write(&mut profile).unwrap();
            }
        }
    }
    assert!(profiled > 30, "only {profiled} captures got as far as the analysis");
}

#[test]
fn a_full_disk_leaves_earlier_output_whole() {
    require_root!();
    let work = WorkDir::new();
    let (first, second) = (work.capture("first", 0), work.capture("second", 30));
    fs::create_dir(work.path("small")).unwrap();
    // There is room for the first of the new files, and not for all three.
    let script = format!(
        "cd {work:?}; mount -t tmpfs -o size=2m tmpfs small
        {swml:?} profile --pcap {first:?} --out small/out; cp -r small/out before
        {swml:?} profile --pcap {second:?} --out after
        fallocate -l $(($(stat -c %s after/trace.json) + 4096)) small/room
        cat /dev/zero > small/filler || rm small/room
        {swml:?} profile --pcap {second:?} --out small/out || status=$?
        cp -r small/out out; exit $status",
        work = work.0.path(),
        swml = swml_binary(),
    );
    let mut command = Netns::machine().command("unshare");
    command.args(["--mount", "sh", "-ec", &script]);
    Process::run(command).failure(&["report.html", "No space left", "free some space"]);
    let earlier =
        FILES.map(|name| (name.into(), fs::read(work.path("before").join(name)).unwrap()));
    assert_eq!(work.output(), earlier);
}

#[test]
fn a_baseline_gives_each_figure_three_times() {
    let work = WorkDir::new();
    work.profile(&work.capture("before", 30), "").success();
    let printed = work.profile(&work.capture("after", 10), "--baseline out").success();
    let row = printed.lines().find(|line| line.contains("Time in calls")).unwrap();
    assert!(row.split_whitespace().skip(3).eq(["240", "ms", "80", "ms", "−160", "ms"]), "{row}");

    assert_eq!(waiting_for_rank_1(&work.json("out/summary.json")), [240.0, 80.0, -160.0]);
}

/// The milliseconds that others waited for rank 1: in the baseline, now, and the difference.
fn waiting_for_rank_1(summary: &Value) -> [f64; 3] {
    let mut changes = summary["jobs"][0]["comparison"].as_array().unwrap().iter();
    let change = changes.find(|c| c["figure"] == "others_waited_s" && c["rank"] == 1).unwrap();
    ["baseline", "current", "difference"].map(|key| (change[key].as_f64().unwrap() * 1e3).round())
}

/// `current` must have every key of `sample` at every depth, with a value of the same type.
fn assert_keeps_keys(current: &Value, sample: &Value, path: &str) {
    assert_eq!(mem::discriminant(current), mem::discriminant(sample), "{path}");
    for (key, value) in sample.as_object().into_iter().flatten() {
        let kept = current.get(key).unwrap_or_else(|| panic!("{path}.{key} is gone"));
        assert_keeps_keys(kept, value, &format!("{path}.{key}"));
    }
    if let Some(first) = sample.get(0) {
        assert_keeps_keys(&current[0], first, &format!("{path}[0]"));
    }
}

#[test]
fn a_summary_of_version_1_is_still_a_baseline_and_its_keys_are_still_written() {
    let sample = concat!(env!("CARGO_MANIFEST_DIR"), "/formats/summary-1.json");
    let work = WorkDir::new();
    let arguments = format!("--json --baseline {sample:?}");
    let summary = work.profile(&work.capture("capture", 10), &arguments).json();
    assert_eq!(waiting_for_rank_1(&summary), [240.0, 80.0, -160.0]);
    assert_keeps_keys(&summary, &fs::read_to_string(sample).unwrap().parse().unwrap(), "");
}

#[test]
fn the_trace_has_tracks_slices_counters_and_whole_arrows() {
    let work = WorkDir::new();
    work.profile(&work.capture("capture", 30), "").success();
    let trace = work.json("out/trace.json");
    let events = trace["traceEvents"].as_array().unwrap();
    let those = |key, value: Value| events.iter().filter(move |event| event[key] == value);

    let track = those("name", json!("thread_name")).nth(1).unwrap();
    assert_eq!(track["args"]["name"], "rank 1 198.18.0.2");
    let calls = those("name", json!("allreduce")).filter(|call| call["tid"] == track["tid"]);
    let starts: Vec<_> = calls.map(|call| call["ts"].as_f64().unwrap() as u64).collect();
    assert_eq!(starts, (0..8).map(|call| call * 100_000 + 30_000).collect::<Vec<_>>());
    assert!(those("ph", json!("C")).any(|counter| counter["args"]["value"].as_f64() > Some(0.0)));

    assert_eq!(those("ph", json!("s")).count(), 8);
    for start in those("ph", json!("s")) {
        let arrow: Vec<_> = those("id", start["id"].clone()).collect();
        assert!(arrow.iter().map(|stop| &stop["ph"]).eq(["s", "t", "t", "f"]));
        assert_eq!(arrow[2]["tid"], track["tid"]);
    }
}

#[test]
fn a_browser_shows_the_findings_first_and_names_as_text() {
    if !has_program("chromium") {
        return;
    }
    let work = WorkDir::new();
    work.profile(&work.capture("before", 10), "").success();
    let mut baseline = work.json("out/summary.json");
    baseline["jobs"][0]["findings"][0]["headline"] = HOSTILE.into();
    fs::write(work.path("out/summary.json"), baseline.to_string()).unwrap();
    let capture = work.capture(HOSTILE, 30);
    work.profile(&capture, "--baseline out").success();
    assert_eq!(work.json("out/summary.json")["source"], capture.to_str().unwrap());
    let complaint = work.profile(&capture.with_extension("absent"), "").failure(&["<img"]);
    assert!(!complaint.contains('\u{1b}'));

    let mut browser = Netns::machine().command("chromium");
    browser.args(["--headless", "--disable-gpu", "--disable-quic", "--no-first-run"]);
    browser.args([
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
    ]);
    browser.args(nix::unistd::geteuid().is_root().then_some("--no-sandbox"));
    browser.arg(format!("--user-data-dir={}", work.path("browser").display()));
    browser.arg("--dump-dom").arg(format!("file://{}", work.path("out/report.html").display()));
    let page = Process::run(browser).success();

    let mut rest = page.as_str();
    for expected in [
        "<title>swml profile</title>",
        "<h3>Findings</h3>",
        "Rank 1 starts late",
        "In 8 of 8 calls its first packet came late, by 30 ms on average",
        "<h3>Slow ranks</h3>",
        r#"<tr class="slow"><th>1</th><td class="text">198.18.0.2</td>"#,
        "<td>80 ms</td><td>240 ms</td><td>+160 ms</td>",
        "<h3>Timeline</h3>",
        "<h3>Bandwidth</h3>",
        "<polyline",
        "<h3>Who waited for whom</h3>",
        "<title>0 for 1: 240 ms</title>",
        "<h3>Distributions</h3>",
        "numbered in the order of their addresses",
    ] {
        rest = &rest[rest.find(expected).unwrap_or_else(|| panic!("no {expected} in {rest}"))..];
    }
    assert_eq!(
        page.matches("&lt;img src=x onerror=document.title='pwned'&gt;&amp;amp;").count(),
        2
    );
    for outside in ["<img", "<script", "<link", "http:", "https:", "url("] {
        assert!(!page.contains(outside), "the page has {outside}");
    }
}
