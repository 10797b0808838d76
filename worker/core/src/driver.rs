//! One thread's way through the calls: it takes its pieces, polls its [`Role`], and gives up in time.

use std::{collections::VecDeque, ops::Range, sync::Arc, time::Duration};

use swml_proto::Halt;
use swml_wire::native::Operation;

use crate::{
    Account, Calls, Doubt, Error, NO_TIMEOUT, Piece, Statistics,
    calls::{Outlook, Timesheet, Turn},
    membership::Agreement,
    native::Thread,
};

/// A rank that has failed may have taken results with it, and then nothing but silence says so.
const DEPARTURE_GRACE: Duration = Duration::from_secs(1);
/// While a call gets nowhere, the daemons are told so this often.
const COMPLAIN_EVERY: Duration = Duration::from_secs(1);
/// The role is asked for its doubts this often.
const WATCH_EVERY: Duration = Duration::from_millis(100);

/// What a poll has brought.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Activity {
    Silence,
    Datagrams,
    Progress,
}

/// What a thread does with its pieces. After an error, it is only asked what it has finished.
pub trait Role {
    /// Queues the piece of a call behind the others.
    fn begin(&mut self, _call: u64, _operation: Operation) {}

    /// Takes in what has arrived, looks at the timers, and sends what is due, all without waiting.
    ///
    /// `now` is from before the sockets are read, so that a process which was not scheduled for a
    /// while does not take unread replies for lost ones.
    fn poll(&mut self, pieces: &mut [Piece], now: Duration) -> Result<Activity, Error>;

    /// Forgets the oldest piece if that is done, and returns whether it was.
    fn finished(&mut self, oldest: Option<&Piece>) -> bool;

    /// Whether it needs polls even without a piece, since other hosts wait for it to redo blocks.
    fn has_work(&self) -> bool {
        false
    }

    /// Ends its epoch. If it sends, it returns its thread's part of what rank 0 must know.
    fn halt(&mut self) -> Option<Halt> {
        None
    }

    /// Starts the epoch that follows a halt.
    fn resume(&mut self, _agreement: &Arc<Agreement>, _pieces: &mut [Piece]) -> Result<(), Error> {
        Ok(())
    }

    /// The shares that do not answer as they should.
    fn doubts(&self, _now: Duration) -> Vec<Doubt> {
        Vec::new()
    }

    /// Whether it would be faster in an epoch with all of the job's slots.
    fn lacks_slots(&self) -> bool {
        false
    }

    /// Whether it would be faster in an epoch in which all-gathers have slots of their own.
    fn lacks_tracks(&self) -> bool {
        false
    }

    /// A rank has stopped for good. Returns whether a piece that needs it will now fail as
    /// `Stalled` by itself.
    fn note_departure(&mut self, now: Duration) -> bool;

    /// The oldest piece has another timeout than those before it.
    fn set_timeout(&mut self, _timeout: Duration) {}

    /// It will not be polled again.
    fn stop(&mut self, _is_mismatch: bool) {}

    /// When to poll again, even if nothing arrives.
    fn next_tick(&self) -> Option<Duration>;

    /// What a piece that has made no progress for `stuck` waits for, if no daemon can know that.
    fn account(&self, _stuck: Duration, _now: Duration) -> Option<Account> {
        None
    }

    fn statistics(&self) -> Statistics;

    /// The part of a large call that goes to each share.
    fn fractions(&self) -> &[f32];
}

/// When a driver wants its next poll.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    Now,
    /// When something arrives, its waker is woken, or [`Driver::rest`] says.
    OnArrival,
    /// It has no piece, so only its waker matters.
    OnWake,
    Never,
}

/// It must always be given the same role.
pub struct Driver {
    calls: Arc<Calls>,
    thread: usize,
    timeout: Duration,
    outlook: Outlook,
    /// Those that it has not finished, the oldest first.
    pieces: VecDeque<Piece>,
    /// How many of those are of long calls, and what the latest poll did if there were any.
    long_pieces: usize,
    turn: Option<Turn>,
    timesheet: Timesheet,
    /// Once a rank has left, this says whether the role finds out what follows from that.
    is_role_watchful: Option<bool>,
    grace_from: Option<Duration>,
    stranded_from: Option<Duration>,
    /// The epoch that the role is in, and the latest that it has halted for.
    epoch: u64,
    halted_for: u64,
    doubts: Vec<Doubt>,
    next_watch: Duration,
    last_progress: Duration,
    last_arrival: Duration,
    last_complaint: Duration,
    has_stopped: bool,
}

