//! Serves the `Join` calls of named jobs, and joins their state machine to the cores and the log.

use std::{io, net::Ipv4Addr, time::Duration};

use swml_cores::Dataplane;
use swml_limits::{Refusal, check_job_name, refusal, require};
use swml_membership::{Event, Host, NamedJob, NamedJobs, SETTLE_TIME, Ticket};
use swml_proto::{Claim, JobNews, JoinStep, Report, join_step::Step};
use swml_switch::{Change, Nanos, Verdict};
use swml_wire::MAX_WORKERS;
use tokio::{
    sync::mpsc,
    time::{sleep, timeout},
};
use tonic::Streaming;

use crate::{
    JobName, Notice, Role, Switch, connection::Peer, jobs::Jobs, join_request::require_raw_frames,
    notice::Notices,
};

const CLAIM_TIMEOUT: Duration = Duration::from_secs(10);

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
    /// Runs `action` on the named jobs, with the time and their host.
    pub fn with_named<T>(
        &mut self,
        action: impl FnOnce(&mut NamedJobs, Nanos, &mut Daemon<'_>) -> T,
    ) -> T {
        let mut host = Daemon { dataplane: &self.dataplane, notices: &self.notices };
        action(&mut self.named, self.dataplane.clock().now(), &mut host)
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
    /// Takes a rank's claim, follows its further steps in a task, and returns its news.
    pub(crate) async fn join(
        &self,
        port: u16,
        mut steps: Streaming<JoinStep>,
        peer: Peer,
    ) -> Result<mpsc::Receiver<JobNews>, Refusal> {
        let Ok(Ok(Some(JoinStep { step: Some(Step::Claim(claim)) }))) =
            timeout(CLAIM_TIMEOUT, steps.message()).await
        else {
            return Err(refusal!(Invalid, "a Join call must begin with a claim"));
        };
        let name = check_job_name(&claim.name).map(|()| claim.name.clone());
        *peer.caller.role() =
            name.ok().map(|name| Role { port, name: Some(name), rank: claim.rank });
        self.check_token(&claim)?;
        let jobs = &mut self.state().jobs;
        jobs.check_not_draining()?;
        if claim.roce {
            require_raw_frames(&jobs.limits)?;
        }
        // Behind NAT, a rank's own address says nothing about where it is.
        let (ip, caller) = (Ipv4Addr::from(claim.ipv4), peer.address.ip());
        if jobs.limits.has_raw_frames && (caller == ip || caller.is_loopback()) {
            jobs.access.check_reachable(ip)?;
        }
        let (ticket, news) =
            jobs.with_named(|named, now, host| named.claim(port, &claim, peer.address, now, host))?;
        peer.caller.role().iter().for_each(|role| jobs.refusals.forget(role));
        tokio::spawn(self.clone().follow_rank(ticket, steps));
        Ok(news)
    }

    fn check_token(&self, claim: &Claim) -> Result<(), Refusal> {
        let Some(token) = &self.settings().token else { return Ok(()) };
        require!(
            token.matches(&claim.token),
            Forbidden,
            "this switch needs a token, and {}: set SWML_TOKEN to what its --token-file holds",
            if claim.token.is_empty() { "this worker has none" } else { "this worker's is wrong" }
        );
        Ok(())
    }

    async fn follow_rank(self, ticket: Ticket, mut steps: Streaming<JoinStep>) {
        while let Ok(Some(JoinStep { step })) = steps.message().await {
            let jobs = &mut self.state().jobs;
            match step {
                Some(Step::Inquiry(_)) => jobs.report_to(ticket, self.diagnosis(ticket.job)),
                Some(step) => {
                    if matches!(step, Step::Offer(_)) {
                        tokio::spawn(self.clone().tick_once_settled());
                    }
                    let mtu = jobs.limits.mtu;
                    jobs.with_named(|named, now, host| named.step(ticket, step, mtu, now, host));
                }
                None => {}
            }
        }
        self.state().jobs.with_named(|named, _, host| named.leave(ticket, None, host));
    }

    async fn tick_once_settled(self) {
        sleep(SETTLE_TIME).await;
        self.state().jobs.with_named(|named, now, host| named.tick(now, host));
    }
}
