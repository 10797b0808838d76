//! The table of a worker's calls, which is all that its threads have in common.
//!
//! Calls are numbered as they are submitted, and pass each of these marks in that order:
//!
//! ```text
//!         ended            released              submitted
//! ──────────┼─────────────────┼──────────────────────┼──────
//!   over      threads run them   they wait their turn
//! ```
//!
//! A failure stops the calls from some number on. Those end once every thread has let go of them.

// Only the table knows that the pieces which it hands out do not conflict.
#![allow(unsafe_code)]

mod errands;
mod load;

use std::{
    collections::VecDeque,
    sync::{
        Arc, Condvar, Mutex, MutexGuard,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::Waker,
    time::Duration,
};

pub use errands::{Account, Doubt};
pub(crate) use errands::{Errands, Farewell};
use load::Gauge;
pub(crate) use load::{Sample, Timesheet, Turn};
use swml_limits::MAX_THREADS;
use swml_proto::Halt;

use crate::{Collective, Error, Format, Piece, Statistics, membership::Agreement, native::Thread};

/// Even calls of one packet fill a window with this many, and no work grows with those behind them.
const MAX_RELEASED: usize = 256;

/// The longest timeout, which is a year. A program that wants none gives this.
pub const NO_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);

/// It keeps a call's memory alive until the call has ended.
pub type Owner = Arc<dyn Send + Sync>;

/// What a thread needs to know besides its new pieces.
#[derive(Default)]
pub(crate) struct Outlook {
    /// The first call that the thread has not been given or spared.
    pub next: u64,
    pub fails_from: Option<u64>,
    /// Whether a rank has gone that will send nothing more, and whether one has failed or died.
    pub has_rank_left: bool,
    pub has_rank_failed: bool,
    pub agreement: Option<Arc<Agreement>>,
    pub halt_for: u64,
    /// Whether that agreement is for another count of threads, which replace these.
    pub is_replaced: bool,
    /// It is there while the job is cut off from its shares or from a rank.
    pub outage_timeout: Option<Duration>,
}

/// What the table knows of a thread.
struct ThreadState {
    waker: Waker,
    statistics: Statistics,
    doubts: Vec<Doubt>,
    /// What its role has said in halting, until all threads have halted.
    halt: Option<Option<Halt>>,
}

struct Entry {
    collective: Collective,
    /// The threads that have yet to finish their pieces.
    unfinished: usize,
    owner: Option<Owner>,
    timeout: Option<Duration>,
}

struct Failure {
    error: Error,
    from: u64,
    /// The calls from this one on were made after the program could know, and get `Poisoned`.
    known_from: Option<u64>,
}

#[derive(Default)]
struct State {
    format: Format,
    /// It replaces the timeout that the rank joined with, for the calls that are submitted now.
    timeout: Option<Duration>,
    threads: Vec<ThreadState>,
    running_threads: usize,
    /// The counts of the threads that those have replaced.
    earlier: Statistics,
    gauge: Gauge,
    /// No call is released from this one on, so that the threads can be replaced.
    held_from: Option<u64>,
    /// The rank has finished, but its threads go on until they are dismissed.
    is_lingering: bool,
    /// The latest agreement, and the latest epoch that the threads were told to halt for.
    agreement: Option<Arc<Agreement>>,
    halt_for: u64,
    outage_timeout: Option<Duration>,
    /// The calls that have not ended, and how many of them have been released.
    entries: VecDeque<Entry>,
    released: usize,
    succeeded: u64,
    submitted: u64,
    failure: Option<Failure>,
    /// Whether all calls that have not succeeded have failed, the future ones too.
    is_over: bool,
    /// The error that names the first rank to leave, or one that has died since.
    departure: Option<Error>,
    /// How many calls a rank had made when it finished.
    last_calls: Option<u64>,
    has_rank_left: bool,
    has_rank_failed: bool,
    fractions: Vec<f32>,
    errands: Errands,
    waiters: usize,
}

impl State {
    fn statistics(&self) -> Statistics {
        self.threads.iter().fold(self.earlier, |all, own| all.plus(own.statistics))
    }

    /// The first call that has not been released.
    fn unreleased(&self) -> u64 {
        self.succeeded + self.released as u64
    }

