//! Every way to lose something: the pipeline's verdicts, and what happens outside the pipeline.

use swml_control::{PortSnapshot, Snapshot};

use crate::{report::Drops, status::runs, watch::Tallies};

/// A loss that a port counts. It cannot be laid at a rank's door.
pub struct PortLoss {
    pub reason: &'static str,
    count: fn(&PortSnapshot) -> u64,
    explanation: &'static str,
}

pub const PORT_LOSSES: [PortLoss; 7] = [
    PortLoss {
        reason: "rx_error",
        count: |port| port.status.rx_errors,
        explanation: "Longer than the port's MTU, or damaged. Give every link the same MTU, or use \
                      a smaller payload.",
    },
    PortLoss {
        reason: "rx_overrun",
        count: |port| port.status.rx_overruns,
        explanation: "A receive ring was full. Raise --ring-size, add --cores, or use smaller \
                      windows.",
    },
    PortLoss {
        reason: "tx_blocked",
        count: |port| port.counters.tx_blocked,
        explanation: "The port had no room to transmit for too long: its link is paused or too slow.",
    },
    PortLoss {
        reason: "tx_link_down",
        count: |port| port.counters.tx_link_down,
        explanation: "Not sent, because the port's link was down.",
    },
    PortLoss {
        reason: "tx_too_long",
        count: |port| port.counters.tx_too_long,
        explanation: "Not sent, because it exceeds the port's MTU. Raise that, or use a \
                      smaller payload.",
    },
    PortLoss {
        reason: "tx_error",
        count: |port| port.status.tx_errors,
        explanation: "The kernel or the device refused it or dropped it, as a full queue does. Check \
`tc -s qdisc` and `ip -s link`.",
    },
    PortLoss {
        reason: "tx_simulated_loss",
        count: |port| port.counters.tx_simulated_loss,
        explanation: "Dropped on its way out by `swml set loss`.",
    },
];

/// Always the same reasons, in the same order.
pub fn of(snapshot: &Snapshot, tallies: &Tallies) -> Vec<Drops> {
    let verdicts = snapshot.verdicts.iter().filter(|(verdict, _)| verdict.is_drop());
    let verdicts = verdicts.map(|(verdict, count)| (verdict.name(), count, verdict.help()));
    let at_ports = PORT_LOSSES
        .iter()
        .map(|loss| (loss.reason, snapshot.ports.iter().map(loss.count).sum(), loss.explanation));
    let ranks = runs(snapshot).flat_map(|(_, run)| &run.reading.ranks);
    let others = [
        (
            "reply_withheld",
            ranks.map(|rank| rank.counters.replies_withheld).sum(),
            "A RoCE result that would have landed at the wrong offset, in a current job. The worker \
             must ask again.",
        ),
        (
            "event_lost",
            tallies.lost_events,
            "An event, not a frame: a plugin or the --events file was too slow, or the disk full.",
        ),
    ];
    let report = |(reason, count, explanation): (&str, u64, &str)| Drops {
        reason: reason.into(),
        count,
        per_second: 0,
        last_seconds: None,
        explanation: explanation.into(),
    };
    verdicts.chain(at_ports).chain(others).map(report).collect()
}
