//! The window: which lane sends, which reply counts, and when to give up.

use std::{collections::VecDeque, time::Duration};

use super::{
    Plan, Values,
    block::{Layout, Position},
    timer::Timer,
};
use crate::Error;

/// A block takes up to two rounds, and a call must not run out of its 32-bit tsi.
const MAX_BLOCKS: usize = 1 << 30;

/// Totals since the worker joined.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Statistics {
    /// Packets sent, retransmissions included.
    pub packets_sent: u64,
    pub retransmissions: u64,
    /// Packets from the switch that were duplicates, late or damaged.
    pub ignored_replies: u64,
}

/// Names a round of a lane. All ranks give a round the same tag, and it rises on each lane.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tag {
    /// Counts the calls that sent anything. UDP's job number is its low byte.
    pub call: u32,
    pub tsi: u32,
    pub set: u8,
}

/// A block that must be sent now.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub lane: usize,
    pub tag: Tag,
    pub exponents: [i8; 2],
    position: Position,
}

#[derive(Clone, Copy, Debug, Default)]
struct Lane {
    /// `None` when the lane has nothing left to do in this call.
    position: Option<Position>,
    tsi: u32,
    set: u8,
    /// How often this round has been sent.
    attempts: u32,
    is_due: bool,
    sent_at: Duration,
    /// The place of its last transmission among all of them.
    order: u64,
}

/// One rank's state. Times are from any fixed start, and every method of a call must be given the
/// same [`Values`]. After an error it must not be used again.
#[derive(Debug)]
pub struct Reducer {
    plan: Plan,
    patience: Duration,
    lanes: Vec<Lane>,
    due: VecDeque<usize>,
    busy_lanes: usize,
    layout: Layout,
    /// Calls begun, empty ones included.
    calls: u64,
    /// The [`Tag::call`] of the current call.
    call: u32,
    timer: Timer,
    /// The greatest [`Lane::order`] that has had its reply.
    newest_answered: u64,
    last_progress: Duration,
    /// The last progress, or the last time that silence made every lane send again.
    quiet_since: Duration,
    next_tick: Duration,
    statistics: Statistics,
}

impl Reducer {
    /// A call fails when it has made no progress for `patience`.
    pub fn new(plan: Plan, patience: Duration) -> Self {
        Self {
            plan,
            patience,
            lanes: vec![Lane::default(); plan.lanes],
            due: VecDeque::with_capacity(plan.lanes),
            busy_lanes: 0,
            layout: Layout::default(),
            calls: 0,
            call: u32::MAX,
            timer: Timer::default(),
            newest_answered: 0,
            last_progress: Duration::ZERO,
            quiet_since: Duration::ZERO,
            next_tick: Duration::ZERO,
            statistics: Statistics::default(),
        }
    }

    pub fn plan(&self) -> Plan {
        self.plan
    }

    pub fn statistics(&self) -> Statistics {
        self.statistics
    }

    /// Starts a call, once the one before is done.
    pub fn begin(&mut self, values: &Values, now: Duration) -> Result<(), Error> {
        self.layout = Layout::new(self.plan, values, self.calls);
        if self.layout.blocks > MAX_BLOCKS {
            let problem = format!("a call has at most {MAX_BLOCKS} packets: split the slice");
            return Err(Error::Invalid(problem));
        }
        self.calls += 1;
        self.busy_lanes = self.layout.lanes;
        self.call = self.call.wrapping_add((self.busy_lanes > 0).into());
        for index in 0..self.busy_lanes {
            self.lanes[index].position = Some(self.layout.start(index));
            self.lanes[index].tsi = index as u32;
            self.send_soon(index);
        }
        (self.last_progress, self.quiet_since) = (now, now);
        self.next_tick = now + self.timer.silence().min(self.patience);
        Ok(())
    }

    pub fn is_done(&self) -> bool {
        self.busy_lanes == 0
    }

