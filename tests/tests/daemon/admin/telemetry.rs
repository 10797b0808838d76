//! Events, plugins, metrics and logs.

use std::{
    fs,
    io::{Read, Write},
    net::{SocketAddr, TcpStream},
    path::PathBuf,
};

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use swml_tests::{Daemon, Loopback, Netns, require_root, wait_for, wait_until};
use tempfile::TempDir;

use super::{assert_has, assert_says, await_drops, await_row, show};
use crate::{
    rig::{Backend, Rig},
    traffic::{Round, UdpJob},
};

const PLUGIN_SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../engine/events/plugin");

pub(super) struct EventFile(TempDir);

impl EventFile {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn path(&self) -> PathBuf {
        self.0.path().join("events")
    }

    pub fn flags(&self, interval: f64) -> String {
        format!("--events {:?} --event-interval {interval}", self.path())
    }

    /// The whole lines so far in which `key` is `name`.
    pub fn with(&self, key: &str, name: &str) -> Vec<Value> {
        let text = fs::read_to_string(self.path()).unwrap();
        let lines = text.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        lines
            .map(|line| line.parse::<Value>().unwrap())
            .filter(|event| event[key] == name)
            .collect()
    }

    #[track_caller]
    pub fn await_trap(&self, name: &str) -> Value {
        wait_for(name, || self.with("trap", name).pop())
    }

    fn total(&self, event: &str, key: &str) -> u64 {
        self.with("event", event).iter().map(|event| event[key].as_u64().unwrap()).sum()
    }
}

/// Makes an HTTP request, and returns the status code and the body.
pub fn get(netns: &Netns, address: SocketAddr, request: &str) -> (String, String) {
    let mut stream = netns.run(|| TcpStream::connect(address).unwrap());
    write!(stream, "{request} HTTP/1.1\r\nHost: swml\r\n\r\n").unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).unwrap();
    let (head, body) = response.split_once("\r\n\r\n").unwrap();
    (head["HTTP/1.1 ".len()..][..3].into(), body.into())
}

#[test]
fn port_events_add_up_to_the_totals() {
    let events = EventFile::new();
    let mut rig = Rig::new(Backend::Loopback, &events.flags(0.02));
    let job = UdpJob::start(&rig, 2, 256);
    for turn in 0..3 {
        job.complete(&rig, Round::nth(0, turn));
        wait_until("a reading", || events.total("port_data", "tx_packets") > 2 * u64::from(turn));
    }
    rig.send(&UdpJob { bytes: 512, ..job }.request(0, Round::nth(1, 0)));
    await_drops(&rig.daemon, "wrong_size");
    let port = show(&rig.daemon, "ports").remove(0);
    rig.daemon.stop(Signal::SIGTERM).success();

    assert_has(&port, json!({"rx_packets": 7, "tx_packets": 6, "rx_discards": 1}));
    for name in ["port_data", "port_errors", "port_wait"] {
        let first = events.with("event", name).remove(0);
        assert!(first["port"] == "lo" && first["time"].is_string());
        assert!(first["interval_ns"].as_u64() >= Some(20_000_000));
        for key in first.as_object().unwrap().keys().filter(|key| port[key].is_u64()) {
            assert_eq!(port[key], events.total(name, key), "{key}");
        }
    }
    assert_eq!(events.with("event", "fabric_up").len(), 1);
}

#[test]
fn traps_follow_a_job() {
    let events = EventFile::new();
    let rig = Rig::new(Backend::Loopback, &format!("{} --stall-after 0.1", events.flags(60.0)));
    rig.send(&UdpJob::start(&rig, 2, 256).request(0, Round::nth(0, 0)));
    let stall = events.await_trap("job_stalled");
    assert_has(&stall, json!({"event": "trap", "job": 50099, "missing_ranks": [1]}));
    assert_says(stall["cause"].as_str().unwrap(), &["never heard from"]);
    assert_has(&events.await_trap("worker_joined"), json!({"rank": 1, "ip": rig.worker(1).ip}));

    UdpJob::start(&rig, 1, 256);
    assert_eq!(events.await_trap("job_replaced")["job"], 50099);
    assert_eq!(events.with("trap", "worker_left").len(), 2);
}

#[test]
fn links_make_traps_and_decide_health() {
    require_root!();
    let events = EventFile::new();
    let rig =
        Rig::new(Backend::AfPacket, &format!("{} --metrics 127.0.0.1:9464", events.flags(0.05)));
    let health = || get(&rig.host, "127.0.0.1:9464".parse().unwrap(), "GET /healthz");
    assert_eq!(health(), ("200".into(), "ok\n".into()));

    rig.far().sh("ip link set eth0 down");
    assert_has(&events.await_trap("link_down"), json!({"port": "eth0", "vanished": false}));
    assert_eq!(health(), ("503".into(), "every link is down\n".into()));
    rig.far().sh("ip link set eth0 up");
    events.await_trap("link_up");
    wait_until("the fabric to be up again", || events.with("event", "fabric_up").len() == 2);
    wait_until("a reading", || events.total("port_errors", "link_downs") == 1);

    rig.far().sh("ip link delete eth0");
    wait_until("it to vanish", || events.await_trap("link_down")["vanished"] == true);
    assert_says(&health().1, &["is gone"]);
}

