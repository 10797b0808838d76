//! Calls in the native protocol, whose packets follow each other without a gap.
//!
//! The driver's thread runs the first [`Lane`], which has a piece of every call. Each other lane has
//! a [`Helper`], and a piece of the long calls.

mod helper;
mod lane;
mod loan;

use std::{collections::VecDeque, os::fd::BorrowedFd, sync::Arc, time::Duration};

use helper::{Assignment, Helper};
pub use lane::{Lane, Path};
use swml_wire::native::Operation;

use super::{Account, Engine, Peers};
use crate::{
    Error, Statistics, embedded::Followers, interrupts::Interrupts, protocol::native::Thread, stop,
    tensor::Tensors,
};

pub struct NativeEngine {
    lane: Lane,
    /// Why `lane` has failed, in a later call than one that the helpers may still finish.
    failure: Option<Error>,
    helpers: Vec<Helper>,
    followers: Followers,
    /// For each call that has begun and not finished, whether the helpers take part.
    begun: VecDeque<bool>,
    /// The calls after those, which some follower has yet to make.
    awaited: VecDeque<Operation>,
    next_call: u32,
    timeout: Duration,
    /// Since when this rank has done nothing but wait for its followers.
    waiting_since: Option<Duration>,
    /// When the followers were last told of progress, and the helpers last asked for it.
    last_report: Duration,
    last_inquiry: Duration,
}

impl NativeEngine {
    /// There is one lane at least. `driver` is rung when a helper has news.
    pub fn new(
        mut lanes: Vec<Lane>,
        followers: Followers,
        timeout: Duration,
        driver: &Arc<Interrupts>,
    ) -> Result<Self, Error> {
        let helpers = lanes.drain(1..).map(|lane| Helper::start(lane, driver.clone()));
        Ok(Self {
            helpers: helpers.collect::<Result<_, _>>()?,
            lane: lanes.remove(0),
            failure: None,
            followers,
            begun: VecDeque::new(),
            awaited: VecDeque::new(),
            next_call: 0,
            timeout,
            waiting_since: None,
            last_report: Duration::ZERO,
            last_inquiry: Duration::ZERO,
        })
    }

    fn poll_first_lane(
        &mut self,
        calls: &mut Tensors<'_>,
        have_helpers_results: bool,
        now: Duration,
    ) -> Result<bool, Error> {
        let (has_received, has_result) = self.lane.receive(calls, now)?;
        if (has_result || have_helpers_results) && now >= self.last_report + self.timeout / 8 {
            self.last_report = now;
            self.followers.report_progress();
        }
        self.gather(calls, now)?;
        Ok(self.lane.send(calls, now)? || has_received)
    }

    fn helpers_of_oldest(&self) -> &[Helper] {
        if self.begun.front() == Some(&true) { &self.helpers } else { &[] }
    }

    /// Begins the calls that the whole host has made.
    fn gather(&mut self, calls: &mut Tensors<'_>, now: Duration) -> Result<(), Error> {
        while let Some(&operation) = self.awaited.front()
            && self.followers.have_made(self.begun.len(), operation)?
        {
            self.awaited.pop_front();
            self.distribute(calls, operation)?;
        }
        let is_waiting = self.begun.is_empty() && !self.awaited.is_empty();
        self.waiting_since = is_waiting.then(|| self.waiting_since.unwrap_or(now));
        match self.waiting_since {
            Some(since) if now >= since + self.timeout => {
                Err(Error::Stalled { waited: self.timeout })
            }
            _ => Ok(()),
        }
    }

