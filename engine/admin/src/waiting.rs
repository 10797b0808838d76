//! Works out which ranks a job waits for, and why.
//!
//! A job waits either in set-up, at the controller, or in slots that lack some rank's packet. Each
//! missing rank gets a [`Cause`] from its own counters. Trouble that belongs to no rank, such as a
//! link that is down or a full ring, is added as hints.

use std::time::Duration;

use swml_control::{JobSnapshot, LaunchSnapshot, Member, SetupWait, Snapshot};
use swml_switch::{Nanos, RankReading, Verdict};

use crate::{
    drops,
    report::{Cause, Drops, JobState, LinkState, MissingRank, Status, Waiting, seconds},
};

/// A missing rank may have sent its lost frames this many seconds before the others sent theirs.
const HEAD_START: f64 = 10.0;

struct Diagnosis<'a> {
    status: &'a Status,
    snapshot: &'a Snapshot,
    stall_after: f64,
}

/// Fills in which jobs wait, and marks those that have stalled.
pub fn diagnose(status: &mut Status, snapshot: &Snapshot, stall_after: Duration) {
    for JobSnapshot { port, setup, launch, .. } in &snapshot.jobs {
        let diagnosis = Diagnosis { status, snapshot, stall_after: stall_after.as_secs_f64() };
        // Workers of a new launch may wait in set-up while the last launch's slots are still unfinished.
        let in_setup =
            setup.as_ref().map(|setup| diagnosis.in_setup(*port, setup, launch.as_ref()));
        let in_slots = launch.as_ref().and_then(|launch| diagnosis.in_slots(*port, launch));
        if in_setup.iter().chain(&in_slots).any(|waiting| waiting.stalled)
            && let Some(job) = status.jobs.iter_mut().find(|job| job.job == *port)
        {
            job.state = JobState::Stalled;
        }
        status.setting_up.extend(in_setup);
        status.waiting.extend(in_slots);
    }
}

