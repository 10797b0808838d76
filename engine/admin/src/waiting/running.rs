//! Jobs that are past their set-up.
//!
//! A job that sends nothing may be resting or over. So it waits only if a slot is unfinished, if a
//! rank keeps trying in vain, or if its path has never been seen to work.

use swml_control::{JobSnapshot, LaunchSnapshot};

use super::{
    Diagnosis, HEAD_START,
    ranks::{COMPLAINT_LIFETIME, Rank},
};
use crate::report::{Cause, MissingRank, Waiting, Worker};

const MAX_ACCOUNTS: usize = 8;

impl Diagnosis<'_> {
    pub(super) fn running(
        &self,
        job: &JobSnapshot,
        launch: &LaunchSnapshot,
        workers: &[Worker],
    ) -> Option<Waiting> {
        let (ranks, accounts) = (self.missing_ranks(job, launch, workers), self.accounts(launch));
        let mut waiting = match self.fault(launch) {
            Some((since, finding)) => Waiting {
                cause: Some(finding.cause),
                explanation: Some(finding.explanation),
                hints: Vec::new(),
                ..self.report(&job.name, self.ago(since), Vec::new())
            },
            None if ranks.is_empty() => {
                let waited = accounts.iter().map(|&(waited, _)| waited).max_by(f64::total_cmp)?;
                let texts: Vec<_> = accounts.into_iter().map(|(_, text)| text).collect();
                Waiting {
                    cause: Some(Cause::WaitsElsewhere),
                    explanation: Some(texts.join(" ")),
                    ..self.report(&job.name, waited, ranks)
                }
            }
            None => {
                let waited = ranks.iter().map(|it| it.waiting_seconds).max_by(f64::total_cmp)?;
                let mut waiting = self.report(&job.name, waited, ranks);
                let span = self.ago(launch.started).min(waited + HEAD_START);
                waiting.hints.extend(accounts.into_iter().map(|(_, text)| text));
                waiting.hints.extend(self.replacement(launch));
                waiting.hints.extend(self.losses_within(span));
                waiting
            }
        };
        waiting.unfinished_slots = launch.reading.unfinished_sets;
        (waiting.stalled || waiting.unfinished_slots > 0).then_some(waiting)
    }

    /// What ranks with several shares say that they wait for, each with its seconds.
    fn accounts(&self, launch: &LaunchSnapshot) -> Vec<(f64, String)> {
        let silences = launch.silences.iter().enumerate();
        let current = silences
            .filter_map(|(rank, it)| Some((rank, it.as_ref()?)))
            .filter(|(_, it)| !it.account.is_empty() && self.ago(it.until) <= COMPLAINT_LIFETIME);
        let mut current: Vec<_> = current.collect();
        current.sort_by_key(|&(_, silence)| &silence.account);
        current.dedup_by_key(|&mut (_, silence)| &silence.account);
        let told = current.into_iter().take(MAX_ACCOUNTS);
        told.map(|(rank, it)| (self.ago(it.since), format!("Rank {rank} {}.", it.account)))
            .collect()
    }

    fn missing_ranks(
        &self,
        job: &JobSnapshot,
        launch: &LaunchSnapshot,
        workers: &[Worker],
    ) -> Vec<MissingRank> {
        // A named job's ranks have all had their probes echoed.
        let is_unproven = job.name.name.is_none()
            && job.setup.is_none()
            && workers.len() == launch.members.len()
            && launch.reading.ranks.iter().all(|rank| rank.counters.new_data() == 0);
        let judge = |number: usize| {
            let reading = &launch.reading.ranks[number];
            let owed_since = reading.owed_since.filter(|&since| since >= launch.epoch_began);
            let awaited_since = owed_since.or(is_unproven.then_some(launch.last_joined));
            let Ok(index) = workers.binary_search_by_key(&number, |worker| worker.rank) else {
                let waited = self.ago(awaited_since?);
                return Some(self.unregistered(&job.name, number, waited).of(number, None, waited));
            };
            let rank = Rank { diagnosis: self, launch, reading, worker: &workers[index] };
            let (waited, finding) = match awaited_since {
                Some(since) => (self.ago(since), rank.explain_absence(since)),
                None => rank.struggle()?,
            };
            Some(finding.of(number, Some(rank.worker.ip), waited))
        };
        let mut ranks: Vec<_> = (0..launch.members.len()).filter_map(judge).collect();

        // A rank whose window is full of slots that wait for another cannot send to the rest.
        let suspicion = |rank: &MissingRank| match rank.cause {
            _ if !launch.reading.ranks[rank.rank].is_waiting => 2,
            Cause::Behind => 0,
            Cause::GoneSilent => 1,
            _ => 2,
        };
        let gravest = ranks.iter().map(suspicion).max();
        ranks.retain(|rank| Some(suspicion(rank)) == gravest);
        ranks
    }
}
