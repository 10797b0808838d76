//! The columns of each table in `swml show` and `swml top`.

use std::fmt::{self, Debug, Display};

use swml_membership::rank_list;

use super::{Cell, Listed, table::si};
use crate::report::*;

macro_rules! cells {
    ($($heading:literal: $value:expr),* $(,)?) => { vec![$(($heading, $value.to_string())),*] };
}

fn word(variant: impl Debug) -> String {
    format!("{variant:?}").to_lowercase()
}

fn or_dash(value: Option<impl Display>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

fn seconds(time: Option<f64>) -> String {
    or_dash(time.map(|seconds| format!("{seconds:.1} s")))
}

impl Listed for Port {
    const NONE: &str = "No such port.";

    fn cells(&self) -> Vec<Cell> {
        let Self { counters, rates, .. } = self;
        let rx_drops = counters.rx_errors + counters.rx_discards + counters.rx_overruns;
        let is_faulty = self.fault.is_some() && self.link == LinkState::Up;
        cells! {
            "PORT": self.name,
            "LINK": if is_faulty { "faulty".into() } else { word(self.link) },
            "MODE": self.mode,
            ">MTU": self.mtu,
            ">RX PKTS": counters.rx_packets,
            ">TX PKTS": counters.tx_packets,
            ">RX BYTES": si(counters.rx_bytes),
            ">TX BYTES": si(counters.tx_bytes),
            ">RX PKT/S": si(rates.rx_packets_per_second),
            ">TX PKT/S": si(rates.tx_packets_per_second),
            ">RX BIT/S": si(rates.rx_bits_per_second),
            ">TX BIT/S": si(rates.tx_bits_per_second),
            ">DROPS": rx_drops + counters.tx_discards,
        }
    }
}

impl Listed for Job {
    const NONE: &str = "No jobs.";

    fn cells(&self) -> Vec<Cell> {
        cells! {
            "JOB": self.job,
            "STATE": word(self.state),
            "TYPE": word(self.transport),
            ">RANKS": format!("{}/{}", self.registered, self.workers),
            ">PAYLOAD": or_dash(self.payload_bytes),
            ">SLOTS": self.slots_used,
            ">RX PKTS": self.traffic.rx_packets,
            ">RX BYTES": si(self.traffic.rx_bytes),
            ">RX PKT/S": si(self.rates.rx_packets_per_second),
            ">RX BIT/S": si(self.rates.rx_bits_per_second),
            ">RETRANS": self.retransmissions,
            ">DROPS": self.dropped,
            ">SHARE": format!("{:.0}%", 100.0 * self.share),
            "FORMAT": word(self.format),
            ">CONTROLLER": self.job.port,
        }
    }
}

impl Listed for Worker {
    const NONE: &str = "No workers.";

    fn cells(&self) -> Vec<Cell> {
        let silence = seconds(self.last_heard_seconds);
        let ip = match self.reply_ip.filter(|&ip| ip != self.ip) {
            Some(translated) => format!("{} as {translated}", self.ip),
            None => self.ip.to_string(),
        };
        cells! {
            "JOB": self.job,
            ">RANK": self.rank,
            "IP": ip,
            "PORT": or_dash(self.port.as_ref()),
            ">SILENT": if self.left.is_some() { "left".into() } else { silence },
            ">RX PKT/S": si(self.rates.rx_packets_per_second),
            ">RX BIT/S": si(self.rates.rx_bits_per_second),
            ">RETRANS": self.retransmissions,
            ">DROPS": self.drops.values().sum::<u64>(),
            ">RX PKTS": self.traffic.rx_packets,
            ">TX PKTS": self.traffic.tx_packets,
            ">RX BYTES": si(self.traffic.rx_bytes),
            ">TX BYTES": si(self.traffic.tx_bytes),
            "MAC": self.mac,
            ">DSCP": or_dash(self.dscp),
            ">RX CNPS": self.totals.cnps_received,
            ">TX CNPS": self.totals.cnps_sent,
        }
    }
}

impl Listed for Core {
    const NONE: &str = "No cores.";

    fn cells(&self) -> Vec<Cell> {
        let frames = self.counters.packets + self.counters.handed_in;
        cells! {
            "CORE": self.core,
            ">CPU": self.cpu,
            ">LOAD": format!("{:.0}%", 100.0 * self.load),
            ">PKTS": self.counters.packets,
            ">PKT/S": si(self.packets_per_second),
            ">PER BURST": or_dash(frames.checked_div(self.counters.bursts)),
            ">HANDED OFF": self.handed_off,
            ">HANDED IN": self.counters.handed_in,
            ">STALLS": self.counters.handoff_stalls,
        }
    }
}

impl Listed for Drops {
    const NONE: &str = "Nothing has been dropped.";

    fn cells(&self) -> Vec<Cell> {
        cells! {
            "REASON": self.reason,
            ">COUNT": self.count,
            ">PER S": si(self.per_second),
            ">LAST": seconds(self.last_seconds),
            "EXPLANATION": self.explanation,
        }
    }
}

impl Listed for QueuePair {
    const NONE: &str = "No queue pairs.";

    fn cells(&self) -> Vec<Cell> {
        cells! {
            "JOB": self.job,
            ">RANK": self.rank,
            ">QUEUE": self.queue,
            "SWITCH QPN": format!("{:#08x}", self.switch_qpn),
            "WORKER QPN": format!("{:#08x}", self.worker_qpn),
            ">PKTS": self.packets,
            ">MESSAGES": self.messages,
            ">SEQ ERRORS": self.sequence_violations,
        }
    }
}

impl Listed for SlotSet {
    const NONE: &str = "No slots are in use.";

    fn cells(&self) -> Vec<Cell> {
        cells! {
            "JOB": self.job,
            ">SLOT": self.slot,
            ">SET": self.set,
            ">SEEN": self.seen,
            ">AGE": seconds(self.age_seconds),
            ">COMPLETED": self.completed,
            ">RESENT": self.resent,
            "WAITS FOR": rank_list(&self.missing_ranks),
        }
    }
}

impl Listed for Forwarding {
    const NONE: &str = "No entries.";

    fn cells(&self) -> Vec<Cell> {
        let origin = match &self.heard_on {
            Some(port) => &format!("configured, but heard on {port}"),
            None if self.permanent => "configured",
            None => "learned",
        };
        cells! { "MAC": self.mac, "PORT": self.port, "ORIGIN": origin }
    }
}

impl Display for Address {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Switch MAC: {} IP: {}", self.mac, self.ip)
    }
}
