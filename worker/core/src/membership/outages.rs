//! What a rank does while its job cannot go on: when it gives up joining, and how long it waits.

use std::time::Duration;

use swml_proto::Order;

use super::{
    Membership, Stage, controller::Controller, controllers::Controllers, epochs::Epochs, leaving,
};
use crate::Error;

impl Membership {
    /// Why a rank that is joining must give up, if it must.
    pub(super) fn obstacle(&self, now: Duration) -> Option<Error> {
        let Self { config, controllers, epochs, order, .. } = self;
        let blocked = epochs.as_ref().and_then(|epochs| epochs.embedding.trouble());
        let troubles = || controllers.troubles().into_iter().map(|(_, miss)| miss);
        if order.is_stranded && !controllers.discovery.has_daemons() {
            let general =
                "no host's share is reached by all others: let UDP pass between the hosts";
            return Some(blocked.unwrap_or(Error::PathBlocked(general.into())));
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
            return;
        }
        if epochs.agreement.tofino.is_none() {
            warnings.poll(epochs, controllers, now);
        }
        if !controllers.all.iter().any(Controller::is_unsettled) {
            warnings.note_outage(is_stranded, absent, patience);
        }
    }
}

/// Whether the job has no share left. A daemon that drains still serves one that has nowhere to go.
fn is_stranded(order: &Order, epochs: &Epochs, controllers: &Controllers) -> bool {
    let drains = |id| controllers.open().any(|it| it.key == Some(id) && it.is_draining());
    let is_served =
        epochs.agreement.shares.iter().all(|it| drains(it.id)) && epochs.doubts.is_empty();
    let has_nothing =
        controllers.open().next().is_none() && epochs.embedding.all().next().is_none();
    has_nothing || (order.is_stranded && !is_served)
}
