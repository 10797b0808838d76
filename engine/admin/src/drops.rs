//! Every way to lose something: the pipeline's verdicts, and what happens outside the pipeline.

use swml_control::Snapshot;
use swml_cores::PortCounters;
use swml_switch::{Counter, MemberTotals, Published};

use crate::{log, report::Drops};

const RX_ERROR: &str = "Longer than the port's MTU, or damaged. Give every link the same MTU, or \
                        use a smaller payload.";
const RX_OVERRUN: &str =
    "A receive ring was full. Raise --ring-size, add --cores, or use smaller windows.";
const EVENT_LOST: &str =
    "An event, not a frame: a plugin or the --events file was too slow, or the disk full.";
const LOG_LINE_LOST: &str =
    "A line of the log, not a frame: standard error was not being read, or was closed or full.";

/// Always returns the same reasons, in the same order.
pub fn of(snapshot: &Snapshot, lost_events: u64) -> Vec<Drops> {
    let verdicts = snapshot.verdicts.iter().filter(|(verdict, _)| verdict.is_drop());
    let mut ranks = MemberTotals::default();
    for rank in snapshot.launches().flat_map(|(_, launch)| &launch.reading.ranks) {
        ranks += &rank.counters.totals;
    }
    (verdicts.map(|(verdict, count)| row(verdict.name(), count, verdict.help())))
        .chain(at_ports(snapshot))
        .chain(declared(ranks.list()))
        .chain([row("event_lost", lost_events, EVENT_LOST)])
        .chain([row("log_line_lost", log::lost_lines(), LOG_LINE_LOST)])
        .collect()
}

/// Returns the losses that ports count. The switch cannot tell which rank they hit.
pub fn at_ports(snapshot: &Snapshot) -> impl Iterator<Item = Drops> {
    let mut ports = PortCounters::default();
    snapshot.ports.iter().for_each(|port| ports += &port.counters);
    [row("rx_error", ports.rx_errors, RX_ERROR), row("rx_overrun", ports.rx_overruns, RX_OVERRUN)]
        .into_iter()
        .chain(declared(ports.list()))
}

fn declared(counters: impl Iterator<Item = Counter>) -> impl Iterator<Item = Drops> {
    let drops = counters.filter(|counter| counter.published == Published::Drop);
    drops.map(|counter| row(counter.name, counter.value, counter.help))
}

fn row(reason: &str, count: u64, explanation: &str) -> Drops {
    let (reason, explanation) = (reason.into(), explanation.into());
    Drops { reason, count, per_second: 0, last_seconds: None, explanation }
}