#[test]
fn the_sample_plugin_hears_everything_up_to_the_last_reading() {
    let (subnet, directory) = (Loopback::claim(), TempDir::new().unwrap());
    let host = Netns::machine();
    host.sh(&format!(
        "cc -shared -fPIC -o {:?}/sample.so '{PLUGIN_SOURCES}/sample.c'",
        directory.path()
    ));
    let mut command = host
        .swml(&format!("serve {} --plugin sample.so --event-interval 3600", subnet.arguments()));
    command.current_dir(&directory);
    let mut daemon = Daemon::spawn(&host, command);
    daemon.wait_until_ready();

    daemon.controller().udp_session(subnet.worker(0).udp_session(0, 1, 256)).unwrap();
    let socket = std::net::UdpSocket::bind((subnet.worker(0).ip, 0)).unwrap();
    socket.send_to(b"short", (subnet.switch_ip(), 0xbee0)).unwrap();
    await_drops(&daemon, "truncated");
    let output = daemon.stop(Signal::SIGTERM).success();
    assert_says(&output, &[r#""trap":"worker_joined""#, "5 events, 1 packets received"]);
}

#[test]
fn a_full_disk_costs_events_and_no_sums() {
    let rig = Rig::new(Backend::Loopback, "--events /dev/full --event-interval 0.01");
    let job = UdpJob::start(&rig, 2, 256);
    await_drops(&rig.daemon, "event_lost");
    job.complete(&rig, Round::nth(0, 0));
    rig.daemon.wait_for_log("No space left");
    assert_eq!(rig.daemon.log().matches("No space left").count(), 1);
}

#[test]
fn metrics_hold_counters_and_slot_latency() {
    let rig = Rig::new(Backend::Loopback, "--metrics {ip}:9464");
    let job = UdpJob::start(&rig, 2, 256);
    job.complete(&rig, Round::nth(0, 0));
    job.complete_despite(&rig, Round::nth(0, 1), || {
        await_row(&rig.daemon, "waiting", |job| job["waiting_seconds"].as_f64() > Some(0.1));
    });
    let address = (rig.switch.ip, 9464).into();
    let (status, text) = get(&rig.host, address, "GET /metrics?x=1");
    assert_eq!(status, "200");
    let value = |series: &str| -> f64 {
        let found = text.lines().find_map(|line| line.strip_prefix("swml_")?.strip_prefix(series));
        found.unwrap_or_else(|| panic!("no {series} in:\n{text}")).trim().parse().unwrap()
    };
    assert_eq!(value(r#"port_rx_packets_total{port="lo"}"#), 4.0);
    assert_eq!(value(r#"frames_total{verdict="completed"}"#), 2.0);
    assert_eq!(value(r#"drops_total{reason="wrong_size"}"#), 0.0);
    assert_eq!(value(r#"worker_tx_packets_total{swml_job="50099",rank="1"}"#), 2.0);
    assert_eq!(value(r#"slot_completion_seconds_bucket{swml_job="50099",le="+Inf"}"#), 2.0);
    assert!(value(r#"slot_completion_seconds_bucket{swml_job="50099",le="0.067108864"}"#) <= 1.0);
    assert!(value(r#"slot_completion_seconds_sum{swml_job="50099"}"#) > 0.1);

    for (request, expected) in [("GET /", "404"), ("POST /metrics", "405"), ("\x01", "400")] {
        assert_eq!(get(&rig.host, address, request).0, expected);
    }
    let second = format!("serve {} --metrics {address}", Loopback::claim().arguments());
    Daemon::spawn(&rig.host, rig.host.swml(&second)).wait().failure(&["--metrics", "in use"]);
}

#[test]
fn a_ports_name_stays_text_in_metrics() {
    require_root!();
    let host = Netns::private();
    host.sh(r#"ip link add 'a"\b' up type veth peer name far; ip link set far up"#);
    let flags =
        r#"--interface 'a"\b' --backend af-packet --ip 198.18.0.254 --metrics 127.0.0.1:9464"#;
    let _daemon = Daemon::start(&host, flags);
    let (_, text) = get(&host, "127.0.0.1:9464".parse().unwrap(), "GET /metrics");
    assert_says(&text, &[r#"swml_port_up{port="a\"\\b"}"#]);
}

#[test]
fn a_log_file_has_no_colours() {
    let subnet = Loopback::claim();
    let log = subnet.serve("").stop(Signal::SIGTERM).stderr;
    assert!(log.contains("ready") && !log.contains('\u{1b}'), "{log:?}");
}

#[test]
fn the_tofinos_flags_work_and_logs_can_be_json() {
    let subnet = Loopback::claim();
    let ports = concat!(env!("CARGO_MANIFEST_DIR"), "/../config/ports.yaml");
    let own = subnet.arguments().replace("--ip", "--switch-ip");
    let mut daemon = Daemon::start(
        &Netns::machine(),
        &format!(
            "{own} --switch-mac 00:11:22:33:44:55 --ports '{ports}' --enable-folded-pipe \
         --log-level WARNING --log-format json"
        ),
    );
    let log = daemon.stop(Signal::SIGTERM).stderr;
    assert!(log.lines().all(|line| line.parse::<Value>().unwrap()["level"] == "WARN"));
    assert_says(
        &log,
        &["--enable-folded-pipe has no effect", "fec and autoneg in --ports have no"],
    );
}
