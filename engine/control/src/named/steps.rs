//! What the daemon adds to a rank's steps: its own checks of a claim, and the answer to an inquiry.

use std::net::IpAddr;

use swml_limits::{Refusal, require};
use swml_membership::Ticket;
use swml_proto::{Claim, Report, join_step::Step};
use swml_rpc::{Peer, Place, token_matches};
use swml_switch::Verdict;
use swml_wire::MAX_WORKERS;

use crate::{Switch, jobs::Jobs, stock::join_request::require_raw_frames};

impl Switch {
    pub(crate) fn claim(&self, port: u16, claim: &Claim, peer: &Peer) -> Result<Place, Refusal> {
        self.check_token(claim)?;
        let jobs = &mut self.state().jobs;
        if claim.roce {
            require_raw_frames(&jobs.limits)?;
        }
        // Behind NAT, a rank's own address says nothing about where it is.
        let (ip, origin) = (IpAddr::from(claim.ip.unwrap_or_default()), peer.address.ip());
        if let IpAddr::V4(ip) = ip
            && jobs.limits.has_raw_frames
            && (origin == ip || origin.is_loopback())
        {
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
            "this daemon needs a token, and {}: set SWML_TOKEN to what its --token-file holds",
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

impl Jobs {
    fn report_to(&mut self, ticket: Ticket, diagnosis: String) {
        let forming = self.named.iter().find(|job| job.id == ticket.job && !job.has_formed());
        let ranks = forming.map(|job| self.dataplane.read_ranks(job.id, &job.spec).ranks);
        let rank = ranks.iter().flatten().nth(usize::from(ticket.rank) % MAX_WORKERS);
        let probes = rank.map_or(0, |rank| rank.counters.verdicts[Verdict::Probed]);
        self.named.report(ticket, Report { probes, diagnosis });
    }
}
