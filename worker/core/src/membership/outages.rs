//! What a rank does while its job cannot go on: when it gives up joining, and how long it waits.

use std::time::Duration;

use swml_proto::Order;

use super::{
    Membership, Stage,
    controllers::Controllers,
    epochs::Epochs,
    leaving,
    stalls::{self, Hindrances},
};
use crate::Error;

impl Membership {
    /// Why a rank that is joining must give up, if it must.
    pub(super) fn obstacle(&self, now: Duration) -> Option<Error> {
        let Self { config, controllers, epochs, order, .. } = self;
        let blocked = epochs.as_ref().and_then(|epochs| epochs.embedding.trouble());
        let troubles = || controllers.troubles().into_iter().map(|(_, miss)| miss);
        if order.is_stranded && !controllers.discovery.has_daemons() {
            let advice = epochs.as_ref().and_then(|epochs| epochs.embedding.advice());
            let advice = advice.unwrap_or("let UDP pass between the hosts");
            let general = format!("no host's share is reached by all others: {advice}");
            return Some(blocked.unwrap_or(Error::PathBlocked(general)));
        } else if let Some(miss) = troubles().next()
            && order.is_stranded
            && !troubles().any(|miss| miss.may_pass())
        {
            return Some(miss.error);
        }
        // A path that is being probed gets to say what blocks it.
        let is_probing = controllers.open().any(|it| it.reach.is_some() && it.is_unsettled())
            || epochs.as_ref().is_some_and(|epochs| epochs.embedding.is_unsettled());
        self.departures.obstacle().or_else(|| {
            let is_cut_off = order.is_stranded || controllers.open().next().is_none();
            let trouble = troubles().map(|miss| miss.error).chain(blocked);
            let (workers, waited, diagnosis) = (config.ranks(), config.timeout, String::new());
            let missing = Error::RanksMissing { workers, waited, diagnosis };
            let error = trouble.filter(|_| is_cut_off).chain([missing]).next();
            error.filter(|_| now >= config.deadline && !is_probing)
        })
    }

    /// Tells the calls and the user what has become of the other ranks and of the network.
    pub(super) fn watch(&mut self, now: Duration) {
        let Self { config, calls, controllers, epochs: Some(epochs), order, warnings, .. } = self
        else {
            return;
        };
        for left in self.departures.take_new() {
            calls.note_departure(leaving::error_of(left), left.cause(), left.calls);
        }
        if epochs.embedding.all().next().is_none() {
            let is_served = controllers.open().any(|it| epochs.trusts(it)) && !epochs.is_halted();
            self.settled.poll(calls.succeeded(), is_served, now);
        }
        let is_stranded = is_stranded(order, epochs, controllers);
        let absent = controllers.absent(|it| epochs.trusts(it));
        // Without a controller, a rank cannot tell a late peer from a lost one by silence alone.
        let is_cut_off = !controllers.open().any(|it| epochs.trusts(it))
            && (!epochs.doubts.is_empty()
                || epochs.is_halted()
                || matches!(self.stage, Stage::Lingering(_)));
        let has_outage = is_stranded || absent.is_some() || is_cut_off;
        let patience = config.patience(calls.timeout().unwrap_or(config.call_timeout));
        calls.set_outage(has_outage.then_some(config.outage_timeout));
        if let Stage::Lingering(lingering) = &mut self.stage {
            lingering.update(self.departures.has_failure(), has_outage.then_some(patience), now);
        }
        // What goes wrong once the job is over is of no interest.
        if self.is_over || self.departures.has_failure() {
            (self.warnings, self.stalls) = Default::default();
            return;
        }
        if epochs.agreement.tofino.is_none() {
            warnings.poll(epochs, controllers, now);
        }
        let is_lost = |id| controllers.all.iter().all(|it| it.key != Some(id));
        let hindrances = Hindrances {
            // A stream that has just been lost may be back at once.
            is_stranded: is_stranded && controllers.all.iter().all(|it| !it.may_return()),
            silent_rank: absent,
            needs_change: !epochs.doubts.is_empty()
                || epochs.is_halted()
                || epochs.agreement.shares.iter().any(|it| !it.is_embedded() && is_lost(it.id)),
            has_silent_share: warnings.has_silent_share(),
            patience,
        };
        self.stalls.poll(&hindrances, controllers, now);
    }

    /// What a call that has timed out should say of the other ranks and the shares.
    pub(super) fn outage_diagnosis(&self, epochs: &Epochs) -> String {
        let controllers = &self.controllers;
        let absent = controllers.absent(|it| epochs.trusts(it)).map(stalls::silence_of);
        let disagreement = stalls::disagreement(controllers).filter(|_| epochs.has_plan());
        let sentence = |text: String| format!(" {}{}.", text[..1].to_uppercase(), &text[1..]);
        let own: String = absent.into_iter().chain(disagreement).map(sentence).collect();
        own + &self.warnings.diagnosis(epochs, controllers)
    }
}

/// Whether the job has no share left. A daemon that drains still serves one that has nowhere to go.
fn is_stranded(order: &Order, epochs: &Epochs, controllers: &Controllers) -> bool {
    let drains = |id| controllers.open().any(|it| it.key == Some(id) && it.is_draining());
    let is_served =
        epochs.agreement.shares.iter().all(|it| drains(it.id)) && epochs.doubts.is_empty();
    // Rank 0 can say so only through a controller that has all ranks. UDP may pass without TCP.
    let may_work = epochs.agreement.tofino.is_none()
        && epochs.doubts.is_empty()
        && controllers
            .all
            .iter()
            .any(|it| it.key.is_some_and(|key| epochs.agreement.share(key).is_some()));
    let has_nothing = !may_work
        && epochs.embedding.all().next().is_none()
        && controllers.open().all(|it| it.formed.is_none());
    has_nothing || (order.is_stranded && !is_served)
}
