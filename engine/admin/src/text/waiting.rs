//! Says in sentences what jobs wait for.

use swml_membership::rank_list;
use swml_switch::Verdict;

use super::printable;
use crate::report::{MissingRank, RECENT, Status, Waiting};

/// The text of `swml show waiting`.
pub fn waiting(status: &Status) -> String {
    let paragraphs: Vec<_> = status.all_waiting().map(|job| job.sentences().join("\n  ")).collect();
    if paragraphs.is_empty() { nothing_waits(status).join("\n  ") } else { paragraphs.join("\n") }
}

/// Workers can hang without a job that waits: after a reset, or if nothing arrives from any.
fn nothing_waits(status: &Status) -> Vec<String> {
    let mut sentences = vec!["No job is waiting.".to_owned()];
    sentences.extend(status.hints.iter().map(|hint| printable(hint)));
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
            _ if self.in_setup => "in set-up".into(),
            0 => "with no unfinished slot".into(),
            1 => "with 1 unfinished slot".into(),
            slots => format!("with {slots} unfinished slots"),
        };
        let headline =
            format!("Job {} {state} {place}, for {:.1} s.", self.job, self.waiting_seconds);
        let alike = self.ranks.chunk_by(|a, b| a.explanation == b.explanation);
        let causes = alike.map(|ranks| {
            let MissingRank { waiting_seconds, explanation, .. } = &ranks[0];
            let numbers = rank_list(&ranks.iter().map(|rank| rank.rank).collect::<Vec<_>>());
            let noun = if ranks.len() == 1 { "Rank" } else { "Ranks" };
            let mut ips: Vec<_> = ranks.iter().filter_map(|it| Some(it.ip?.to_string())).collect();
            ips.dedup();
            let ip = match &ips[..] {
                [] => String::new(),
                [first, _, _, _, .., last] => format!(" ({first} ... {last})"),
                ips => format!(" ({})", ips.join(", ")),
            };
            let explanation = printable(explanation);
            format!("{noun} {numbers}{ip}, awaited for {waiting_seconds:.1} s: {explanation}")
        });
        let hints = self.explanation.iter().chain(&self.hints).map(|hint| printable(hint));
        [headline].into_iter().chain(causes).chain(hints).collect()
    }
}
