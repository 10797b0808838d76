//! `swml profile` on a running daemon, with real workers.

use std::{
    collections::BTreeSet,
    fs,
    net::SocketAddr,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Duration,
};

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use swml_tests::{
    Daemon, Lan, Loopback, Netns, Process, has_program, require_root, wait_for, wait_until,
};
use swml_worker::{Op, Options, Reduction, Worker};

const WORKERS: usize = 3;
const PAYLOAD: usize = 1024;

#[derive(Clone, Copy)]
struct Job<'a> {
    controller: SocketAddr,
    second_controller: Option<SocketAddr>,
    /// This is empty if the workers run on loopback.
    hosts: &'a [Netns],
    window: usize,
    packets_per_call: usize,
    payload: Option<usize>,
    late_rank: Option<usize>,
    /// A job without a name has the Tofino's format.
    name: Option<&'a str>,
}

impl<'a> Job<'a> {
    fn at(controller: SocketAddr, hosts: &'a [Netns], name: Option<&'a str>) -> Self {
        Self {
            controller,
            second_controller: None,
            hosts,
            window: 64,
            packets_per_call: 256,
            payload: Some(PAYLOAD),
            late_rank: None,
            name,
        }
    }

    /// Makes calls for as long as `watch` runs.
    fn during<T>(self, watch: impl FnOnce() -> T) -> T {
        struct SetOnDrop<'a>(&'a AtomicBool);
        impl Drop for SetOnDrop<'_> {
            fn drop(&mut self) {
                self.0.store(true, Ordering::Relaxed);
            }
        }

        let is_over = &AtomicBool::new(false);
        thread::scope(|scope| {
            let _stop = SetOnDrop(is_over);
            (0..WORKERS).for_each(|rank| _ = scope.spawn(move || self.work(rank, is_over)));
            watch()
        })
    }

    fn work(self, rank: usize, is_over: &AtomicBool) {
        self.hosts.get(rank).into_iter().for_each(Netns::enter);
        let mut options = Options::new(self.controller.to_string(), rank, WORKERS);
        options.controller.extend(self.second_controller.map(|second| format!(",{second}")));
        (options.window, options.payload) = (Some(self.window), self.payload);
        (options.job, options.tofino_format) = (self.name.map(String::from), self.name.is_none());
        let mut worker = Worker::join(&options).unwrap();
        loop {
            let compute_ms = if self.late_rank == Some(rank) { 80 } else { 5 };
            thread::sleep(Duration::from_millis(compute_ms));
            // The ranks vote on stopping, so that all make the same calls.
            let mut values = vec![0; self.packets_per_call * PAYLOAD / 4];
            values[0] = i32::from(is_over.load(Ordering::Relaxed));
            worker.allreduce(&mut values).unwrap();
            if values[0] > 0 {
                return;
            }
        }
    }

    /// The job's summary, from a recording that is long enough however loaded the machine is.
    fn profile(self, daemon: &Daemon) -> Value {
        let mut seconds = 1;
        self.during(|| {
            wait_for("a recording with 20 calls", || {
                seconds *= 2;
                let summary = daemon.admin(&arguments(daemon, seconds));
                let job = summary["jobs"].as_array().unwrap().last()?;
                (job["call_count"].as_u64() >= Some(20)).then(|| job.clone())
            })
        })
    }
}