    fn outcome(&self, call: u64) -> Option<Result<(), Error>> {
        match &self.failure {
            _ if call < self.succeeded => Some(Ok(())),
            Some(Failure { error, known_from, .. }) if self.is_over => {
                Some(Err(if Some(call) < *known_from { error.clone() } else { Error::Poisoned }))
            }
            _ => None,
        }
    }

    /// The rank makes no more calls, and any that it still submits get `error`.
    fn finish(&mut self, error: Error) {
        if self.failure.is_none() {
            self.is_lingering = self.entries.is_empty();
            let finished = self.is_lingering.then_some(Farewell::Finished(self.succeeded));
            self.errands.farewell = Some(finished.unwrap_or(Farewell::Cancelled));
        }
        self.fail(error, 0);
    }

    /// A failure of an earlier call is the cause of any other.
    fn fail(&mut self, mut error: Error, from: u64) {
        let from = from.max(self.succeeded);
        if self.failure.as_ref().is_none_or(|failure| from < failure.from) {
            self.errands.needs_diagnosis = error.diagnosis().is_some();
            let known_from = self.failure.take().and_then(|failure| failure.known_from);
            self.failure = Some(Failure { error, from, known_from });
        }
    }
}

/// Any thread may use it. Only [`Calls::wait`] blocks.
pub struct Calls {
    state: Mutex<State>,
    has_ended: Condvar,
    has_news: [AtomicBool; MAX_THREADS],
    membership: Waker,
}

impl Calls {
    /// `membership` is woken when it has something to do for the calls.
    pub fn new(membership: Waker) -> Arc<Self> {
        let state = Mutex::default();
        let has_news = [const { AtomicBool::new(true) }; _];
        Arc::new(Self { state, has_ended: Condvar::new(), has_news, membership })
    }

    /// Makes it ready for calls. Each of `threads` is woken when its driver should be polled.
    ///
    /// For an epoch with another count of threads, call it again once the old drivers have been
    /// dropped, and before a new one is polled.
    pub fn open(&self, format: Format, shares: usize, threads: impl Iterator<Item = Waker>) {
        let state = &mut *self.lock();
        state.earlier = state.statistics();
        let (statistics, doubts) = (Statistics::default(), Vec::new());
        let thread = |waker| ThreadState { waker, statistics, doubts: doubts.clone(), halt: None };
        state.threads = threads.map(thread).collect();
        // The old threads had halted before they were given any of these.
        let first = Thread { index: 0, count: state.threads.len() };
        for entry in &mut state.entries {
            entry.unfinished = 1 + first.helpers(entry.collective.operation());
        }
        self.has_news.iter().for_each(|it| it.store(true, SeqCst));
        state.threads.iter().for_each(|thread| thread.waker.wake_by_ref());
        state.errands.doubts = Some(doubts);
        (state.format, state.running_threads) = (format, state.threads.len());
        (state.fractions, state.errands.has_new_split) = (vec![1.0 / shares as f32; shares], true);
        self.membership.wake_by_ref();
    }

    /// Queues a call behind the others, and returns its number. A caller that `will_drive` the
    /// first thread's driver itself must poll that, or else [wake](Calls::wake_first) the thread.
    pub fn submit(
        &self,
        collective: Collective,
        owner: Option<Owner>,
        will_drive: bool,
    ) -> Result<u64, Error> {
        let mut state = self.lock();
        if let Err(error) = state.format.check(&collective) {
            drop(state);
            self.refuse();
            return Err(error);
        }
        let (call, thread) = (state.submitted, Thread { index: 0, count: state.threads.len() });
        state.submitted += 1;
        if !state.is_over {
            let unfinished = 1 + thread.helpers(collective.operation());
            let timeout = state.timeout;
            state.entries.push_back(Entry { collective, unfinished, owner, timeout });
            self.has_news[0].fetch_or(will_drive, SeqCst);
            // Behind a call that waits, this one need not be looked at.
            if state.released + 1 == state.entries.len() {
                self.release(&mut state);
            }
        } else if let Some(first) = state.failure.as_ref().filter(|it| it.known_from == Some(call))
        {
            // The program may never wait for the call whose error has the cause.
            tracing::warn!("an earlier call failed: {}", first.error);
        }
        Ok(call)
    }

    /// Gives the calls that are submitted from now on another timeout.
    pub fn set_timeout(&self, timeout: Duration) {
        self.lock().timeout = Some(timeout);
    }

