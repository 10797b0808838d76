//! The Tofino controller's commands, with its arguments.

use std::{net::Ipv4Addr, ops::Range};

use anyhow::Result;
use serde_json::json;
use swml_admin::{
    Request,
    report::{Forwarding, QueuePair, SlotSet},
    text::{Cell, table},
};
use swml_config::UnicastMac;
use swml_wire::{MacAddr, Transport};

use crate::{
    admin_client::Daemon,
    commands::{reset, set},
    output::remark_line,
};

/// How many slots are shown unless a count is given.
const DEFAULT_SLOTS: usize = 8;

#[derive(clap::Subcommand)]
#[command(rename_all = "snake_case")]
pub enum Command {
    /// Show the ports, or one: an interface's name, or N or N/0 for the Nth
    ShowPorts { port: Option<String> },
    /// Show the switch's MAC and IP
    ShowSwitchAddress,
    /// Change the switch's MAC and IP
    SetSwitchAddress { mac: UnicastMac, ip: Ipv4Addr },
    /// Show the MAC table, or one entry
    ShowForwardingTable { mac: Option<MacAddr> },
    /// Simulate loss, with probabilities from 0 to 1
    #[command(allow_negative_numbers = true)]
    SetDropProbabilities {
        #[arg(value_parser = set::probability)]
        ingress: f64,
        #[arg(value_parser = set::probability)]
        egress: f64,
    },
    /// Show the probabilities of simulated loss
    ShowDropProbabilities,
    /// Show how many frames simulated loss has dropped
    ShowDroppedPackets { queue_pair: Option<u32> },
    /// Show the UDP workers, or one rank
    ShowUdpWorkers { rank: Option<usize> },
    /// Show the RoCE workers, or one rank
    ShowRdmaWorkers { rank: Option<usize> },
    /// Show each worker's queue pairs: all, the first N, or COUNT from N on
    ShowQueuePairsCounters(Span),
    /// Show which ranks each slot has seen: for 8 slots, the first N, or COUNT from N on
    ShowBitmap(Span),
    /// Show each slot's broadcasts and resends: for 8 slots, the first N, or COUNT from N on
    ShowStatistics(Span),
    /// End every job, and forget its workers and slots
    ResetWorkers,
}

#[derive(clap::Args)]
pub struct Span {
    n: Option<usize>,
    count: Option<usize>,
}

impl Span {
    fn or_first(&self, default: usize) -> Range<usize> {
        match self.n.zip(self.count) {
            Some((start, count)) => start..start.saturating_add(count),
            None => 0..self.n.unwrap_or(default),
        }
    }
}

impl Command {
    pub fn run(self, daemon: &Daemon) -> Result<()> {
        match self {
            Self::ShowPorts { port } => ports(daemon, port.as_deref()),
            Self::ShowSwitchAddress => {
                daemon.status().and_then(|s| daemon.print(&s.address, s.address))
            }
            Self::SetSwitchAddress { mac, ip } => set::address(daemon, mac, ip.into()),
            Self::ShowForwardingTable { mac } => {
                let entries: Vec<Forwarding> = daemon.ask(&Request::Forwarding)?;
                daemon.list(entries.into_iter().filter(|e| mac.is_none_or(|mac| e.mac == mac)))
            }
            Self::SetDropProbabilities { ingress, egress } => {
                set::loss(daemon, ingress, egress, None)
            }
            Self::ShowDropProbabilities => {
                daemon.status().and_then(|s| daemon.print(&s.loss, s.loss))
            }
            Self::ShowDroppedPackets { queue_pair } => dropped(daemon, queue_pair),
            Self::ShowUdpWorkers { rank } => workers(daemon, Transport::Udp, rank),
            Self::ShowRdmaWorkers { rank } => workers(daemon, Transport::Roce, rank),
            Self::ShowQueuePairsCounters(span) => {
                let queues = span.or_first(usize::MAX);
                daemon.list_from(&Request::QueuePairs, |pair: &QueuePair| {
                    queues.contains(&pair.queue)
                })
            }
            Self::ShowBitmap(span) => slots(daemon, &span, |sets| {
                let seen = |number| {
                    let set = sets.iter().find(|set| set.set == number);
                    set.map_or("-".into(), |set| set.seen.clone())
                };
                [(">SET 0", seen(0)), (">SET 1", seen(1))]
            }),
            Self::ShowStatistics(span) => slots(daemon, &span, |sets| {
                let sum = |of: fn(&SlotSet) -> u32| {
                    sets.iter().map(of).map(u64::from).sum::<u64>().to_string()
                };
                [(">BROADCAST", sum(|set| set.completed)), (">RESENT", sum(|set| set.resent))]
            }),
            Self::ResetWorkers => reset::reset(daemon, None),
        }
    }
}

fn ports(daemon: &Daemon, wanted: Option<&str>) -> Result<()> {
    let number = wanted.and_then(|text| text.trim_end_matches("/0").parse::<usize>().ok());
    let ports = (1..).zip(daemon.status()?.ports);
    let ports =
        ports.filter(|(n, port)| number == Some(*n) || wanted.is_none_or(|w| w == port.name));
    daemon.list(ports.map(|(_, port)| port))
}

fn workers(daemon: &Daemon, transport: Transport, rank: Option<usize>) -> Result<()> {
    let mut workers = daemon.status()?.workers;
    workers.retain(|w| w.transport == transport && rank.is_none_or(|rank| w.rank == rank));
    daemon.list(workers)
}

fn dropped(daemon: &Daemon, queue_pair: Option<u32>) -> Result<()> {
    if queue_pair.is_some() {
        remark_line(
            "Frames are lost before they are read, so these totals cover every queue pair.",
        );
    }
    let drops = daemon.status()?.drops;
    daemon.list(drops.into_iter().filter(|drops| drops.reason.ends_with("simulated_loss")))
}

/// Prints a row for each slot, with two cells made from its sets. A native slot has only one.
fn slots(daemon: &Daemon, span: &Span, cells: fn(&[SlotSet]) -> [Cell; 2]) -> Result<()> {
    let is_wanted = |set: &SlotSet| span.or_first(DEFAULT_SLOTS).contains(&set.slot.into());
    let sets: Vec<_> = daemon.rows(&Request::Slots, is_wanted)?.collect::<Result<_, _>>()?;
    let rows = sets.chunk_by(|a, b| (&a.job, a.slot) == (&b.job, b.slot)).map(|sets| {
        [[("JOB", sets[0].job.to_string()), (">SLOT", sets[0].slot.to_string())], cells(sets)]
            .concat()
    });
    daemon.print(&json!(sets), table(rows, "None of those slots has been used."))
}