impl Diagnosis<'_> {
    fn ago(&self, time: Nanos) -> f64 {
        seconds(self.snapshot.time - time)
    }

    fn report(&self, job: u16, waited: f64, ranks: Vec<MissingRank>) -> Waiting {
        Waiting {
            job,
            stalled: waited >= self.stall_after,
            waiting_seconds: waited,
            unfinished_slots: 0,
            missing_ranks: ranks.iter().map(|missing| missing.rank).collect(),
            ranks,
            hints: self.port_troubles().collect(),
        }
    }

    fn in_setup(&self, job: u16, setup: &SetupWait, launch: Option<&LaunchSnapshot>) -> Waiting {
        let mut absent: Vec<usize> = setup.absent_ranks.iter().map(|&rank| rank.into()).collect();
        if let Some(launch) = launch.filter(|_| absent.is_empty()) {
            absent.extend((0..launch.members.len()).filter(|&rank| launch.members[rank].is_none()));
        }
        let waited = setup.waited.as_secs_f64();
        let ranks = absent.into_iter().map(|rank| never_registered(rank, waited)).collect();
        let mut waiting = self.report(job, waited, ranks);
        let SetupWait { workers, in_barrier, in_broadcast, .. } = setup;
        waiting.hints.push(format!(
            "Of {workers} workers, {in_barrier} wait in Barrier and {in_broadcast} in Broadcast."
        ));
        waiting
    }

    fn in_slots(&self, job: u16, launch: &LaunchSnapshot) -> Option<Waiting> {
        let ranks = launch.members.iter().zip(&launch.reading.ranks).enumerate();
        let ranks: Vec<_> = ranks
            .filter_map(|(rank, (member, reading))| {
                self.missing_rank(rank, member.as_ref(), reading)
            })
            .collect();
        let waited = ranks.iter().map(|rank| rank.waiting_seconds).max_by(f64::total_cmp)?;
        let mut waiting = self.report(job, waited, ranks);
        waiting.unfinished_slots = launch.reading.unfinished_sets;
        waiting.hints.extend(self.losses_within(self.ago(launch.started).min(waited + HEAD_START)));
        Some(waiting)
    }

    fn missing_rank(
        &self,
        rank: usize,
        member: Option<&Member>,
        reading: &RankReading,
    ) -> Option<MissingRank> {
        let since = reading.owed_since?;
        let Some(member) = member else { return Some(never_registered(rank, self.ago(since))) };
        let counters = &reading.counters;
        let dropped = counters.last_drop.filter(|&(time, verdict)| match verdict {
            Verdict::HeldOff => false,
            // A healthy rank has some of these. One that has been restarted has nothing else.
            Verdict::LateDuplicate => time >= since && Some(time) == counters.last_heard,
            _ => time >= since || Some(time) == counters.last_heard,
        });
        let reason = dropped.map(|(_, verdict)| verdict);
        let (cause, explanation) = match (reason, counters.last_heard.map(|time| self.ago(time))) {
            (Some(verdict), _) => {
                let (name, count, help) =
                    (verdict.name(), counters.verdicts[verdict], verdict.help());
                (Cause::FramesDropped, format!("frames dropped as {name} ({count} so far). {help}"))
            }
            (None, None) => (
                Cause::NeverHeard,
                format!(
                    "registered but never heard from. Check that it sends from that IP to {} at \
                     {}, and that every link on the way has the MTU for its frames.",
                    self.status.address.ip, self.status.address.mac
                ),
            ),
            // A rank's last frame can come a little after the first that it leaves unanswered.
            (None, Some(silence)) if silence >= self.stall_after / 2.0 => (
                Cause::GoneSilent,
                format!(
                    "gone silent, last heard {silence:.1} s ago. It has crashed, is still \
                     computing, or waits for a lost packet."
                ),
            ),
            (None, Some(silence)) => (
                Cause::Behind,
                format!("last heard {silence:.1} s ago, but not yet on the slots that wait."),
            ),
        };
        Some(MissingRank {
            rank,
            ip: Some(member.spec.ip),
            waiting_seconds: self.ago(since),
            cause,
            reason: reason.map(|verdict| verdict.name().into()),
            explanation,
        })
    }

    fn port_troubles(&self) -> impl Iterator<Item = String> {
        let ports = &self.status.ports;
        let hazards = self.snapshot.hazards.iter().map(|hazard| format!("Warning: {hazard}."));
        let faults = ports.iter().filter_map(|port| match (port.link, &port.fault) {
            (LinkState::Gone, _) => Some(format!("Interface {} no longer exists.", port.name)),
            (_, Some(fault)) => Some(format!("Fault: {fault}.")),
            (LinkState::Down, None) => Some(format!("The link of port {} is down.", port.name)),
            (LinkState::Up, None) => None,
        });
        faults.chain(hazards)
    }

    /// Describes the losses in the last `span` seconds whose sender the switch cannot know.
    fn losses_within(&self, span: f64) -> impl Iterator<Item = String> {
        let is_anonymous = |reason: &str| {
            reason == Verdict::SimulatedLoss.name()
                || drops::at_ports(self.snapshot).any(|loss| loss.reason == reason)
        };
        let recent = self.status.drops.iter().filter(move |drops| {
            is_anonymous(&drops.reason) && drops.last_seconds.is_some_and(|last| last <= span)
        });
        let recent = recent.map(|Drops { reason, count, explanation, .. }| {
            format!("Frames were lost as {reason} ({count} so far). {explanation}")
        });
        let stranger =
            self.snapshot.last_unattributed_drop.filter(|&(time, ..)| self.ago(time) <= span);
        recent.chain(stranger.map(|(_, ip, verdict)| {
            format!("A frame from {ip} was dropped as {}. {}", verdict.name(), verdict.help())
        }))
    }
}

fn never_registered(rank: usize, waiting_seconds: f64) -> MissingRank {
    MissingRank {
        rank,
        ip: None,
        waiting_seconds,
        cause: Cause::NeverRegistered,
        reason: None,
        explanation:
            "never registered. Start it, and check its rank and its controller's address. \
                      The daemon logs any registration that it refuses."
                .into(),
    }
}