    /// The latest timeout that was set, if any.
    pub(crate) fn timeout(&self) -> Option<Duration> {
        self.lock().timeout
    }

    pub fn wake_first(&self) {
        self.lock().threads[0].waker.wake_by_ref();
    }

    /// Notes a call that could not be submitted. The rank leaves once the earlier ones have ended,
    /// since its next would be summed with the other ranks' current one.
    pub fn refuse(&self) {
        self.change(|state| {
            let (error, next) = ("it made a call with a bad argument".into(), state.submitted);
            state.fail(Error::Invalid(error), next);
            state.failure.iter_mut().for_each(|it| _ = it.known_from.get_or_insert(next));
        });
    }

    /// How a call has ended, if it has.
    pub fn outcome(&self, call: u64) -> Option<Result<(), Error>> {
        self.lock().outcome(call)
    }

    /// As [`Calls::outcome`], after waiting up to `timeout` for that.
    pub fn wait(&self, call: u64, timeout: Duration) -> Option<Result<(), Error>> {
        let mut state = self.lock();
        state.waiters += 1;
        let waited =
            self.has_ended.wait_timeout_while(state, timeout, |it| it.outcome(call).is_none());
        let (mut state, _) = waited.expect("no holder panics");
        state.waiters -= 1;
        state.outcome(call)
    }

    /// Makes the unfinished calls fail, or else the next. The rank leaves as one that has failed.
    pub fn end(&self, error: Error) {
        self.change(|state| {
            // Rank 0 takes the meeting point with it, even if it fails only as another has left.
            let is_consequence = state.has_rank_failed && matches!(error, Error::RankLeft { .. });
            state.fail(state.departure.clone().filter(|_| is_consequence).unwrap_or(error), 0);
        });
    }

    /// Cancels the unfinished calls. The rank leaves as one that has finished, and so keeps its share up.
    pub fn close(&self) {
        self.change(|state| state.finish(Error::Cancelled));
    }

    /// Lets the threads of a rank that has finished end, since no other rank needs them any more.
    pub fn dismiss(&self) {
        self.change(|state| state.is_lingering = false);
    }

    /// Why the calls have failed, or will.
    pub fn failure(&self) -> Option<Error> {
        self.lock().failure.as_ref().map(|failure| failure.error.clone())
    }

    /// The counts of all threads, as of the latest piece that each has finished.
    pub fn statistics(&self) -> Statistics {
        self.lock().statistics()
    }

    /// The latest agreement, if there has been one, and the part of a large call that each share gets.
    pub fn split(&self) -> (Option<Arc<Agreement>>, Vec<f32>) {
        let state = self.lock();
        (state.agreement.clone(), state.fractions.clone())
    }

    /// Gives a thread its pieces of the calls that were released since its last look. It is cheap
    /// unless there is news. The thread must drop each piece before it finishes it, or stops.
    #[inline]
    pub(crate) fn look(&self, index: usize, outlook: &mut Outlook, pieces: &mut VecDeque<Piece>) {
        if !(self.has_news[index].load(SeqCst) && self.has_news[index].swap(false, SeqCst)) {
            return;
        }
        let state = self.lock();
        let (thread, block) = (Thread { index, count: state.threads.len() }, state.format.block);
        // Nothing can be redone without all ranks, and followers must see their leader stop.
        let lingers = state.is_lingering && !state.has_rank_left;
        outlook.fails_from = state.failure.as_ref().filter(|_| !lingers).map(|it| it.from);
        (outlook.has_rank_left, outlook.has_rank_failed) =
            (state.has_rank_left, state.has_rank_failed);
        (outlook.halt_for, outlook.outage_timeout) = (state.halt_for, state.outage_timeout);
        outlook.agreement.clone_from(&state.agreement);
        outlook.is_replaced = state.agreement.as_ref().is_some_and(|it| it.threads != thread.count);
        outlook.next = outlook.next.max(state.succeeded);
        let end = state.unreleased().min(outlook.fails_from.unwrap_or(u64::MAX));
        while outlook.next < end {
            let Entry { collective, timeout, .. } =
                &state.entries[(outlook.next - state.succeeded) as usize];
            if let Some(blocks) = thread.blocks(outlook.next as u32, collective.operation(), block)
            {
                // SAFETY: released calls do not conflict, threads have different blocks of each, and
                // the call does not end before this thread has finished it or stopped.
                pieces.push_back(unsafe {
                    collective.piece(outlook.next, (blocks, block), *timeout)
                });
            }
            outlook.next += 1;
        }
    }

