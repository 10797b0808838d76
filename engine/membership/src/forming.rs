//! How a job's offers become its slots: the ranks first meet, and the job then forms.

use std::time::Duration;

use swml_limits::Refusal;
use swml_proto::{Awaited, Formed, Met, Offer, job_news::News};
use swml_switch::{Change, Nanos};
use swml_wire::Transport;

use crate::{NamedJob, Switch, hosts, terms};

/// Two launches with one name may start together, and the first ranks to arrive would be a
/// mixture of both. So ranks meet only after this time, in which a second claim can fail the job.
pub const SETTLE_TIME: Duration = Duration::from_millis(100);
const AWAITED_EVERY: Nanos = 1_000_000_000;

impl NamedJob {
    /// Goes as far as the offers allow. An error is the end of the job.
    pub(crate) fn advance(&mut self, now: Nanos, switch: &mut impl Switch) -> Result<(), Refusal> {
        let offers = self.members.iter().map(|member| member.as_ref()?.offer.as_ref());
        let is_complete = |offer: &Offer| offer.embedding.is_some() || !self.embeds;
        if self.has_formed() || offers.clone().any(|offer| offer.is_none()) {
            return Ok(());
        }
        let (offers, is_due) = (offers.flatten(), self.told.met.is_none() && self.has_settled(now));
        let may_form = offers.clone().all(is_complete) && (is_due || self.told.met.is_some());
        let offers: Vec<_> = offers.filter(|_| is_due || may_form).cloned().collect();
        if is_due {
            let nonces = self.members.iter().flatten().map(|member| member.nonce).collect();
            self.meet(Met { nonces, agreed: Some(terms::agree(&offers)) }, switch);
        }
        if may_form { self.form(&offers, switch) } else { Ok(()) }
    }

    fn has_settled(&self, now: Nanos) -> bool {
        self.is_introduced
            || self.members.len() == 1
            || now >= self.last_offer + SETTLE_TIME.as_nanos() as Nanos
    }

    /// From now on the job is known by `met`, and its name is free. Any other process is sent away.
    pub(crate) fn meet(&mut self, met: Met, switch: &mut impl Switch) {
        for (rank, &nonce) in (0..).zip(&met.nonces) {
            if self.members[usize::from(rank)].as_ref().is_some_and(|it| it.nonce != nonce) {
                self.free_place(
                    rank,
                    "the job has met with another process as this rank",
                    true,
                    switch,
                );
            }
        }
        self.tell_all(&News::Met(met.clone()));
        (self.told.met, self.lost) = (Some(met), None);
    }

    /// Gives the job its slots, and tells its ranks.
    fn form(&mut self, offers: &[Offer], switch: &mut impl Switch) -> Result<(), Refusal> {
        let (hosts, places) = hosts::group(offers)?;
        let terms = terms::settle(offers, hosts.len(), self.spec.transport);
        let mut spec = self.spec.clone();
        spec.workers = hosts.len() as u8;
        let spec = terms::formed_spec(&spec, terms).with_ranks(offers.len());
        for ((member, offer), place) in self.members.iter_mut().flatten().zip(offers).zip(&places) {
            (member.sender, member.spec.rkey) = (*place, offer.rkey);
            member.spec.queue_pairs = terms::queue_pairs(offer, spec.queues);
        }
        let mut changes = vec![Change::Job(self.id, Some(spec.clone()))];
        for (place, host) in (0..).zip(&hosts) {
            let leader = self.member(host.leader as u16).spec.clone();
            changes.push(Change::Member(self.id, place, Some(leader)));
        }
        match self.apply(&changes, switch) {
            Ok(()) => self.spec = spec,
            Err(refusal) if spec.transport == Transport::Udp => self.withdraw(refusal.text, false),
            Err(refusal) => return Err(refusal),
        }

        let formed = Formed {
            terms: Some(terms),
            partition: self.spec.partition.into(),
            hosts: if self.embeds { hosts } else { Vec::new() },
            host_of_rank: places,
        };
        self.tell_all(&News::Formed(formed.clone()));
        self.told.formed = Some(formed);
        Ok(())
    }

    /// Tells the ranks of a job that has not formed who is missing, if that has changed.
    pub(crate) fn tell_awaited(&mut self, now: Nanos) {
        if !self.has_formed()
            && now >= self.awaited.0 + AWAITED_EVERY
            && let text = self.describe_wait()
            && !text.is_empty()
            && text != self.awaited.1
        {
            let news = News::Awaited(Awaited { text: text.clone() });
            self.members.iter_mut().flatten().for_each(|member| member.mention(&news));
            self.awaited = (now, text);
        }
    }
}
