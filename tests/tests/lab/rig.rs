//! A guest for the daemon, and two hosts for workers on the same Ethernet switch.

use std::{
    ops::Deref,
    time::{Duration, Instant},
};

use serde_json::Value;
use swml_tests::{
    Guest, Hardware, Lan, Nic, Process, Running, Station, Veth, wait_for_within, wait_until,
};

pub const JUMBO_MTU: usize = 9000;
/// The arguments of jobs in the Tofino's format.
pub const TOFINO_UDP: &str = "--tofino-format --transport udp";
pub const TOFINO_ROCE: &str = "--tofino-format --transport roce";
const ELEMENTS: usize = 16_384;

pub struct Rig {
    guest: Guest,
    pub lan: Lan,
}

impl Rig {
    /// The guest's first NIC has this MAC, and workers look for the switch at this address.
    pub const SWITCH: Station = Nic::station(0);

    pub fn new(hardware: Hardware) -> Self {
        Self::boot_with(Guest::boot, hardware)
    }

    pub fn without_drivers(hardware: Hardware) -> Self {
        Self::boot_with(Guest::boot_without_drivers, hardware)
    }

    fn boot_with(boot: fn(&Lan, Hardware) -> Guest, hardware: Hardware) -> Self {
        let lan = Lan::with(2, Veth { mtu: JUMBO_MTU, ..Veth::default() });
        Self { guest: boot(&lan, hardware), lan }
    }

    /// Gives one of the guest's interfaces the switch's address, and brings it up.
    pub fn address(&self, interface: &str) {
        self.sh(&format!("ip address add {}/24 dev {interface}", Self::SWITCH.ip));
        self.bring_up(interface);
    }

