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

use std::{
    collections::VecDeque,
    mem,
    sync::{
        Arc, Condvar, Mutex, MutexGuard,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::Waker,
    time::Duration,
};

use swml_limits::MAX_THREADS;
use swml_proto::Cause;

use crate::{Collective, Error, Format, Piece, Statistics, native::Thread};

/// Even calls of one packet fill a window with this many, and no work grows with those behind them.
const MAX_RELEASED: usize = 256;

/// It keeps a call's memory alive until the call has ended.
pub type Owner = Arc<dyn Send + Sync>;

/// What a call that is stuck waits for.
#[derive(Clone, Debug)]
pub struct Account {
    pub waited: Duration,
    /// It completes a sentence that begins with the rank. It is empty if no packet comes at all.
    pub text: String,
}

/// What the membership is to do for the calls.
#[derive(Default)]
pub(crate) struct Errands {
    pub complaint: Option<Account>,
    pub has_new_split: bool,
    pub needs_diagnosis: bool,
    /// Once the rank is to leave, this says whether it has finished or why it has failed.
    pub farewell: Option<Result<(), Error>>,
}

/// What a thread needs to know besides its new pieces.
#[derive(Clone, Copy, Default)]
pub(crate) struct Outlook {
    /// The first call that the thread has not been given or spared.
    pub next: u64,
    pub fails_from: Option<u64>,
    pub has_rank_left: bool,
    pub has_rank_failed: bool,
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
    /// In a job that embeds shares, a rank that has finished waits for the others to leave.
    is_awaited: bool,
    threads: Vec<(Waker, Statistics)>,
    running_threads: usize,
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
    has_rank_failed: bool,
    fractions: Vec<f32>,
    errands: Errands,
    waiters: usize,
}

impl State {
    fn outcome(&self, call: u64) -> Option<Result<(), Error>> {
        match &self.failure {
            _ if call < self.succeeded => Some(Ok(())),
            Some(Failure { error, known_from, .. }) if self.is_over => {
                Some(Err(if Some(call) < *known_from { error.clone() } else { Error::Poisoned }))
            }
            _ => None,
        }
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
    pub fn new(membership: Waker, is_awaited: bool) -> Arc<Self> {
        let state = Mutex::new(State { is_awaited, ..State::default() });
        let has_news = [const { AtomicBool::new(true) }; _];
        Arc::new(Self { state, has_ended: Condvar::new(), has_news, membership })
    }

    /// Makes it ready for calls. Each of `threads` is woken when its driver should be polled.
    pub fn open(&self, format: Format, shares: usize, threads: impl Iterator<Item = Waker>) {
        let mut state = self.lock();
        state.threads = threads.map(|waker| (waker, Statistics::default())).collect();
        state.threads.iter().for_each(|(waker, _)| waker.wake_by_ref());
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
        if let Err(error) = state.format.check(collective.operation()) {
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
        self.lock().threads[0].0.wake_by_ref();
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
        self.change(|state| {
            if state.failure.is_none() {
                state.errands.farewell = Some(Ok(()));
            }
            state.fail(Error::Cancelled, 0);
        });
    }

    /// Why the calls have failed, or will.
    pub fn failure(&self) -> Option<Error> {
        self.lock().failure.as_ref().map(|failure| failure.error.clone())
    }

    /// The counts of all threads, as of the latest piece that each has finished.
    pub fn statistics(&self) -> Statistics {
        self.lock().threads.iter().fold(Statistics::default(), |all, (_, own)| all.plus(*own))
    }

    /// The part of a large call that each share gets.
    pub fn fractions(&self) -> Vec<f32> {
        self.lock().fractions.clone()
    }

    /// A rank has left. Calls that it had made can still end well.
    pub(crate) fn note_departure(&self, error: Error, cause: Cause) {
        self.change(|state| {
            // A rank that has finished is not to blame for what a dead one has taken with it.
            state.departure.take_if(|_| cause == Cause::Died && !state.has_rank_failed);
            state.departure.get_or_insert(error);
            state.has_rank_failed |= cause != Cause::Finished;
            (0..state.threads.len()).for_each(|thread| self.notify(state, thread));
        });
    }

    pub(crate) fn take_errands(&self) -> Errands {
        let errands = &mut self.lock().errands;
        Errands {
            complaint: errands.complaint.take(),
            has_new_split: mem::take(&mut errands.has_new_split),
            farewell: errands.farewell.clone(),
            ..*errands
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
        if !(state.is_awaited && account.text.is_empty()) {
            state.errands.complaint = Some(account);
            self.membership.wake_by_ref();
        }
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
        outlook.fails_from = state.failure.as_ref().map(|failure| failure.from);
        outlook.has_rank_left = state.departure.is_some();
        outlook.has_rank_failed = state.has_rank_failed;
        outlook.next = outlook.next.max(state.succeeded);
        let end =
            (state.succeeded + state.released as u64).min(outlook.fails_from.unwrap_or(u64::MAX));
        while outlook.next < end {
            let Entry { collective, timeout, .. } =
                &state.entries[(outlook.next - state.succeeded) as usize];
            if let Some(bytes) = thread.bytes(outlook.next as u32, collective.operation(), block) {
                // SAFETY: released calls do not conflict, threads have different bytes of each, and
                // the call does not end before this thread has finished it or stopped.
                pieces.push_back(unsafe { collective.piece(outlook.next, bytes, *timeout) });
            }
            outlook.next += 1;
        }
    }

    /// A thread has the results of its piece of `call`.
    pub(crate) fn finish(&self, thread: usize, call: u64, counts: Statistics, split: &[f32]) {
        self.change(|state| {
            state.entries[(call - state.succeeded) as usize].unfinished -= 1;
            state.threads[thread].1 = counts;
            if thread == 0 && state.fractions != split {
                split.clone_into(&mut state.fractions);
                state.errands.has_new_split = true;
                self.membership.wake_by_ref();
            }
        });
    }

    /// A thread does no more. If it has a `failure`, that is of this call.
    pub(crate) fn stop(&self, thread: usize, counts: Statistics, failure: Option<(Error, u64)>) {
        self.change(|state| {
            (state.threads[thread].1, state.running_threads) = (counts, state.running_threads - 1);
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
        }
        // A rank that has left cannot have finished a call that this one has not made. So this one
        // needs no more results, and its leaving tells the ranks that serve shares so.
        let is_done = state.is_awaited && state.entries.is_empty() && state.failure.is_none();
        if let Some(departure) = state.departure.clone().filter(|_| is_done) {
            state.errands.farewell = Some(Ok(()));
            state.fail(departure, 0);
        }
        self.release(state);
        if let Some(failure) = &mut state.failure {
            // The diagnosis comes before leaving, which would change what the daemons see.
            if state.running_threads == 0 && !state.errands.needs_diagnosis {
                // If no call is in progress, the next gets the error.
                let told = state.submitted + u64::from(state.entries.is_empty());
                failure.known_from.get_or_insert(told);
                state.errands.farewell.get_or_insert_with(|| Err(failure.error.clone()));
                ended.extend(state.entries.drain(..).filter_map(|entry| entry.owner));
                (state.released, state.is_over) = (0, true);
            }
            (0..state.threads.len()).for_each(|thread| self.notify(state, thread));
            self.membership.wake_by_ref();
        }
        if state.waiters > 0 {
            self.has_ended.notify_all();
        }
    }

    /// Lets calls run in order, each once those whose memory it shares have ended.
    fn release(&self, state: &mut State) {
        while state.released < MAX_RELEASED
            && let Some(next) = state.entries.get(state.released)
            && let mut running = state.entries.range(..state.released).rev()
            && !running.any(|earlier| earlier.collective.conflicts_with(&next.collective))
        {
            let call = (state.succeeded + state.released as u64) as u32;
            Thread::all(state.threads.len())
                .filter(|thread| thread.place(call, next.collective.operation()).is_some())
                .for_each(|thread| self.notify(state, thread.index));
            state.released += 1;
        }
    }

    fn notify(&self, state: &State, thread: usize) {
        if !self.has_news[thread].swap(true, SeqCst) {
            state.threads[thread].0.wake_by_ref();
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no holder panics")
    }
}