    /// A thread has the results of its piece of `call`.
    pub(crate) fn finish(&self, thread: usize, call: u64, counts: Statistics, split: &[f32]) {
        self.change(|state| {
            state.entries[(call - state.succeeded) as usize].unfinished -= 1;
            state.threads[thread].statistics = counts;
            // The thread may still be in the epoch before.
            if thread == 0 && state.fractions != split && state.fractions.len() == split.len() {
                split.clone_into(&mut state.fractions);
                state.errands.has_new_split = true;
                self.membership.wake_by_ref();
            }
        });
    }

    /// A thread does no more. If it has a `failure`, that is of this call.
    pub(crate) fn stop(&self, thread: usize, counts: Statistics, failure: Option<(Error, u64)>) {
        self.change(|state| {
            state.threads[thread].statistics = counts;
            state.running_threads -= 1;
            if let Some((error, call)) = failure {
                let is_stall = matches!(error, Error::Stalled { .. });
                state.fail(state.departure.clone().filter(|_| is_stall).unwrap_or(error), call);
            }
        });
    }

    /// Makes a change, and then ends and releases the calls that it allows.
    fn change(&self, change: impl FnOnce(&mut State)) {
        // Owners are dropped after the lock, since that runs the program's code.
        let mut ended = Vec::new();
        let state = &mut *self.lock();
        change(state);
        while let Some(entry) = state.entries.pop_front_if(|entry| entry.unfinished == 0) {
            ended.extend(entry.owner);
            (state.succeeded, state.released) = (state.succeeded + 1, state.released - 1);
            let operation = entry.collective.operation();
            if Thread::is_long(operation) {
                state.gauge.count(operation.wire_len());
            }
            if state.held_from == Some(state.succeeded) {
                self.membership.wake_by_ref();
            }
        }
        if let Some(departure) = state.departure.clone() {
            match state.last_calls {
                Some(calls) if state.submitted > calls => state.fail(departure, calls),
                // A rank that has left cannot have finished a call that this one has not made. So
                // this one needs no more results, and its leaving tells the other ranks so.
                _ if state.entries.is_empty() && state.failure.is_none() => state.finish(departure),
                _ => {}
            }
        }
        self.release(state);
        if let Some(failure) = &mut state.failure {
            // The diagnosis comes before leaving, which would change what the daemons see.
            if (state.running_threads == 0 || state.is_lingering) && !state.errands.needs_diagnosis
            {
                // If no call is in progress, the next gets the error.
                let told = state.submitted + u64::from(state.entries.is_empty());
                failure.known_from.get_or_insert(told);
                state
                    .errands
                    .farewell
                    .get_or_insert_with(|| Farewell::Failed(failure.error.clone()));
                ended.extend(state.entries.drain(..).filter_map(|entry| entry.owner));
                (state.released, state.is_over) = (0, true);
            }
            self.notify_all(state);
            self.membership.wake_by_ref();
        }
        if state.waiters > 0 {
            self.has_ended.notify_all();
        }
    }

    /// Lets calls run in order, each once those whose memory it shares have ended.
    fn release(&self, state: &mut State) {
        while state.released < MAX_RELEASED
            && state.held_from.is_none_or(|call| state.unreleased() < call)
            && let Some(next) = state.entries.get(state.released)
            && let mut running = state.entries.range(..state.released).rev()
            && !running.any(|earlier| earlier.collective.conflicts_with(&next.collective))
        {
            let call = state.unreleased() as u32;
            Thread::all(state.threads.len())
                .filter(|thread| thread.place(call, next.collective.operation()).is_some())
                .for_each(|thread| self.notify(state, thread.index));
            state.released += 1;
        }
    }

    fn notify(&self, state: &State, thread: usize) {
        if !self.has_news[thread].swap(true, SeqCst) {
            state.threads[thread].waker.wake_by_ref();
        }
    }

    fn notify_all(&self, state: &State) {
        (0..state.threads.len()).for_each(|thread| self.notify(state, thread));
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no holder panics")
    }
}