    /// Starts the daemon, which must get `mode`, as the doctor must have said.
    #[track_caller]
    pub fn serve_in_mode(&self, interface: &str, mode: &str) -> Running<'_> {
        let report = self.try_sh(&format!("swml doctor --interface {interface} --json")).stdout;
        let daemon = self.serve(&format!("--interface {interface}"));
        assert_eq!(self.port()["mode"], mode);
        let predicted = serde_json::from_str::<Value>(&report).unwrap()["mode"].take();
        assert_eq!(predicted, mode, "the doctor is wrong: {report}");
        daemon
    }

    /// The first row of `swml show ports`.
    #[track_caller]
    pub fn port(&self) -> Value {
        self.admin("show ports")[0].take()
    }

    #[track_caller]
    pub fn wait_for_port(&self, what: &str, condition: impl Fn(&Value) -> bool) -> Value {
        wait_for_within(Guest::TIMEOUT, what, || Some(self.port()).filter(&condition))
    }

    /// A command that waits for the switch's host to answer. A driver is slow to bring its link back
    /// after the daemon has changed its rings.
    pub fn ping() -> String {
        let ping = format!("ping -c 1 -W 1 {}", Self::SWITCH.ip);
        format!("sh -c 'for try in $(seq 50); do {ping} && exit; done; false'")
    }

    /// The arguments of `swml` for one of two ranks, with further `arguments`.
    pub fn rank(rank: usize, arguments: &str) -> String {
        format!(
            "allreduce --controller {} --rank {rank} --workers 2 --elements {ELEMENTS} \
             --timeout 60 --json {arguments}",
            Self::SWITCH.ip
        )
    }

    /// Starts both ranks, each on its own host.
    pub fn start_job(&self, arguments: &str) -> [Process; 2] {
        [0, 1].map(|rank| self.start_rank(rank, arguments))
    }

    fn start_rank(&self, rank: usize, arguments: &str) -> Process {
        let host = &self.lan.workers[rank];
        host.sh(&Self::ping());
        Process::spawn(host.swml(&Self::rank(rank, arguments)))
    }

    /// Waits for a job, whose sums must be right, and returns the ranks' reports.
    #[track_caller]
    pub fn verify(&self, ranks: [Process; 2]) -> [Value; 2] {
        ranks.map(|mut rank| {
            let finished = rank.wait_within(Guest::TIMEOUT);
            if !finished.status.success() {
                let show =
                    "for view in ports drops waiting; do swml show $view; done; dmesg | tail";
                eprintln!("{}", self.try_sh(show).stdout);
            }
            let report = finished.json();
            assert_eq!(report["verified"], true);
            report
        })
    }

    /// Runs a job over UDP and one over RoCE, in packets of `payload` bytes.
    #[track_caller]
    pub fn sums_verify(&self, payload: usize) {
        for transport in ["udp", "roce"] {
            let arguments = format!("--transport {transport} --payload {payload} --iterations 3");
            self.verify(self.start_job(&arguments));
        }
    }

    /// Runs a job with `arguments`, in the middle of which `set_link` takes the link down and brings
    /// it back.
    #[track_caller]
    pub fn sums_verify_across(&self, arguments: &str, set_link: impl Fn(bool)) {
        let sent = || -> u64 {
            let count = self.lan.fabric.sh("cat /sys/class/net/tap0/statistics/rx_packets");
            count.trim().parse().unwrap()
        };
        // A job that ends before the link is down shows nothing, so a longer one follows it.
        let was_interrupted = [50, 200, 800, 3200].into_iter().any(|iterations| {
            let before = sent();
            let mut ranks =
                self.start_job(&format!("{arguments} --payload 1024 --iterations {iterations}"));
            wait_until("results to flow", || sent() > before + 200);
            set_link(false);
            self.wait_for_port("the link to go down", |port| port["link"] == "down");
            let was_interrupted = ranks.iter_mut().all(Process::is_running);
            set_link(true);
            self.verify(ranks);
            self.wait_for_port("the link to come back", |port| port["link"] == "up");
            was_interrupted
        });
        assert!(was_interrupted, "every job ended before the link went down");
    }

    /// Runs native jobs on lent buffers: with a late rank, and across two flaps of `set_link`.
    #[track_caller]
    pub fn lent_buffers_outlast_trouble(&self, set_link: impl Fn(bool)) {
        self.sums_verify_with_a_late_rank();
        (0..2).for_each(|_| self.sums_verify_across("--type f32", &set_link));
        let core = self.admin("show cores")[0].take();
        assert!(core["held"].as_u64() > Some(0) && core["parked"].as_u64() > Some(0), "{core}");
    }

    /// While one job waits for a rank, another must pass more frames than a lane can lend.
    #[track_caller]
    fn sums_verify_with_a_late_rank(&self) {
        // A slow guest may need longer for the other job, so a later rank follows.
        let was_overtaken = [10, 30, 50].into_iter().any(|seconds| {
            let (name, began) = (format!("late{seconds}"), Instant::now());
            let arguments = format!("--job {name} --type f32 --payload 1024 --iterations 1");
            let late = [
                self.start_rank(0, &arguments),
                self.start_rank(1, &format!("{arguments} --delay {seconds}000")),
            ];
            wait_for_within(Guest::TIMEOUT, "the early rank's packets", || {
                let jobs = self.admin("show jobs");
                let job = jobs.as_array()?.iter().find(|job| job["job_name"] == name.as_str());
                let has_packets = job.is_some_and(|job| job["rx_packets"].as_u64() > Some(0));
                (has_packets || began.elapsed().as_secs() >= seconds).then_some(())
            });
            self.verify(self.start_job("--type f32 --payload 1024 --iterations 20"));
            let was_overtaken = began.elapsed() < Duration::from_secs(seconds);
            self.verify(late);
            was_overtaken
        });
        assert!(was_overtaken, "a late rank holds another job up");
    }

    /// Stops the daemon, whose jobs have ended. No packet buffer may be missing.
    #[track_caller]
    pub fn stop_without_leaks(&self, daemon: Running) {
        self.wait_for_port("every lent frame to come back", |port| port["lent_frames"] == 0);
        daemon.stop().success();
        assert!(!daemon.log().contains("leaked"), "{}", daemon.log());
    }
}

impl Deref for Rig {
    type Target = Guest;

    fn deref(&self) -> &Guest {
        &self.guest
    }
}
