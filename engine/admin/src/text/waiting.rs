//! Says in sentences what jobs wait for.

use swml_switch::Verdict;

use super::printable;
use crate::report::{MissingRank, Status, Waiting};

/// Drops that are older than this many seconds are not offered as a cause.
const RECENT: f64 = 300.0;

/// The text of `swml show waiting`.
pub fn waiting(status: &Status) -> String {
    let paragraphs: Vec<_> = status.all_waiting().map(|job| job.sentences().join("\n  ")).collect();
    if paragraphs.is_empty() { nothing_waits(status).join("\n  ") } else { paragraphs.join("\n") }
}

/// When all ranks share a fault, none of their frames reaches a slot, and so no slot waits.
fn nothing_waits(status: &Status) -> Vec<String> {
    let mut sentences = vec!["No job is waiting.".to_owned()];
    for job in &status.jobs {
        let workers = status.workers.iter().filter(|worker| worker.job == job.job);
        let unheard = workers.filter(|worker| worker.last_heard_seconds.is_none());
        let ranks = rank_list(&unheard.map(|worker| worker.rank).collect::<Vec<_>>());
        if !ranks.is_empty() {
            sentences.push(format!("Job {} has had no frame from these ranks: {ranks}.", job.job));
        }
    }
    for drops in status.drops.iter().filter(|drops| drops.reason != Verdict::NotForUs.name()) {
        if let Some(last) = drops.last_seconds.filter(|&last| last < RECENT) {
            let (reason, count, explanation) = (&drops.reason, drops.count, &drops.explanation);
            sentences
                .push(format!("Dropped {last:.0} s ago: {reason} ({count} so far). {explanation}"));
        }
    }
    sentences
}

impl Waiting {
    /// Returns a headline, and then a sentence for each cause and each hint.
    pub fn sentences(&self) -> Vec<String> {
        let state = if self.stalled { "is stalled" } else { "is waiting" };
        let place = match self.unfinished_slots {
            0 => "in set-up".into(),
            1 => "with 1 unfinished slot".into(),
            slots => format!("with {slots} unfinished slots"),
        };
        let headline =
            format!("Job {} {state} {place}, for {:.1} s.", self.job, self.waiting_seconds);
        let alike = self.ranks.chunk_by(|a, b| (a.ip, &a.explanation) == (b.ip, &b.explanation));
        let causes = alike.map(|ranks| {
            let MissingRank { ip, waiting_seconds, explanation, .. } = &ranks[0];
            let numbers = rank_list(&ranks.iter().map(|rank| rank.rank).collect::<Vec<_>>());
            let noun = if ranks.len() == 1 { "Rank" } else { "Ranks" };
            let ip = ip.map_or(String::new(), |ip| format!(" ({ip})"));
            format!("{noun} {numbers}{ip}, awaited for {waiting_seconds:.1} s: {explanation}")
        });
        let hints = self.hints.iter().map(|hint| printable(hint));
        [headline].into_iter().chain(causes).chain(hints).collect()
    }
}

/// Writes sorted ranks as ranges, such as `0,2-5`.
pub(super) fn rank_list(ranks: &[usize]) -> String {
    let ranges = ranks.chunk_by(|a, b| a + 1 == *b).map(|range| match range {
        [first, .., last] => format!("{first}-{last}"),
        _ => range[0].to_string(),
    });
    ranges.collect::<Vec<_>>().join(",")
}