    /// The next block to send, which from now on counts as in flight.
    pub fn next_request(&mut self, values: &Values, now: Duration) -> Option<Request> {
        loop {
            let index = self.due.pop_front()?;
            let lane = &mut self.lanes[index];
            lane.is_due = false;
            // A reply may have come since the lane timed out.
            let Some(position) = lane.position else { continue };

            let packets = self.plan.packets_per_message as u64;
            self.statistics.packets_sent += packets;
            self.statistics.retransmissions += if lane.attempts > 0 { packets } else { 0 };
            lane.attempts += 1;
            (lane.sent_at, lane.order) = (now, self.statistics.packets_sent);
            let tag = Tag { call: self.call, tsi: lane.tsi, set: lane.set };
            let exponents = self.layout.exponents(position, values);
            return Some(Request { lane: index, tag, exponents, position });
        }
    }

    /// When [`Reducer::tick`] may next have something to do.
    pub fn next_tick(&self) -> Duration {
        self.next_tick
    }

    /// Makes overdue lanes send again. It is cheap before [`Reducer::next_tick`].
    pub fn tick(&mut self, now: Duration) -> Result<(), Error> {
        if now < self.next_tick || self.is_done() {
            return Ok(());
        }
        let deadline = self.last_progress + self.patience;
        if now >= deadline {
            return Err(Error::Stalled { waited: self.patience });
        }
        let is_silent = now >= self.quiet_since + self.timer.silence();
        if is_silent {
            self.timer.on_silence();
            self.quiet_since = now;
        }
        self.next_tick = deadline.min(self.quiet_since + self.timer.silence());

        let timeout = self.timer.overtaken();
        for index in 0..self.layout.lanes {
            let lane = &self.lanes[index];
            let is_overtaken = lane.order < self.newest_answered;
            if lane.position.is_none() {
                continue;
            } else if is_silent || (is_overtaken && now >= lane.sent_at + timeout) {
                self.send_soon(index);
            } else if is_overtaken {
                // Not too soon, or steady loss would have every batch scan the lanes.
                let wake = (lane.sent_at + timeout).max(now + timeout / 4);
                self.next_tick = self.next_tick.min(wake);
            }
        }
        Ok(())
    }

    /// Fills `bytes` with the values of the request's `packet`-th packet.
    pub(super) fn write(
        &self,
        request: &Request,
        packet: usize,
        values: &Values,
        bytes: &mut [u8],
    ) {
        self.layout.write(request.position, values, packet * self.plan.payload.elements(), bytes);
    }

    /// The round that `lane` waits for, if there is such a lane and it has one in flight.
    pub(super) fn awaited(&self, lane: usize) -> Option<Tag> {
        let lane = self.lanes.get(lane).filter(|lane| lane.attempts > 0)?;
        Some(Tag { call: self.call, tsi: lane.tsi, set: lane.set })
    }

    pub(super) fn was_resent(&self, lane: usize) -> bool {
        self.lanes[lane].attempts > 1
    }

    pub(super) fn send_soon(&mut self, lane: usize) {
        if !std::mem::replace(&mut self.lanes[lane].is_due, true) {
            self.due.push_back(lane);
        }
    }

    pub(super) fn ignore_reply(&mut self) {
        self.statistics.ignored_replies += 1;
    }

    /// Takes in the whole result of the round that a lane [awaits](Reducer::awaited).
    pub(super) fn accept(
        &mut self,
        index: usize,
        exponents: [i8; 2],
        sums: &[u8],
        values: &mut Values,
        now: Duration,
    ) -> Result<(), Error> {
        let lane = &mut self.lanes[index];
        let Some(position) = lane.position else { return Ok(()) };
        lane.position = self.layout.read(position, exponents, sums, values)?;

        self.timer.on_reply((lane.attempts == 1).then(|| now.saturating_sub(lane.sent_at)));
        self.newest_answered = self.newest_answered.max(lane.order);
        (self.last_progress, self.quiet_since) = (now, now);
        self.next_tick = self.next_tick.min(now + self.timer.overtaken());

        lane.attempts = 0;
        lane.set ^= 1;
        lane.tsi += self.layout.lanes as u32;
        match lane.position {
            Some(_) => self.send_soon(index),
            None => self.busy_lanes -= 1,
        }
        Ok(())
    }
}
