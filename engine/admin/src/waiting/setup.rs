//! Jobs whose ranks wait at the controller for each other.

use std::net::IpAddr;

use swml_control::{JobName, JobSnapshot, LaunchSnapshot, Refused, SetupWait};
use swml_switch::{MemberCounters, Verdict};

use super::{
    Diagnosis, HEAD_START,
    ranks::{Finding, udp_ports},
};
use crate::report::{Cause, MissingRank, Waiting};

impl Diagnosis<'_> {
    /// Returns `None` unless a Barrier or Broadcast request waits.
    pub(super) fn at_controller(&self, job: &JobSnapshot) -> Option<Waiting> {
        let setup @ SetupWait { workers, in_barrier, in_broadcast, .. } = job.setup.as_ref()?;
        let waited = setup.waited.as_secs_f64();
        let absent = |&rank: &u8| (rank, self.unregistered(&job.name, rank.into(), waited));
        let stopped = |&rank: &u8| {
            let text = "began the set-up, but has no request open now. It has ended or is stopped: see \
                        its output, and start all ranks again.";
            let refusal = self.refusal(&job.name, rank.into(), waited);
            (rank, refusal.unwrap_or(Finding::new(Cause::GoneSilent, text)))
        };
        let mut findings: Vec<_> = (setup.absent_ranks.iter().map(absent))
            .chain(setup.stopped_ranks.iter().map(stopped))
            .chain(setup.contested_ranks.iter().map(|(rank, ips)| (*rank, claimed_twice(ips))))
            .collect();
        findings.sort_by_key(|&(rank, _)| rank);
        let ranks = findings.into_iter().map(|(rank, it)| it.of(rank.into(), None, waited));

        let mut waiting = self.in_setup(&job.name, waited, ranks.collect());
        waiting.hints.push(format!(
            "Of {workers} workers, {in_barrier} wait in Barrier and {in_broadcast} in Broadcast."
        ));
        waiting.hints.extend(job.launch.iter().flat_map(|launch| self.replacement(launch)));
        Some(waiting)
    }

    /// Takes a named job that has yet to form. Returns `None` if it has every rank's offer.
    pub(super) fn forming(&self, job: &JobName, launch: &LaunchSnapshot) -> Option<Waiting> {
        let (probing, waited) = (launch.probing.as_ref()?, self.ago(launch.started));
        let ranks = launch.members.iter().enumerate().filter_map(|(rank, member)| {
            let counters = &launch.reading.ranks[rank].counters;
            let finding = match (member, launch.departure(rank), counters.last_drop) {
                (None, None, _) => self.unregistered(job, rank, waited),
                (None, Some(why), _) => Finding::left(why),
                _ if !probing.contains(&(rank as u16)) => return None,
                (.., Some((_, verdict))) => Finding::dropped(verdict, counters),
                _ => self.probing(launch, counters),
            };
            Some(finding.of(rank, member.as_ref().map(|member| member.spec.ip), waited))
        });
        let mut waiting = self.in_setup(job, waited, ranks.collect());
        if !probing.is_empty() {
            waiting.hints.extend(self.losses_within(waited));
        }
        (!waiting.ranks.is_empty()).then_some(waiting)
    }

    fn in_setup(&self, job: &JobName, waited: f64, ranks: Vec<MissingRank>) -> Waiting {
        Waiting { in_setup: true, ..self.report(job, waited, ranks) }
    }

    /// Explains a rank that has no place in a job which has waited for so many seconds.
    pub(super) fn unregistered(&self, job: &JobName, rank: usize, waited: f64) -> Finding {
        let name = if job.name.is_some() { ", its job's name" } else { "" };
        let text = format!(
            "never registered. Start it, and check its rank{name} and its controller's address. \
             The daemon logs any worker that it refuses."
        );
        self.refusal(job, rank, waited).unwrap_or(Finding::new(Cause::NeverRegistered, text))
    }

    fn refusal(&self, job: &JobName, rank: usize, waited: f64) -> Option<Finding> {
        let mut recent = self.snapshot.refusals.iter();
        let Refused { peer, text, .. } = recent.find(|Refused { time, role, .. }| {
            (role.port, &role.name, role.rank as usize) == (job.port, &job.name, rank)
                && self.ago(*time) <= waited + HEAD_START
        })?;
        Some(Finding::new(
            Cause::Refused,
            format!("connected from {peer}, and was refused: {text}."),
        ))
    }

    fn probing(&self, launch: &LaunchSnapshot, counters: &MemberCounters) -> Finding {
        let ips: Vec<_> = self.snapshot.ips.iter().map(IpAddr::to_string).collect();
        let (switch, ports) = (ips.join(" or "), udp_ports(launch.spec.transport));
        let text = match counters.verdicts[Verdict::Probed] {
            0 => format!(
                "still probing its path, and none of its probes has arrived. A firewall may block \
                 UDP to {switch}, {ports}."
            ),
            probes => format!(
                "still probing its path. Its probes arrive ({probes} so far), so a firewall may \
                 block the replies: UDP from {switch}, {ports}."
            ),
        };
        Finding::new(Cause::Probing, text)
    }
}

fn claimed_twice(origins: &[IpAddr]) -> Finding {
    let origins: Vec<_> = origins.iter().map(IpAddr::to_string).collect();
    let text = format!(
        "claimed by several workers, from {}. Give each its own rank, and start all again.",
        origins.join(" and ")
    );
    Finding::new(Cause::ClaimedTwice, text)
}
