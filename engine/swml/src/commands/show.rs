//! `swml show`: one of the daemon's tables.

use std::cmp::Reverse;

use anyhow::Result;
use swml_admin::{
    Request,
    report::{Forwarding, QueuePair, SlotSet},
    text,
};

use crate::admin_client::Daemon;

#[derive(clap::Args)]
pub struct Args {
    what: Topic,
    #[command(flatten)]
    daemon: Daemon,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Topic {
    /// The ranks that each job waits for, and why
    Waiting,
    /// Each reason for dropping a frame, with its count
    Drops,
    /// Links, counters and rates
    Ports,
    /// Each job's state, size and traffic
    Jobs,
    /// Each rank's address, path and traffic
    Workers,
    /// Packets, messages and sequence violations of RoCE queue pairs
    QueuePairs,
    /// The sets of each slot in use
    Slots,
    /// The MAC table
    Forwarding,
    /// The load on each poll core
    Cores,
}

pub fn run(args: Args) -> Result<()> {
    show(&args.daemon, args.what)
}

pub fn show(daemon: &Daemon, topic: Topic) -> Result<()> {
    match topic {
        Topic::Waiting => {
            let status = daemon.status()?;
            daemon.print(&status.waiting, text::waiting(&status))
        }
        Topic::Drops => {
            let mut drops = daemon.status()?.drops;
            drops.sort_by_key(|drops| Reverse(drops.count));
            daemon.list(drops)
        }
        Topic::Ports => daemon.list(daemon.status()?.ports),
        Topic::Jobs => daemon.list(daemon.status()?.jobs),
        Topic::Workers => daemon.list(daemon.status()?.workers),
        Topic::Cores => daemon.list(daemon.status()?.cores),
        Topic::QueuePairs => daemon.list_from::<QueuePair>(&Request::QueuePairs, |_| true),
        Topic::Slots => daemon.list_from::<SlotSet>(&Request::Slots, |_| true),
        Topic::Forwarding => daemon.list(daemon.ask::<Vec<Forwarding>>(&Request::Forwarding)?),
    }
}
