//! How a job changes its count of threads.
//!
//! The threads of an epoch divide the slots, the kept results and the rings among themselves. So a
//! new count needs a new epoch, and one that has nothing to redo:
//!
//! ```text
//! rank 0                       every rank
//!   │ the count ─────────────────►  │ makes the new threads ready, and holds its next call back
//!   │ ◄──────────── that call       │
//!   │ the highest of those ──────►  │ lets the calls before that one run
//!   │ ◄──────────── they have ended │
//!   │ halt, and then the plan ───►  │ replaces its threads
//! ```
//!
//! The plan has the new count only if all ranks still hold the same call back when they halt. So a
//! rank may give that up at any time, and no lost message keeps a call waiting for long.

use std::time::Duration;

use swml_proto::{Pause, Regrouping, Standing};

use super::{Agreement, System, embedding::Embedding, tuner::Tuner};
use crate::{Calls, calls::Sample};

/// A rank whose calls have ended holds the next back for this long at most.
const PATIENCE: Duration = Duration::from_millis(500);
/// A rank's threads count as busy from this part of their time on, and until they fall below this.
const BUSY_FROM: f64 = 0.75;
const BUSY_UNTIL: f64 = 0.6;

/// A rank's part.
#[derive(Default)]
pub(super) struct Participant {
    /// These go into its standing.
    pub is_busy: bool,
    pub pause: Option<Pause>,
    /// How many threads it has ready. It keeps them for as long as the order stands.
    pub recruits: Option<usize>,
    gives_up_at: Option<Duration>,
}

impl Participant {
    pub fn note(&mut self, sample: Sample) {
        self.is_busy = sample.busy >= if self.is_busy { BUSY_UNTIL } else { BUSY_FROM };
    }

    /// Ends its part in any regrouping but `ordered`, and begins that if it is new.
    pub fn follow(
        &mut self,
        ordered: Option<Regrouping>,
        (agreement, embedding): (&Agreement, &Embedding),
        calls: &Calls,
        system: &mut dyn System,
    ) {
        if self.pause.map(|it| it.id) == ordered.map(|it| it.id) {
            return;
        }
        calls.stop_holding();
        system.disband();
        (self.recruits, self.gives_up_at) = (None, None);
        self.pause = ordered.map(|Regrouping { id, threads, .. }| {
            let is_ready = agreement.with_threads(threads as usize).is_some_and(|next| {
                let next = Agreement { epoch: agreement.epoch + 1, ..next };
                let outcome = system.may_run(&next).and_then(|()| embedding.serve(&next, system));
                let outcome = outcome.and_then(|()| system.recruit(next));
                outcome.inspect_err(|why| tracing::debug!("not {threads} threads: {why}")).is_ok()
            });
            self.recruits = is_ready.then_some(threads as usize);
            Pause { id, call: is_ready.then(|| calls.hold_from(0)), is_idle: false }
        });
    }

    pub fn poll(&mut self, ordered: Option<Regrouping>, calls: &Calls, now: Duration) {
        let Some(Pause { call: held @ Some(_), is_idle, .. }) = &mut self.pause else { return };
        if self.gives_up_at.take_if(|time| now >= *time).is_some() {
            calls.stop_holding();
            *held = None;
            return;
        }
        if let Some(call) = ordered.and_then(|it| it.call).filter(|&call| Some(call) > *held) {
            *held = Some(calls.hold_from(call));
        }
        *is_idle = Some(calls.succeeded()) >= *held;
        self.gives_up_at = is_idle.then(|| self.gives_up_at.unwrap_or(now + PATIENCE));
    }

    pub fn next_tick(&self) -> Option<Duration> {
        self.gives_up_at
    }
}

/// Rank 0's part.
#[derive(Default)]
pub(super) struct Organizer {
    tuner: Tuner,
    /// Its own latest sample, until the tuner has had it.
    pub sample: Option<Sample>,
    pub ordered: Option<Regrouping>,
    count: u64,
}

impl Organizer {
    /// Call it while the job needs no other shares. Returns whether the ranks are ready to halt.
    pub fn poll<'a>(
        &mut self,
        agreement: &Agreement,
        mut standings: impl Iterator<Item = &'a Standing> + Clone,
    ) -> bool {
        let sample = self.sample.take();
        let Some(ordered) = &mut self.ordered else {
            let Agreement { threads, most_threads, .. } = *agreement;
            let wanted = sample.and_then(|sample| {
                let is_busy = standings.any(|it| it.is_busy);
                self.tuner.hear(sample.bytes_per_second, is_busy, threads, most_threads)
            });
            self.count += u64::from(wanted.is_some());
            self.ordered =
                wanted.map(|it| Regrouping { id: self.count, threads: it as u32, call: None });
            return false;
        };
        let id = ordered.id;
        let pauses = standings.clone().map(|it| it.pause.filter(|pause| pause.id == id));
        if pauses.clone().flatten().any(|pause| pause.call.is_none()) {
            self.ordered = None;
            return false;
        }
        if ordered.call.is_none() && pauses.clone().all(|pause| pause.is_some()) {
            ordered.call = pauses.filter_map(|pause| pause?.call).max();
        }
        standings.all(|it| is_ready(it, *ordered))
    }

    /// Any plan ends a regrouping. Returns its count and first call, if the halted ranks are ready.
    pub fn conclude<'a>(
        &mut self,
        mut standings: impl Iterator<Item = &'a Standing>,
    ) -> Option<(usize, u64)> {
        self.sample = None;
        self.tuner.note_plan();
        let ordered = self.ordered.take()?;
        let call = ordered.call.filter(|_| standings.all(|it| is_ready(it, ordered)))?;
        Some((ordered.threads as usize, call))
    }
}

fn is_ready(standing: &Standing, Regrouping { id, call, .. }: Regrouping) -> bool {
    standing.pause == Some(Pause { id, call, is_idle: true })
}