impl Driver {
    /// A piece fails when it has made no progress for `timeout`, unless its call has another.
    pub fn new(calls: Arc<Calls>, thread: usize, timeout: Duration) -> Self {
        Self {
            calls,
            thread,
            timeout,
            outlook: Outlook::default(),
            pieces: VecDeque::new(),
            long_pieces: 0,
            turn: None,
            timesheet: Timesheet::default(),
            is_role_watchful: None,
            grace_from: None,
            stranded_from: None,
            epoch: 0,
            halted_for: 0,
            doubts: Vec::new(),
            next_watch: Duration::ZERO,
            last_progress: Duration::ZERO,
            last_arrival: Duration::ZERO,
            last_complaint: Duration::ZERO,
            has_stopped: false,
        }
    }

    pub fn poll(&mut self, role: &mut dyn Role, now: Duration) -> Next {
        if self.has_stopped {
            return Next::Never;
        }
        let known = self.pieces.len();
        self.take_news(role, now);
        if self.outlook.is_replaced {
            self.pieces.clear();
            self.has_stopped = true;
            return Next::Never;
        }
        let (has_begun, long_pieces) = (self.pieces.len() > known, self.long_pieces);
        if has_begun && role.lacks_tracks() {
            self.calls.ask_for_tracks();
        }
        self.follow_timeout(role);
        if let Err(error) = self.follow_epoch(role) {
            return self.stop(role, Some(error));
        }
        // Results that have arrived count, whatever has happened since.
        let has_work = !self.is_idle() || role.has_work();
        let pieces = self.pieces.make_contiguous();
        let outcome = if has_work { role.poll(pieces, now) } else { Ok(Activity::Silence) };
        let mut activity = *outcome.as_ref().unwrap_or(&Activity::Silence);
        while role.finished(self.pieces.front()) {
            let oldest = self.pieces.pop_front().map(|it| (it.call, it.operation()));
            let (call, operation) = oldest.expect("the role has begun it");
            self.long_pieces -= usize::from(Thread::is_long(operation));
            self.calls.finish(self.thread, call, role.statistics(), role.fractions());
            self.follow_timeout(role);
            activity = Activity::Progress;
        }
        if activity == Activity::Progress {
            self.last_progress = now;
        }
        if activity != Activity::Silence {
            self.last_arrival = now;
        }
        self.watch(role, now);
        self.turn = (long_pieces > 0).then_some(Turn {
            has_worked: has_begun || activity != Activity::Silence,
            has_progress: activity == Activity::Progress,
            has_finished: self.long_pieces < long_pieces,
            has_more: self.long_pieces > 0,
        });

        let is_late = now >= self.deadline();
        match outcome.err().or_else(|| is_late.then(|| Error::stalled(self.patience()))) {
            Some(mut error) => {
                let account = role.account(now - self.last_progress, now);
                if let Some((diagnosis, account)) = error.diagnosis().zip(account) {
                    *diagnosis = format!("This rank {}.", account.text);
                }
                self.stop(role, Some(error))
            }
            None if self.outlook.fails_from.is_some_and(|call| call <= self.oldest()) => {
                self.stop(role, None)
            }
            None if self.is_idle() && !role.has_work() => Next::OnWake,
            None if activity == Activity::Silence => Next::OnArrival,
            None => Next::Now,
        }
    }

    /// Call it after each poll. If the job measures what its threads gain, it asks `during` when
    /// that poll began and ended, by a clock that all threads of the rank have in common.
    #[inline]
    pub fn time_poll(&mut self, during: impl FnOnce() -> Range<Duration>) {
        if let Some(turn) = self.turn.take()
            && let Some(job) = self.outlook.agreement.as_ref().filter(|it| it.is_measured())
            && let Some(stint) = self.timesheet.note(during(), turn, job.threads)
        {
            self.calls.note_stint(stint);
        }
    }