/// Makes a test of each function in either format.
macro_rules! in_both_formats {
    ($($test:ident),*) => {
        mod native {
            $(#[test] fn $test() { super::$test(Some("train")) })*
        }
        mod tofino {
            $(#[test] fn $test() { super::$test(None) })*
        }
    };
}

in_both_formats!(
    a_healthy_job_has_no_slow_rank,
    a_late_starter_is_named,
    a_small_window_is_named,
    a_slow_link_is_named,
    a_lossy_worker_is_named,
    each_launch_of_a_job_is_counted_exactly
);

fn arguments(daemon: &Daemon, seconds: u32) -> String {
    format!("profile --seconds {seconds} --out {}/out", daemon.directory().display())
}

fn start_recording(daemon: &Daemon) -> Process {
    let client = Process::spawn(daemon.admin_command(&arguments(daemon, 600)));
    client.wait_for_log("Recording");
    client
}

#[track_caller]
fn assert_names_slow_ranks(job: &Value, expected: &[(&str, usize)]) {
    let pair = |entry: &Value| json!([entry["cause"], entry["rank"]]);
    let findings = job["findings"].as_array().unwrap().iter();
    let accused: Vec<_> = findings.filter(|finding| !finding["rank"].is_null()).map(pair).collect();
    let slow: Vec<_> = job["slow_ranks"].as_array().unwrap().iter().map(pair).collect();
    assert_eq!(json!([accused, slow]), json!([expected, expected]), "{:#}", job["findings"]);
}

fn a_healthy_job_has_no_slow_rank(name: Option<&str>) {
    let loopback = Loopback::claim();
    let job = Job::at(loopback.controller_address(), &[], name).profile(&loopback.serve(""));
    assert_names_slow_ranks(&job, &[]);
    assert_eq!((&job["workers"], &job["window"]), (&json!(WORKERS), &json!(64)));
    let format = if name.is_some() { "native" } else { "tofino" };
    let expected = json!([name.unwrap_or("50099"), 50099, format]);
    assert_eq!(json!([job["name"], job["port"], job["format"]]), expected);
    assert_eq!(job["calls"][5]["bytes"], 256 * PAYLOAD);
    assert!(job["ranks"][2]["packets"].as_u64() >= Some(18 * 256));
}

fn a_late_starter_is_named(name: Option<&str>) {
    let loopback = Loopback::claim();
    let job = Job { late_rank: Some(1), ..Job::at(loopback.controller_address(), &[], name) };
    assert_names_slow_ranks(&job.profile(&loopback.serve("")), &[("late_start", 1)]);
}

fn a_small_window_is_named(name: Option<&str>) {
    let loopback = Loopback::claim();
    let job = Job {
        window: 2,
        packets_per_call: 16,
        ..Job::at(loopback.controller_address(), &[], name)
    };
    let job = job.profile(&loopback.serve(""));
    assert_names_slow_ranks(&job, &[]);
    assert_eq!(job["findings"][0]["cause"], "small_window", "{:#}", job["findings"]);
}

fn a_slow_link_is_named(name: Option<&str>) {
    require_root!();
    let lan = Lan::new(WORKERS);
    let daemon = lan.serve("--backend af-xdp");
    lan.workers[2].sh("tc qdisc add dev eth0 root tbf rate 10mbit burst 2000 limit 1mb");
    let job = Job {
        window: 32,
        packets_per_call: 128,
        ..Job::at(lan.controller_address(), &lan.workers, name)
    };
    assert_names_slow_ranks(&job.profile(&daemon), &[("slow_link", 2)]);
}

fn a_lossy_worker_is_named(name: Option<&str>) {
    require_root!();
    if !has_program("nft") {
        return;
    }
    let lan = Lan::new(WORKERS);
    let daemon = lan.serve("--backend af-xdp");
    lan.workers[0].sh("nft 'add table ip lossy
        add chain ip lossy in { type filter hook input priority 0; }
        add rule ip lossy in udp sport 48864 numgen inc mod 23 0 drop'");
    let job = Job::at(lan.controller_address(), &lan.workers, name).profile(&daemon);
    assert_names_slow_ranks(&job, &[("loss", 0)]);
}

fn each_launch_of_a_job_is_counted_exactly(name: Option<&str>) {
    let loopback = Loopback::claim();
    let daemon = loopback.serve("");
    let mut client = start_recording(&daemon);
    let job = Job::at(loopback.controller_address(), &[], name);
    job.during(|| ());
    let mut alone = Options::new(job.controller.to_string(), 0, 1);
    // A tick must see each launch, and the last must follow the last packet.
    let pause = || thread::sleep(Duration::from_secs(2));
    pause();
    alone.payload = Some(PAYLOAD);
    (alone.job, alone.tofino_format) = (name.map(String::from), name.is_none());
    let mut worker = Worker::join(&alone).unwrap();
    (0..7).for_each(|_| worker.allreduce(&mut [1; 10 * PAYLOAD / 4]).unwrap());
    pause();

    assert!(client.stop(Signal::SIGINT).success().contains("ended before its 600 s"));
    let summary = fs::read(daemon.directory().join("out/summary.json")).unwrap();
    let jobs = &serde_json::from_slice::<Value>(&summary).unwrap()["jobs"];
    assert_eq!(json!([jobs[0]["workers"], jobs[1]["workers"]]), json!([WORKERS, 1]));
    assert_eq!(jobs[1]["call_count"], 7);
    assert_eq!(jobs[1]["ranks"][0]["packets"], worker.statistics().packets_sent);
}

#[test]
fn reduce_scatters_and_all_gathers_are_named_and_counted() {
    let loopback = Loopback::claim();
    let daemon = loopback.serve("");
    let mut client = start_recording(&daemon);
    let options = |rank| {
        let mut options = Options::new(loopback.controller_address().to_string(), rank, WORKERS);
        options.job = Some("segments".into());
        options
    };
    let work = |rank| {
        let mut worker = Worker::join(&options(rank)).unwrap();
        let (mut whole, mut segment) = (vec![1.0_f32; WORKERS * 3200], vec![0.0; 3200]);
        for _ in 0..4 {
            worker.reduce_scatter(&whole, &mut segment, Reduction::mxfp8_on_wire(Op::Avg)).unwrap();
            worker.all_gather(&segment, &mut whole).unwrap();
        }
        worker
    };
    let _workers = thread::scope(|scope| {
        [0, 1, 2].map(|rank| scope.spawn(move || work(rank))).map(|it| it.join().unwrap())
    });

    // A segment takes 3300 bytes as MXFP8. A rank gives and gets only its own part of each call.
    let (sent, received) = (4 * (3 * 3300 + 12_800), 4 * (3300 + 2 * 12_800));
    wait_until("the tables to count all values", || {
        let rows = daemon.admin("show workers");
        (0..WORKERS).all(|at| rows[at]["rx_bytes"] == sent && rows[at]["tx_bytes"] == received)
    });
    // A tick must follow the last packet.
    thread::sleep(Duration::from_secs(2));
    let text = client.stop(Signal::SIGINT).success();
    assert!(text.contains("4 × all-gather of f32 ("), "{text}");
    let summary = fs::read(daemon.directory().join("out/summary.json")).unwrap();
    let job = &serde_json::from_slice::<Value>(&summary).unwrap()["jobs"][0];
    let expected = json!([
        {"collective": "all-gather", "type": "f32", "count": 4, "bytes": 4 * 3 * 12_800},
        {"collective": "reduce-scatter", "type": "f32 as mxfp8", "count": 4, "bytes": 4 * 3 * 3300},
    ]);
    assert_eq!(job["kinds"], expected);
    assert_eq!(job["ranks"][1]["bytes"], sent);
}

#[test]
fn a_native_job_is_told_of_small_packets_only_if_they_are() {
    let loopback = Loopback::claim();
    let daemon = loopback.serve("");
    let advice = |payload| {
        let job = Job { payload, ..Job::at(loopback.controller_address(), &[], Some("train")) };
        let job = job.profile(&daemon);
        let findings = job["findings"].as_array().unwrap().iter();
        (findings.map(|it| it["advice"].as_str().unwrap()).collect::<String>(), job)
    };
    let (text, job) = advice(None);
    assert!(!text.contains("payload") && !text.contains("larger packets"), "{text}");
    assert_eq!(job["payload_bytes"], swml_wire::native::MAX_PAYLOAD);
    assert_eq!(job["calls"][5]["bytes"], 256 * PAYLOAD);
    let (text, _) = advice(Some(256));
    assert!(text.contains("Leave --payload out") && !text.contains("switchml.cfg"), "{text}");
}

#[test]
fn a_name_or_a_port_picks_the_jobs_and_idle_ones_take_no_place() {
    let loopback = Loopback::claim();
    let daemon = loopback.serve("--idle-sleep 1");
    let job =
        |name| Job { packets_per_call: 1, ..Job::at(loopback.controller_address(), &[], name) };
    let mut idle = Options::new(loopback.controller_address().to_string(), 0, 1);
    idle.job = Some("idle".into());
    let _idle: Vec<_> = (0..33).map(|_| Worker::join(&idle).unwrap()).collect();
    let names = |picked: &str| {
        let summary = daemon.admin(&format!("{} --job {picked}", arguments(&daemon, 1)));
        let names = summary["jobs"].as_array().unwrap().iter().map(|job| job["name"].to_string());
        names.collect::<BTreeSet<_>>().into_iter().collect::<String>()
    };
    job(None).during(|| {
        job(Some("<b>")).during(|| {
            wait_until("both jobs to send", || names("50099") == r#""50099""<b>""#);
            wait_until("only the named one to show", || names("'<b>'") == r#""<b>""#);
        });
    });
    let page = fs::read_to_string(daemon.directory().join("out/report.html")).unwrap();
    assert!(page.contains("Job &lt;b&gt;") && !page.contains("Job <b>"));
}

#[test]
fn recording_stops_when_its_client_is_killed() {
    let loopback = Loopback::claim();
    let daemon = loopback.serve("");
    let mut client = start_recording(&daemon);
    daemon.try_admin(&arguments(&daemon, 1)).failure(&["another profile"]);
    client.stop(Signal::SIGKILL);
    let next = wait_for("the daemon to be free", || {
        Some(daemon.try_admin(&arguments(&daemon, 1))).filter(|next| next.status.success())
    });
    assert!(next.stdout.contains("No job sent anything"));
    daemon.try_admin(&format!("{} --job 7", arguments(&daemon, 1))).failure(&["7", "50099"]);
}

#[test]
fn a_daemon_that_stops_leaves_what_was_recorded() {
    let loopback = Loopback::claim();
    let mut daemon = loopback.serve("");
    let mut client = start_recording(&daemon);
    daemon.stop(Signal::SIGKILL);
    client.wait().failure(&["ended early", "closed the connection"]);
    assert!(daemon.directory().join("out/report.html").is_file());
}

#[test]
fn each_daemon_of_a_spread_job_names_the_late_starter() {
    let subnets = [(); 2].map(|()| Loopback::claim());
    let daemons = subnets.each_ref().map(|subnet| subnet.serve("--idle-sleep 1"));
    let job = Job {
        late_rank: Some(1),
        second_controller: Some(subnets[1].controller_address()),
        ..Job::at(subnets[0].controller_address(), &[], Some("train"))
    };
    for daemon in &daemons {
        let job = job.profile(daemon);
        assert_names_slow_ranks(&job, &[("late_start", 1)]);
        assert!(job["share"].as_f64().is_some_and(|share| share > 0.0 && share < 1.0));
        let page = fs::read_to_string(daemon.directory().join("out/report.html")).unwrap();
        assert!(page.contains("is spread over several shares"));
    }
}
