//! Which controllers a rank looks for, and which it leaves, as its job goes on.

use std::time::Duration;

use swml_wire::{MAX_MTU, native};

use super::{Membership, Stage, System, controller::Controller, discovery::Wants};

impl Membership {
    pub(super) fn keep_up(&mut self, now: Duration, system: &mut dyn System) {
        self.prepare_offers(system);
        self.move_away(now, system);
        let wants = self.wants(now);
        self.controllers.discovery.poll(wants, now, system);
    }

    /// A controller that comes after the proposal gets an offer that fits the job's packets.
    fn prepare_offers(&mut self, system: &mut dyn System) {
        let Some(terms) = self.controllers.statement.proposal.and_then(|it| it.terms) else {
            return;
        };
        for controller in &mut self.controllers.all {
            let fitting = terms.payload as usize + native::overhead(controller.route().to);
            let most = if self.config.claim.roce { MAX_MTU } else { fitting };
            controller.prepare_offer(most, system.paths());
        }
    }

    /// Leaves the daemons that drain once the job does not need them, and all if it is on one host.
    fn move_away(&mut self, now: Duration, system: &mut dyn System) {
        let (has_met, is_local) = (self.controllers.statement.met.is_some(), self.is_local());
        let running = self.epochs.as_ref().filter(|epochs| epochs.has_plan());
        let is_needed = |it: &Controller| match running {
            Some(epochs) => it.key.is_some_and(|key| epochs.agreement.share(key).is_some()),
            None => has_met,
        };
        let is_spare =
            |it: &Controller| it.is_daemon() && (is_local || (it.is_draining() && !is_needed(it)));
        self.controllers.move_from(is_spare, now, system);
    }

    /// Whether the job is on one host, and has its meeting point in place of any daemon.
    fn is_local(&self) -> bool {
        self.epochs.as_ref().is_some_and(|epochs| epochs.has_plan() && epochs.is_one_host())
            && self.controllers.meeting_point().is_some_and(|it| it.formed.is_some())
    }

    fn wants(&self, now: Duration) -> Wants {
        let controllers = &self.controllers;
        if let (Stage::Joining(joining), None) = (&self.stage, &controllers.statement.met) {
            return joining.wants(&self.config, controllers, now);
        }
        let lacks =
            |instance: &u64| controllers.daemons().all(|it| it.description.instance != *instance);
        let is_eager = self.config.claim.rank == 0
            || self.order.daemons.iter().any(lacks)
            || !controllers.troubles().is_empty()
            || self.epochs.as_ref().is_some_and(|epochs| !epochs.doubts.is_empty());
        let rendezvous = controllers.statement.meeting_point().is_some()
            && controllers.meeting_point().is_none();
        Wants { daemons: !self.is_local(), rendezvous, is_eager }
    }
}
