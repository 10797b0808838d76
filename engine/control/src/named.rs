//! Joins the state machine of named jobs to the cores and the log, and makes the daemon's own checks.

use std::{io, net::Ipv4Addr};

use swml_cores::Dataplane;
use swml_limits::{Refusal, require};
use swml_membership::{Event, Host, NamedJob, NamedJobs, Ticket};
use swml_proto::{Claim, Report, join_step::Step};
use swml_rpc::{Peer, Place, token_matches};
use swml_switch::{Change, Nanos, Verdict};
use swml_wire::MAX_WORKERS;

use crate::{
    JobName, Notice, Switch, jobs::Jobs, join_request::require_raw_frames, notice::Notices,
};

pub(crate) struct Daemon<'a> {
    dataplane: &'a Dataplane,
    notices: &'a Notices,
}

impl Host for Daemon<'_> {
    fn apply(&mut self, changes: &[Change]) -> io::Result<()> {
        self.dataplane.apply(changes)
    }

    fn record(&mut self, job: &NamedJob, event: Event<'_>) {
        let job = JobName::from(job);
        self.notices.post(match event {
            Event::Joined { rank, ip } => Notice::WorkerJoined { job, rank, ip },
            Event::Left { rank, ip, why, is_failure } => {
                Notice::WorkerLeft { job, rank, ip, why: why.into(), is_failure }
            }
            Event::Ended { why } => Notice::JobEnded { job, why: why.into() },
        });
    }
}

impl Jobs {
    /// Runs `action` on the named jobs, with the time and what they act on.
    pub fn with_named<T>(
        &mut self,
        action: impl FnOnce(&mut NamedJobs, Nanos, &mut Daemon<'_>) -> T,
    ) -> T {
        let mut daemon = Daemon { dataplane: &self.dataplane, notices: &self.notices };
        action(&mut self.named, self.dataplane.clock().now(), &mut daemon)
    }

    fn report_to(&mut self, ticket: Ticket, diagnosis: String) {
        let forming = self.named.iter().find(|job| job.id == ticket.job && !job.has_formed());
        let ranks = forming.map(|job| self.dataplane.read_ranks(job.id, &job.spec).ranks);
        let rank = ranks.iter().flatten().nth(usize::from(ticket.rank) % MAX_WORKERS);
        let probes = rank.map_or(0, |rank| rank.counters.verdicts[Verdict::Probed]);
        self.named.report(ticket, Report { probes, diagnosis });
    }
}

impl Switch {
    pub(crate) fn claim(&self, port: u16, claim: &Claim, peer: &Peer) -> Result<Place, Refusal> {
        self.check_token(claim)?;
        let jobs = &mut self.state().jobs;
        jobs.check_not_draining()?;
        if claim.roce {
            require_raw_frames(&jobs.limits)?;
        }
        // Behind NAT, a rank's own address says nothing about where it is.
        let (ip, origin) = (Ipv4Addr::from(claim.ipv4), peer.address.ip());
        if jobs.limits.has_raw_frames && (origin == ip || origin.is_loopback()) {
            jobs.access.check_reachable(ip)?;
        }
        let place = jobs
            .with_named(|named, now, daemon| named.claim(port, claim, peer.address, now, daemon))?;
        peer.client.role().iter().for_each(|role| jobs.refusals.forget(role));
        Ok(place)
    }

    fn check_token(&self, claim: &Claim) -> Result<(), Refusal> {
        let Some(token) = &self.settings().token else { return Ok(()) };
        require!(
            token_matches(token.secret(), &claim.token),
            Forbidden,
            "this switch needs a token, and {}: set SWML_TOKEN to what its --token-file holds",
            if claim.token.is_empty() { "this worker has none" } else { "this worker's is wrong" }
        );
        Ok(())
    }

    pub(crate) fn step(&self, ticket: Ticket, step: Step) {
        let jobs = &mut self.state().jobs;
        if let Step::Inquiry(_) = step {
            return jobs.report_to(ticket, self.diagnosis(ticket.job));
        }
        let mtu = jobs.limits.mtu;
        jobs.with_named(|named, now, daemon| named.step(ticket, step, mtu, now, daemon));
    }
}
