//! What passes between a rank's membership and its threads.
//!
//! To change epochs, the membership has the threads halt, collects their gaps, and gives them the
//! next agreement. To change their count, it first holds the calls back.

use std::{mem, sync::Arc, time::Duration};

use swml_proto::{Cause, Halt};

use super::{Calls, Gauge, Sample, State, load::Stint};
use crate::{Error, membership::Agreement, native::Symptom};

/// What a call that is stuck waits for.
#[derive(Clone, Debug)]
pub struct Account {
    pub waited: Duration,
    /// It completes a sentence that begins with the rank. It is empty if no packet comes at all.
    pub text: String,
}

/// A share that does not answer as it should.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Doubt {
    /// Its [id](crate::membership::Destination::id).
    pub share: u64,
    pub symptom: Symptom,
}

/// How a rank's calls have come to their end.
#[derive(Clone, Debug)]
pub(crate) enum Farewell {
    /// It has made this many, and its threads stay to redo those for the other hosts.
    Finished(u64),
    /// The program has finished without waiting for all of them.
    Cancelled,
    Failed(Error),
}

/// What the membership is to do for the calls.
#[derive(Default)]
pub(crate) struct Errands {
    pub complaint: Option<Account>,
    pub has_new_split: bool,
    pub needs_diagnosis: bool,
    /// It is there once the rank is to leave.
    pub farewell: Option<Farewell>,
    /// The doubts of all threads, if they have changed.
    pub doubts: Option<Vec<Doubt>>,
    /// It comes once, when all threads have halted.
    pub halt: Option<Halt>,
    /// Whether a thread has stopped, and so can take part in no further epoch.
    pub has_stopped: bool,
    pub sample: Option<Sample>,
    /// Whether a thread has ever asked for all of the job's slots.
    pub lacks_slots: bool,
    pub lacks_tracks: bool,
}

impl Calls {
    /// A rank has left. Calls that it had made can still end well, and `calls` may say how many.
    pub(crate) fn note_departure(&self, error: Error, cause: Cause, calls: Option<u64>) {
        self.change(|state| {
            // A rank that has finished is not to blame for what a dead one has taken with it.
            state.departure.take_if(|_| cause == Cause::Died && !state.has_rank_failed);
            state.departure.get_or_insert(error);
            state.last_calls = state.last_calls.or(calls);
            state.has_rank_left |= calls.is_none();
            state.has_rank_failed |= cause != Cause::Finished;
            self.notify_all(state);
        });
    }

    /// How many calls have ended well.
    pub(crate) fn succeeded(&self) -> u64 {
        self.lock().succeeded
    }

    /// Holds back the calls from `call` on that have not been released, and returns the first of those.
    pub(crate) fn hold_from(&self, call: u64) -> u64 {
        let state = &mut *self.lock();
        let call = call.max(state.unreleased());
        state.held_from = Some(call);
        self.release(state);
        call
    }

    pub(crate) fn stop_holding(&self) {
        self.hold_from(u64::MAX);
    }

    pub(crate) fn note_stint(&self, stint: Stint) {
        let State { gauge, threads, errands, .. } = &mut *self.lock();
        if let Some(sample) = gauge.add(stint, threads.len()) {
            errands.sample = Some(sample);
            self.membership.wake_by_ref();
        }
    }

    /// Has all threads end their epoch. [`Errands::halt`] says when they have.
    pub(crate) fn halt(&self, next_epoch: u64) {
        let state = &mut self.lock();
        state.halt_for = next_epoch;
        self.notify_all(state);
    }

    pub(crate) fn note_halt(&self, thread: usize, halt: Option<Halt>) {
        let state = &mut *self.lock();
        state.threads[thread].halt = Some(halt);
        if state.threads.iter().all(|thread| thread.halt.is_some()) {
            let all = state.errands.halt.insert(Halt { epoch: state.halt_for, ..Halt::default() });
            for own in state.threads.iter_mut().filter_map(|thread| thread.halt.take().flatten()) {
                all.next_round = all.next_round.max(own.next_round);
                all.gaps.extend(own.gaps);
                all.speeds.extend(own.speeds);
            }
            self.membership.wake_by_ref();
        }
    }

    /// Gives the threads an epoch's agreement. They start with the first, and then need not be told.
    pub(crate) fn agree(&self, agreement: Arc<Agreement>) {
        let (state, shares) = (&mut self.lock(), agreement.shares.len());
        (state.fractions, state.errands.has_new_split) = (vec![1.0 / shares as f32; shares], true);
        (state.agreement, state.gauge, state.errands.sample) =
            (Some(agreement), Gauge::default(), None);
        self.notify_all(state);
        self.membership.wake_by_ref();
    }

    pub(crate) fn doubt(&self, thread: usize, doubts: Vec<Doubt>) {
        let state = &mut *self.lock();
        state.threads[thread].doubts = doubts;
        state.errands.doubts =
            Some(state.threads.iter().flat_map(|it| it.doubts.clone()).collect());
        self.membership.wake_by_ref();
    }

    pub(crate) fn ask_for_slots(&self) {
        self.lock().errands.lacks_slots = true;
        self.membership.wake_by_ref();
    }

    pub(crate) fn ask_for_tracks(&self) {
        self.lock().errands.lacks_tracks = true;
        self.membership.wake_by_ref();
    }

    /// While there is an outage, a call without a timeout waits only as long as this says.
    pub(crate) fn set_outage(&self, timeout: Option<Duration>) {
        let state = &mut self.lock();
        if mem::replace(&mut state.outage_timeout, timeout) != timeout {
            self.notify_all(state);
        }
    }

    pub(crate) fn take_errands(&self) -> Errands {
        let State { errands, running_threads, threads, .. } = &mut *self.lock();
        Errands {
            complaint: errands.complaint.take(),
            has_new_split: mem::take(&mut errands.has_new_split),
            needs_diagnosis: errands.needs_diagnosis,
            farewell: errands.farewell.clone(),
            doubts: errands.doubts.take(),
            halt: errands.halt.take(),
            has_stopped: *running_threads < threads.len(),
            sample: errands.sample.take(),
            lacks_slots: errands.lacks_slots,
            lacks_tracks: errands.lacks_tracks,
        }
    }

    /// Adds what the controllers say to a timeout, which the calls then get.
    pub(crate) fn explain(&self, text: &str) {
        self.change(|state| {
            state.errands.needs_diagnosis = false;
            let diagnosis = state.failure.as_mut().and_then(|failure| failure.error.diagnosis());
            diagnosis.into_iter().for_each(|diagnosis| *diagnosis += text);
        });
    }

    pub(crate) fn complain(&self, account: Account) {
        let mut state = self.lock();
        // With embedded shares, a rank also gets no packet while it waits for another on its host.
        let embeds = state.agreement.as_ref().is_some_and(|it| !it.leaders.is_empty());
        if !(embeds && account.text.is_empty()) {
            state.errands.complaint = Some(account);
            self.membership.wake_by_ref();
        }
    }
}