    /// Gives each lane its piece of the first call that has not begun.
    fn distribute(&mut self, calls: &mut Tensors<'_>, operation: Operation) -> Result<(), Error> {
        let (index, call, payload) = (self.begun.len(), self.next_call, self.lane.payload());
        let others = Thread::all(1 + self.helpers.len()).skip(1);
        let others = others.filter(|thread| thread.all_take_part(operation));
        let starts: Vec<_> =
            others.map(|it| it.blocks(operation, payload).start as usize * payload).collect();
        let mut host = self.followers.values(index, operation)?;
        if !starts.is_empty() {
            let whole = calls.remove(index).expect("the engine has been given it");
            let threads = self.helpers.iter().map(Helper::canceller).collect();
            let (first, pieces) = loan::lend(whole, operation, &starts, threads);
            calls.insert(index, first);
            for ((helper, own), &start) in self.helpers.iter().zip(pieces).zip(&starts).rev() {
                helper.assign(Assignment { call, operation, own, host: host.split_off(start) });
            }
        }
        self.lane.begin(call, operation, host);
        self.begun.push_back(!starts.is_empty());
        self.next_call = call.wrapping_add(1);
        Ok(())
    }

    /// Returns whether the helpers have had results. It says so only now and then, so that the
    /// driver sleeps while it waits for them.
    fn have_helpers_progressed(&mut self, now: Duration) -> bool {
        if now < self.last_inquiry + stop::CHECK_EVERY {
            return false;
        }
        self.last_inquiry = now;
        self.helpers.iter().filter(|helper| helper.take_progress()).count() > 0
    }
}

impl Engine for NativeEngine {
    fn begin(&mut self, operation: Operation) -> Result<(), Error> {
        if operation.blocks(self.lane.payload()) > u32::MAX.into() {
            return Err(Error::Invalid(format!(
                "a call has at most {} packets: split the slice",
                u32::MAX
            )));
        }
        self.awaited.push_back(operation);
        Ok(())
    }

    fn poll(&mut self, calls: &mut Tensors<'_>, now: Duration) -> Result<bool, Error> {
        let have_helpers_results = self.have_helpers_progressed(now);
        let outcome = match self.failure.take() {
            Some(error) => Err(error),
            None => self.poll_first_lane(calls, have_helpers_results, now),
        };
        // A failure counts once the oldest call waits for the lane that has it.
        if let Some(error) = self.helpers_of_oldest().iter().find_map(Helper::failure) {
            return Err(error);
        }
        match outcome {
            Err(error) if self.lane.is_oldest_done() && !self.helpers.is_empty() => {
                self.failure = Some(error);
                Ok(have_helpers_results)
            }
            outcome => Ok(outcome? || have_helpers_results),
        }
    }

    fn finished(&mut self) -> bool {
        let is_helped = self.helpers_of_oldest().iter().all(|it| it.report().finished > 0);
        if !(is_helped && self.lane.finished()) {
            return false;
        }
        self.helpers_of_oldest().iter().for_each(|helper| helper.report().finished -= 1);
        self.begun.pop_front();
        self.followers.end_call(self.lane.fractions());
        true
    }

    fn note_departure(&mut self, now: Duration) {
        self.lane.note_departure(now);
        let stalled = || Error::Stalled { waited: self.timeout };
        self.helpers.iter().for_each(|helper| helper.note_departure(stalled()));
    }

    fn next_tick(&self) -> Option<Duration> {
        let of_lane = self.lane.next_tick().filter(|_| self.failure.is_none());
        self.waiting_since.map(|since| since + self.timeout).or(of_lane)
    }

    fn account(&self, now: Duration) -> Option<Account> {
        let of_helpers = || self.helpers.iter().find_map(|it| it.report().account.clone());
        match self.waiting_since {
            Some(since) => Peers::late_followers(now - since, self.followers.late_ranks(0)),
            None => self.lane.account(now).or_else(of_helpers),
        }
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        if self.failure.is_some() {
            return Vec::new();
        }
        let mut descriptors = self.lane.descriptors();
        if !self.awaited.is_empty() {
            descriptors.extend(self.followers.awaited(self.begun.len()));
        }
        descriptors
    }

    fn statistics(&self) -> Statistics {
        let of_helpers = self.helpers.iter().map(|helper| helper.report().statistics);
        of_helpers.fold(self.lane.statistics(), Statistics::plus)
    }

    fn fractions(&self) -> &[f32] {
        self.lane.fractions()
    }
}
