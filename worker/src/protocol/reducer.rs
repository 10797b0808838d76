//! Decides which channel sends, which reply counts, and when to give up.
//!
//! A channel sends its next round as soon as it has the result of the last. It sends a round again
//! if the round is *overtaken*, which means that a later request has been answered, or if the switch
//! has been *silent* on all channels. [`Timer`] says how long to wait in each case.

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
    /// Packets that were sent again because no result had come in time.
    pub retransmissions: u64,
    /// Packets from the switch that were duplicates, late or damaged.
    pub ignored_replies: u64,
}

/// The name of a round. All ranks give a round the same tag, and a channel's tags only rise.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tag {
    /// The count of earlier calls that sent anything. UDP's job number is its low byte.
    pub call: u32,
    /// The wire's tensor start index, which here numbers the rounds of a call.
    pub tsi: u32,
    /// Which of the slot's two sets the round uses. A channel alternates between them.
    pub set: u8,
}

/// A block that must be sent now.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub channel: usize,
    pub tag: Tag,
    pub exponents: [i8; 2],
    position: Position,
}

#[derive(Clone, Copy, Debug, Default)]
struct Channel {
    /// The current round, or `None` when the channel has nothing left to do in this call.
    position: Option<Position>,
    tsi: u32,
    set: u8,
    /// How often this round has been sent.
    attempts: u32,
    /// Whether the channel is in [`Reducer::due`].
    is_due: bool,
    sent_at: Duration,
    /// How many packets the rank had sent, on all channels, once this one last sent.
    order: u64,
}

/// One rank's state. Times are from any fixed start, and every method of a call must be given the
/// same [`Values`]. After an error it must not be used again.
#[derive(Debug)]
pub struct Reducer {
    plan: Plan,
    timeout: Duration,
    channels: Vec<Channel>,
    /// The channels that must send, in order.
    due: VecDeque<usize>,
    busy_channels: usize,
    layout: Layout,
    /// Calls begun, empty ones included.
    calls: u64,
    /// The [`Tag::call`] of the current call.
    call: u32,
    timer: Timer,
    /// The greatest [`Channel::order`] that has had its reply.
    newest_answered: u64,
    last_progress: Duration,
    /// The last progress, or the last time that silence made every channel send again.
    quiet_since: Duration,
    next_tick: Duration,
    statistics: Statistics,
}

impl Reducer {
    /// A call fails when it has made no progress for `timeout`.
    pub fn new(plan: Plan, timeout: Duration) -> Self {
        Self {
            plan,
            timeout,
            channels: vec![Channel::default(); plan.channels],
            due: VecDeque::with_capacity(plan.channels),
            busy_channels: 0,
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
        self.busy_channels = self.layout.channels;
        self.call = self.call.wrapping_add((self.busy_channels > 0).into());
        for index in 0..self.busy_channels {
            self.channels[index].position = Some(self.layout.start(index));
            self.channels[index].tsi = index as u32;
            self.send_soon(index);
        }
        (self.last_progress, self.quiet_since) = (now, now);
        self.next_tick = now + self.timer.silence().min(self.timeout);
        Ok(())
    }

    pub fn is_done(&self) -> bool {
        self.busy_channels == 0
    }

    /// The next block to send, which from now on counts as in flight.
    pub fn next_request(&mut self, values: &Values, now: Duration) -> Option<Request> {
        loop {
            let index = self.due.pop_front()?;
            let channel = &mut self.channels[index];
            channel.is_due = false;
            // A reply may have come since the channel timed out.
            let Some(position) = channel.position else { continue };

            let packets = self.plan.packets_per_message as u64;
            self.statistics.packets_sent += packets;
            self.statistics.retransmissions += if channel.attempts > 0 { packets } else { 0 };
            channel.attempts += 1;
            (channel.sent_at, channel.order) = (now, self.statistics.packets_sent);
            let tag = Tag { call: self.call, tsi: channel.tsi, set: channel.set };
            let exponents = self.layout.exponents(position, values);
            return Some(Request { channel: index, tag, exponents, position });
        }
    }

    /// When [`Reducer::tick`] may next have something to do.
    pub fn next_tick(&self) -> Duration {
        self.next_tick
    }

    /// Makes overdue channels send again. It is cheap before [`Reducer::next_tick`].
    pub fn tick(&mut self, now: Duration) -> Result<(), Error> {
        if now < self.next_tick || self.is_done() {
            return Ok(());
        }
        let deadline = self.last_progress + self.timeout;
        if now >= deadline {
            return Err(Error::Stalled { waited: self.timeout });
        }
        let is_silent = now >= self.quiet_since + self.timer.silence();
        if is_silent {
            self.timer.on_silence();
            self.quiet_since = now;
        }
        self.next_tick = deadline.min(self.quiet_since + self.timer.silence());

        let wait = self.timer.overtaken();
        for index in 0..self.layout.channels {
            let channel = &self.channels[index];
            let is_overtaken = channel.order < self.newest_answered;
            if channel.position.is_none() {
                continue;
            } else if is_silent || (is_overtaken && now >= channel.sent_at + wait) {
                self.send_soon(index);
            } else if is_overtaken {
                // The wake-up is put off a little, or under steady loss every batch would scan the
                // channels.
                let wake = (channel.sent_at + wait).max(now + wait / 4);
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

    /// The round that `channel` waits for, if there is such a channel and it has one in flight.
    pub(super) fn awaited(&self, channel: usize) -> Option<Tag> {
        let channel = self.channels.get(channel).filter(|channel| channel.attempts > 0)?;
        Some(Tag { call: self.call, tsi: channel.tsi, set: channel.set })
    }

    pub(super) fn was_resent(&self, channel: usize) -> bool {
        self.channels[channel].attempts > 1
    }

    pub(super) fn send_soon(&mut self, channel: usize) {
        if !std::mem::replace(&mut self.channels[channel].is_due, true) {
            self.due.push_back(channel);
        }
    }

    pub(super) fn ignore_reply(&mut self) {
        self.statistics.ignored_replies += 1;
    }

    /// Takes in the whole result of the round that a channel [awaits](Reducer::awaited).
    pub(super) fn accept(
        &mut self,
        index: usize,
        exponents: [i8; 2],
        sums: &[u8],
        values: &mut Values,
        now: Duration,
    ) -> Result<(), Error> {
        let channel = &mut self.channels[index];
        let Some(position) = channel.position else { return Ok(()) };
        channel.position = self.layout.read(position, exponents, sums, values)?;

        self.timer.on_reply((channel.attempts == 1).then(|| now.saturating_sub(channel.sent_at)));
        self.newest_answered = self.newest_answered.max(channel.order);
        (self.last_progress, self.quiet_since) = (now, now);
        self.next_tick = self.next_tick.min(now + self.timer.overtaken());

        channel.attempts = 0;
        channel.set ^= 1;
        channel.tsi += self.layout.channels as u32;
        match channel.position {
            Some(_) => self.send_soon(index),
            None => self.busy_channels -= 1,
        }
        Ok(())
    }
}
