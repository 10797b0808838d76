//! What in a switchml.cfg makes the stock worker abort, hang or return wrong sums.

use swml_wire::{MAX_SLOTS, MAX_WORKERS};

use super::{StockConfig, flag};
use crate::{CoreList, DEFAULT_RING_SIZE};

/// In milliseconds this is over 11 days, in which no timer fires.
const ENDLESS_TIMEOUT: f64 = 1e9;

#[derive(Debug, Default)]
pub struct Advice {
    pub dangers: Vec<String>,
    pub notes: Vec<String>,
}

impl StockConfig {
    pub fn advice(&self) -> Advice {
        let mut advice = Advice::default();
        if self.was_cleaned {
            advice.dangers.push(
                "the file has a byte-order mark, UTF-16, no-break spaces or lone CRs, which the \
                 worker can refuse: save it as plain ASCII"
                    .into(),
            );
        }
        self.check_general(&mut advice);
        match self.text("general.backend") {
            "dpdk" => self.check_dpdk(&mut advice),
            "rdma" => self.check_rdma(&mut advice),
            _ => {
                advice.dangers.push(self.about(
                    "general.backend",
                    "sends nothing and makes its sums up: use dpdk or rdma",
                ))
            }
        }
        advice
    }

    fn about(&self, key: &str, text: &str) -> String {
        let ((value, line), name) = (self.find(key), key.rsplit('.').next().unwrap_or(key));
        let place = line.map_or("the default".into(), |line| format!("line {line}"));
        format!("{name} = {value} ({place}) {text}")
    }

    fn check_general(&self, Advice { dangers, notes }: &mut Advice) {
        let [rank, workers, threads, window] =
            ["rank", "num_workers", "num_worker_threads", "max_outstanding_packets"]
                .map(|key| self.number::<usize>(&format!("general.{key}")));
        let mut check = |is_bad: bool, key: &str, text: &str| {
            dangers.extend(is_bad.then(|| self.about(&format!("general.{key}"), text)));
        };
        check(rank >= workers, "rank", "is not below num_workers: ranks count from 0");
        check(workers > MAX_WORKERS, "num_workers", &format!("is over the limit of {MAX_WORKERS}"));
        check(
            !(1..=window).contains(&threads),
            "num_worker_threads",
            "aborts the worker: use from 1 to max_outstanding_packets",
        );
        check(
            self.text("general.backend") != "dummy"
                && ![64, 256].contains(&self.number::<u64>("general.packet_numel")),
            "packet_numel",
            "aborts the worker: use 256 or 64",
        );
        check(
            flag(self.text("general.instant_job_completion")) == Some(true),
            "instant_job_completion",
            "returns without summing: set it to false",
        );
        check(
            self.text("general.prepostprocessor") == "bypass",
            "prepostprocessor",
            "neither sends the values nor stores the sums: use cpu_exponent_quantizer",
        );
        if workers * window > DEFAULT_RING_SIZE {
            let text = format!(
                "for {workers} workers overflows the daemon's default ring of {DEFAULT_RING_SIZE}, \
                 which loses packets: lower it, or raise --ring-size"
            );
            notes.push(self.about("general.max_outstanding_packets", &text));
        }
        if self.text("general.controller_ip").starts_with("127.") {
            notes.push(self.about("general.controller_ip", "finds only a daemon on the same host"));
        }
    }

    fn check_dpdk(&self, Advice { dangers, notes }: &mut Advice) {
        if self.number::<f64>("general.timeout") < ENDLESS_TIMEOUT {
            dangers.push(self.about(
                "general.timeout",
                "can give wrong sums even without loss, since short calls leave timers running \
                 that fire into later ones: set it to 1000000000",
            ));
        } else {
            notes.push(self.about(
                "general.timeout",
                "is the only safe choice, but one lost packet then hangs the job",
            ));
        }
        // Each thread's slots are followed by as many unused ones.
        let threads: usize = self.number("general.num_worker_threads");
        let window: usize = self.number("general.max_outstanding_packets");
        if 2 * window - window / threads.max(1) > MAX_SLOTS {
            let text = format!("needs more than the switch's {MAX_SLOTS} slots: lower it");
            dangers.push(self.about("general.max_outstanding_packets", &text));
        }
        let cores = self.text("backend.dpdk.cores").parse::<CoreList>();
        if !cores.is_ok_and(|cores| cores.0.len() == threads) {
            let text = format!("must list one core for each of the {threads} worker threads");
            dangers.push(self.about("backend.dpdk.cores", &text));
        }
        if self.find("backend.dpdk.worker_ip").1.is_none() {
            let text = "is the same on every host: give each worker its own address";
            dangers.push(self.about("backend.dpdk.worker_ip", text));
        }
    }

    fn check_rdma(&self, Advice { dangers, notes }: &mut Advice) {
        let message: u64 = self.number("backend.rdma.msg_numel");
        if !(message / self.number::<u64>("general.packet_numel").max(1)).is_power_of_two() {
            let text = "is refused: use packet_numel times a power of two";
            dangers.push(self.about("backend.rdma.msg_numel", text));
        }
        let text = "does not choose the IP that the worker registers, which is that of GID 2";
        notes.push(self.about("backend.rdma.gid_index", text));
    }
}
