//! Warns, once in a launch, when a worker's timers or its numbering put its results at risk.

use std::collections::BTreeSet;

use swml_switch::Verdict;
use tracing::warn;

use crate::report::{JobLabel, Status, Worker};

const STALE: &str = "a stock UDP worker's stale timers are firing. That is no loss: any finite \
                     `timeout` leaves timers running after a short call. The daemon drops their \
                     packets as stale_timer, but cannot recognise all, and the rest give wrong \
                     sums. On a network that reorders frames, copies from earlier calls count too";
const RETRANSMITTED: &str = "a stock UDP worker has retransmitted, so its results are at risk: it \
                             takes a duplicate reply for progress. A packet was lost, which `swml \
                             show drops` may explain, or its `timeout` ran out while it waited for \
                             another rank. --resend-holdoff MS keeps most duplicates from it";
const REMEDY: &str = "Set `timeout = 1000000000` in its switchml.cfg and keep the path free of \
                      loss, or build the program against swml's own switchml/context.h";
const OWN_NUMBERING: &str = "a rank does not number its packets as the stock worker does, so it is \
                             served as on a Tofino: a late duplicate of its packets gives a wrong \
                             sum";
const KEEP_ORDER: &str = "Keep its path free of reordering";

/// Holds the warnings that have been given, each with its launch.
#[derive(Default)]
pub struct StockWarnings(BTreeSet<((JobLabel, u64), &'static str)>);

impl StockWarnings {
    pub fn check(&mut self, status: &Status) {
        self.0.retain(|(launch, _)| status.jobs.iter().any(|job| job.launch() == *launch));
        for (job, workers) in status.launches() {
            let mut warn_of = |warning, remedy, applies: fn(&Worker) -> bool| {
                if let Some(worker) = workers.iter().find(|worker| applies(worker))
                    && self.0.insert((job.launch(), warning))
                {
                    warn!(job = job.job.port, rank = worker.rank, "{warning}. {remedy}");
                }
            };
            warn_of(OWN_NUMBERING, KEEP_ORDER, |worker| worker.own_numbering);
            warn_of(STALE, REMEDY, |worker| {
                worker.stock && worker.drops.contains_key(Verdict::StaleTimer.name())
            });
            warn_of(RETRANSMITTED, REMEDY, |worker| worker.stock && worker.retransmissions > 0);
        }
    }
}
