//! The ranks' own messages, which a controller passes on, and what those tell it of the job.

use swml_limits::{MAX_DAEMONS, MAX_THREADS};
use swml_proto::{Gaps, Order, Plan, Standing, job_news::News};
use swml_switch::Nanos;
use swml_wire::{MAX_WORKERS, Transport};

use crate::NamedJob;

const MAX_SHARES: usize = MAX_DAEMONS + MAX_WORKERS;

impl NamedJob {
    /// One that no worker would send is dropped, since it is kept and copied.
    pub(crate) fn pass_standing(&mut self, rank: u16, standing: Standing) {
        if standing.ways.len() + standing.pending.len() > MAX_SHARES
            || !standing.halt.iter().all(|halt| are_possible(&halt.gaps))
        {
            return;
        }
        let standing = Standing { rank: rank.into(), ..standing };
        let news = News::Standing(standing.clone());
        self.members[0].iter_mut().for_each(|first| first.tell(&news));
        self.member(rank).standing = Some(standing);
    }

    pub(crate) fn pass_order(&mut self, order: Order, now: Nanos) {
        let is_possible = |it: &Plan| it.shares.len() <= MAX_SHARES && are_possible(&it.gaps);
        if order.daemons.len() > MAX_DAEMONS || !order.plan.iter().all(is_possible) {
            return;
        }
        if order.plan.as_ref().map_or(0, |it| it.epoch) > self.plan().map_or(0, |it| it.epoch) {
            self.epoch_began = now;
        }
        let news = News::Order(self.told.order.insert(order).clone());
        self.members[1..].iter_mut().flatten().for_each(|member| member.tell(&news));
    }

    /// Whether it would leave if it were asked to. The Tofino's format is bound to its switch.
    pub fn may_move(&self) -> bool {
        self.spec.transport == Transport::Udp && !self.is_stranded()
    }

    /// Whether it runs on other shares, and sends nothing here.
    pub fn runs_elsewhere(&self) -> bool {
        let is_planned = |plan: &Plan| self.spec.key.is_some_and(|key| plan.shares.contains(&key));
        // The ranks may have had an order that did not come this way, if rank 0 is cut off from here.
        let serial = self.told.order.as_ref().map_or(0, |order| order.serial);
        let mut standings = self.members.iter().flatten().filter_map(|it| it.standing.as_ref());
        standings.any(|standing| standing.heard > serial)
            || !(self.is_stranded() || self.plan().is_none_or(is_planned))
    }

    fn is_stranded(&self) -> bool {
        self.told.order.as_ref().is_some_and(|order| order.is_stranded)
    }

    fn plan(&self) -> Option<&Plan> {
        self.told.order.as_ref()?.plan.as_ref()
    }
}

fn are_possible(threads: &[Gaps]) -> bool {
    let mut gaps = threads.iter().flat_map(|thread| &thread.earlier);
    threads.len() <= MAX_THREADS && gaps.all(|gap| gap.start < gap.end)
}
