//! What a membership does for its calls: it passes their news on, explains a timeout, and leaves.

use std::time::Duration;

use swml_proto::{Leave, Portion, Unanswered, join_step::Step};

use super::{
    Membership, Stage, System,
    leaving::{LEAVE_TIMEOUT, Lingering},
};
use crate::{
    Account, Error,
    calls::{Errands, Farewell},
    printable,
};

/// How long a rank that has timed out waits for the daemons' diagnosis.
const INQUIRY_TIMEOUT: Duration = Duration::from_secs(1);

impl Membership {
    pub(super) fn run_errands(&mut self, now: Duration, system: &mut dyn System) {
        let Errands {
            complaint,
            has_new_split,
            needs_diagnosis,
            farewell,
            doubts,
            halt,
            has_stopped,
            sample,
            lacks_slots,
            lacks_tracks,
        } = self.calls.take_errands();
        if let Some(Account { waited, text: account }) = complaint {
            let milliseconds = waited.as_millis().try_into().unwrap_or(u32::MAX);
            let step = Step::Unanswered(Unanswered { milliseconds, account });
            self.controllers.daemons().for_each(|daemon| daemon.send(step.clone(), system));
        }
        if let Some(epochs) = &mut self.epochs {
            doubts
                .into_iter()
                .for_each(|it| epochs.note_doubts(it, &mut self.controllers, now, system));
            epochs.halt = halt.or(epochs.halt.take());
            (epochs.lacks_slots, epochs.lacks_tracks) = (lacks_slots, lacks_tracks);
            sample.into_iter().for_each(|it| epochs.participant.note(it));
        }
        if let Some((coordinator, sample)) = self.coordinator.as_mut().zip(sample) {
            coordinator.organizer.sample = Some(sample);
        }
        if has_new_split && self.config.claim.rank == 0 {
            self.tell_portions(system);
        }
        self.inquiry = if needs_diagnosis { self.diagnose(now, system) } else { None };

        let cannot_halt = has_stopped
            && self.epochs.as_ref().is_some_and(|it| it.is_halted() && it.halt.is_none());
        match (farewell, &self.stage) {
            (Some(farewell), _) if !self.has_left() => self.take_leave(&farewell, now, system),
            // The others would wait for its gaps for ever.
            (_, Stage::Lingering(_)) if cannot_halt => {
                self.take_leave(&Farewell::Failed(Error::Cancelled), now, system)
            }
            _ => {}
        }
    }

    fn tell_portions(&self, system: &mut dyn System) {
        let (Some(agreement), fractions) = self.calls.split() else { return };
        for daemon in self.controllers.daemons() {
            let share = agreement.shares.iter().position(|share| Some(share.id) == daemon.key);
            daemon.send(
                Step::Portion(Portion { fraction: share.map_or(0.0, |it| fractions[it]) }),
                system,
            );
        }
    }

    /// Asks the daemons why the job is stuck. Returns until when it waits for them, if it does.
    fn diagnose(&mut self, now: Duration, system: &mut dyn System) -> Option<Duration> {
        let controllers = &mut self.controllers;
        let until = self.inquiry.unwrap_or_else(|| {
            controllers
                .all
                .iter_mut()
                .filter(|it| it.is_daemon())
                .for_each(|it| it.inquire(system));
            now + INQUIRY_TIMEOUT
        });
        if now < until && controllers.daemons().any(|daemon| daemon.report.is_none()) {
            return Some(until);
        }
        let controllers = &self.controllers;
        let mut text = controllers.diagnosis();
        match &self.epochs {
            Some(epochs) => text = self.outage_diagnosis(epochs) + &text,
            // A meeting point knows only who is missing.
            None if text.is_empty() && !self.awaited.is_empty() => {
                text = format!(" The job waits for {}", printable(&self.awaited));
            }
            None => {}
        }
        let mute = controllers.daemons().find(|daemon| daemon.report.is_none());
        if let Some(address) = mute.map(|daemon| daemon.address).filter(|_| text.is_empty()) {
            text = format!(
                " The daemon at {address} does not answer: it is stopped, or cut off from this host."
            );
        }
        // The calls then wake it again, to leave.
        self.calls.explain(&text);
        None
    }

    fn take_leave(&mut self, farewell: &Farewell, now: Duration, system: &mut dyn System) {
        let running = self.epochs.as_ref().filter(|epochs| epochs.has_plan());
        let leave = self.departures.leave(farewell, running.is_some());
        let is_native = running.is_some_and(|epochs| epochs.agreement.tofino.is_none());
        if is_native && leave.error.is_empty() {
            let timeout = self.calls.timeout().unwrap_or(self.config.call_timeout);
            self.controllers.statement.leave = Some(Leave { lingers: true, ..leave });
            self.stage = Stage::Lingering(Lingering::new(now + timeout));
        } else {
            self.controllers.leave(&leave, system);
            self.stage = Stage::Leaving(now + LEAVE_TIMEOUT);
        }
    }

    pub(super) fn leave_when_due(&mut self, now: Duration, system: &mut dyn System) {
        if let (Stage::Lingering(lingering), Some(leave)) =
            (&self.stage, &self.controllers.statement.leave)
        {
            // It waits for a controller to return only if another rank may need it then.
            let is_needless = self.epochs.as_ref().is_some_and(|it| it.agreement.senders == 1)
                || self.departures.has_failure()
                || leave.calls == Some(self.settled.calls);
            if self.is_over || (is_needless && self.controllers.open().next().is_none()) {
                self.controllers.leave(&Leave { lingers: false, ..leave.clone() }, system);
                self.stage = Stage::Leaving(now + LEAVE_TIMEOUT);
            } else if now >= lingering.end() {
                // Without a last step the others take it for dead, as they should.
                self.stage = Stage::Gone;
            }
        }
        if let Stage::Leaving(until) = self.stage
            && (now >= until || self.controllers.closing.is_empty())
        {
            self.stage = Stage::Gone;
        }
    }
}