    fn take_news(&mut self, role: &mut dyn Role, now: Duration) {
        let known = self.pieces.len();
        self.calls.look(self.thread, &mut self.outlook, &mut self.pieces);
        if known == 0 && !self.is_idle() {
            (self.last_progress, self.last_arrival) = (now, now);
        }
        for piece in self.pieces.range(known..) {
            role.begin(piece.call, piece.operation());
            self.long_pieces += usize::from(Thread::is_long(piece.operation()));
        }
        self.stranded_from = self.outlook.outage_timeout.map(|_| self.stranded_from.unwrap_or(now));
        // A rank that has finished still serves its share, so a mere pause must not end the call.
        if self.outlook.has_rank_left
            && (!*self.is_role_watchful.get_or_insert_with(|| role.note_departure(now))
                || self.outlook.has_rank_failed)
        {
            self.grace_from.get_or_insert(now);
        }
    }

    fn follow_epoch(&mut self, role: &mut dyn Role) -> Result<(), Error> {
        if let Some(agreement) = self.outlook.agreement.as_ref().filter(|it| it.epoch > self.epoch)
        {
            // A thread that is new in this epoch has no halt to make up for.
            (self.epoch, self.halted_for) = (agreement.epoch, agreement.epoch);
            role.resume(agreement, self.pieces.make_contiguous())?;
        }
        if self.outlook.halt_for > self.halted_for {
            (self.halted_for, self.next_watch) = (self.outlook.halt_for, Duration::ZERO);
            self.calls.note_halt(self.thread, role.halt());
        }
        Ok(())
    }

    fn watch(&mut self, role: &dyn Role, now: Duration) {
        // A thread without work may sleep for long, and must not leave a doubt standing.
        if now >= self.next_watch || !(self.doubts.is_empty() || role.has_work()) {
            self.next_watch = now + WATCH_EVERY;
            let doubts = role.doubts(now);
            if doubts != self.doubts {
                self.calls.doubt(self.thread, doubts.clone());
                self.doubts = doubts;
            }
            if role.lacks_slots() {
                self.calls.ask_for_slots();
            }
        }
    }

    fn follow_timeout(&mut self, role: &mut dyn Role) {
        let own = self.pieces.front().and_then(|piece| piece.timeout);
        if let Some(timeout) = own.filter(|&it| it != self.timeout) {
            self.timeout = timeout;
            role.set_timeout(timeout);
        }
    }

    /// Lets go of the pieces. With an `error`, the oldest of them fails with that.
    pub fn stop(&mut self, role: &mut dyn Role, error: Option<Error>) -> Next {
        if !std::mem::replace(&mut self.has_stopped, true) {
            role.stop(matches!(error, Some(Error::Mismatch)));
            let failure = error.map(|error| (error, self.oldest()));
            self.pieces.clear();
            self.calls.stop(self.thread, role.statistics(), failure);
        }
        Next::Never
    }

    /// The thread is about to sleep. Returns when it must poll at the latest.
    pub fn rest(&mut self, role: &dyn Role, now: Duration) -> Duration {
        let waited = self.silence(now);
        let unanswered =
            (waited >= COMPLAIN_EVERY).then(|| Account { waited, text: String::new() });
        if now - self.last_complaint >= COMPLAIN_EVERY
            && !self.is_idle()
            && let Some(account) = role.account(now - self.last_progress, now).or(unanswered)
        {
            self.last_complaint = now;
            self.calls.complain(account);
        }
        role.next_tick().unwrap_or(Duration::MAX).min(self.deadline())
    }

    /// For how long nothing has arrived.
    pub fn silence(&self, now: Duration) -> Duration {
        now - self.last_arrival
    }

    pub fn is_idle(&self) -> bool {
        self.pieces.is_empty()
    }

    fn oldest(&self) -> u64 {
        self.pieces.front().map_or(self.outlook.next, |piece| piece.call)
    }

    /// A call without a timeout waits for a late rank for ever, but not for a network that is down.
    fn outage(&self) -> Option<(Duration, Duration)> {
        self.stranded_from.zip(self.outlook.outage_timeout).filter(|_| self.timeout >= NO_TIMEOUT)
    }

    fn patience(&self) -> Duration {
        self.outage().map_or(self.timeout, |(_, timeout)| timeout)
    }

    fn deadline(&self) -> Duration {
        let grace = self.grace_from.map(|from| (from, DEPARTURE_GRACE));
        let waits = [(Duration::ZERO, self.timeout)].into_iter().chain(grace).chain(self.outage());
        let ends = waits.map(|(from, wait)| from.max(self.last_progress) + wait);
        ends.min().filter(|_| !self.is_idle()).unwrap_or(Duration::MAX)
    }
}
