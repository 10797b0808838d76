//! The columns of each table in `swml show` and `swml top`.

use std::fmt::{self, Debug, Display};

use super::{
    table::{Listed, si},
    waiting::rank_list,
};
use crate::report::*;

macro_rules! cells {
    ($($cell:expr),* $(,)?) => { vec![$($cell.to_string()),*] };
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
    #[rustfmt::skip]
    const HEADINGS: &[&str] = &[
        "PORT", "LINK", "MODE", ">MTU", ">RX PKTS", ">TX PKTS", ">RX BYTES", ">TX BYTES",
        ">RX PKT/S", ">TX PKT/S", ">RX BIT/S", ">TX BIT/S", ">DROPS",
    ];
    const NONE: &str = "No such port.";

    fn cells(&self) -> Vec<String> {
        let Self { counters, rates, .. } = self;
        cells![
            self.name,
            if self.fault.is_some() && self.link == LinkState::Up {
                "faulty".into()
            } else {
                word(self.link)
            },
            self.mode,
            self.mtu,
            counters.rx_packets,
            counters.tx_packets,
            si(counters.rx_bytes),
            si(counters.tx_bytes),
            si(rates.rx_packets_per_second),
            si(rates.tx_packets_per_second),
            si(rates.rx_bits_per_second),
            si(rates.tx_bits_per_second),
            counters.rx_errors + counters.rx_discards + counters.rx_overruns + counters.tx_discards,
        ]
    }
}

impl Listed for Job {
    #[rustfmt::skip]
    const HEADINGS: &[&str] = &[
        "JOB", "STATE", "TYPE", ">RANKS", ">PAYLOAD", ">SLOTS", ">RX PKTS", ">RX BYTES",
        ">RX PKT/S", ">RX BIT/S", ">RETRANS", ">DROPS",
    ];
    const NONE: &str = "No jobs.";

    fn cells(&self) -> Vec<String> {
        cells![
            self.job,
            word(self.state),
            word(self.transport),
            format!("{}/{}", self.registered, self.workers),
            or_dash(self.payload_bytes),
            self.slots_used,
            self.traffic.rx_packets,
            si(self.traffic.rx_bytes),
            si(self.rates.rx_packets_per_second),
            si(self.rates.rx_bits_per_second),
            self.retransmissions,
            self.dropped,
        ]
    }
}

impl Listed for Worker {
    #[rustfmt::skip]
    const HEADINGS: &[&str] = &[
        "JOB", ">RANK", "IP", "PORT", ">SILENT", ">RX PKT/S", ">RX BIT/S", ">RETRANS", ">DROPS",
        ">RX PKTS", ">TX PKTS", ">RX BYTES", ">TX BYTES", "MAC", ">DSCP", ">RX CNPS", ">TX CNPS",
    ];
    const NONE: &str = "No workers.";

    fn cells(&self) -> Vec<String> {
        cells![
            self.job,
            self.rank,
            self.ip,
            or_dash(self.port.as_ref()),
            seconds(self.last_heard_seconds),
            si(self.rates.rx_packets_per_second),
            si(self.rates.rx_bits_per_second),
            self.retransmissions,
            self.drops.values().sum::<u64>(),
            self.traffic.rx_packets,
            self.traffic.tx_packets,
            si(self.traffic.rx_bytes),
            si(self.traffic.tx_bytes),
            self.mac,
            or_dash(self.dscp),
            self.totals.cnps_received,
            self.totals.cnps_sent,
        ]
    }
}

impl Listed for Core {
    #[rustfmt::skip]
    const HEADINGS: &[&str] = &[
        "CORE", ">CPU", ">LOAD", ">PKTS", ">PKT/S", ">PER BURST", ">HANDED OFF", ">HANDED IN",
        ">STALLS",
    ];
    const NONE: &str = "No cores.";

    fn cells(&self) -> Vec<String> {
        cells![
            self.core,
            self.cpu,
            format!("{:.0}%", 100.0 * self.load),
            self.counters.packets,
            si(self.packets_per_second),
            or_dash(
                (self.counters.packets + self.counters.handed_in).checked_div(self.counters.bursts)
            ),
            self.handed_off,
            self.counters.handed_in,
            self.counters.handoff_stalls,
        ]
    }
}

impl Listed for Drops {
    const HEADINGS: &[&str] = &["REASON", ">COUNT", ">PER S", ">LAST", "EXPLANATION"];
    const NONE: &str = "Nothing has been dropped.";

    fn cells(&self) -> Vec<String> {
        cells![
            self.reason,
            self.count,
            si(self.per_second),
            seconds(self.last_seconds),
            self.explanation
        ]
    }
}

impl Listed for QueuePair {
    #[rustfmt::skip]
    const HEADINGS: &[&str] = &[
        "JOB", ">RANK", ">QUEUE", "SWITCH QPN", "WORKER QPN", ">PKTS", ">MESSAGES", ">SEQ ERRORS",
    ];
    const NONE: &str = "No queue pairs.";

    fn cells(&self) -> Vec<String> {
        cells![
            self.job,
            self.rank,
            self.queue,
            format!("{:#08x}", self.switch_qpn),
            format!("{:#08x}", self.worker_qpn),
            self.packets,
            self.messages,
            self.sequence_violations,
        ]
    }
}

impl Listed for SlotSet {
    const HEADINGS: &[&str] =
        &["JOB", ">SLOT", ">SET", ">SEEN", ">AGE", ">COMPLETED", ">RESENT", "WAITS FOR"];
    const NONE: &str = "No slots are in use.";

    fn cells(&self) -> Vec<String> {
        let (age, missing) = (seconds(self.age_seconds), rank_list(&self.missing_ranks));
        cells![self.job, self.slot, self.set, self.seen, age, self.completed, self.resent, missing]
    }
}

impl Listed for Forwarding {
    const HEADINGS: &[&str] = &["MAC", "PORT", "ORIGIN"];
    const NONE: &str = "No entries.";

    fn cells(&self) -> Vec<String> {
        let origin = match &self.heard_on {
            Some(port) => &format!("configured, but heard on {port}"),
            None if self.permanent => "configured",
            None => "learned",
        };
        cells![self.mac, self.port, origin]
    }
}

impl Display for Address {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Switch MAC: {} IP: {}", self.mac, self.ip)
    }
}

impl Display for Loss {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [ingress, egress] = [self.ingress, self.egress].map(|p| 100.0 * p);
        write!(
            out,
            "Simulated loss: ingress {ingress:.2}%, egress {egress:.2}%, seed {}",
            self.seed
        )
    }
}
