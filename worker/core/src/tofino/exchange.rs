//! Takes each channel through the rounds of a call, and decides which reply counts and when to give
//! up. [`Schedule`] says when a round is sent.

use std::time::Duration;

use super::{
    Plan, Values,
    block::{Layout, Position},
    cores::Cores,
    schedule::{Schedule, Turn},
};
use crate::{Error, Statistics};

/// A block takes up to two rounds, and a call must not run out of its 32-bit tsi.
pub const MAX_BLOCKS: u64 = 1 << 30;

/// The name of a round. All ranks give a round the same tag, and a channel's tags only rise.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tag {
    /// The count of earlier calls. UDP's job number is its low byte.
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
    /// How many of the block's packets to send. Only a probe leaves any out.
    pub packets: usize,
    position: Position,
}

#[derive(Clone, Copy, Debug, Default)]
struct Channel {
    /// The current round, or `None` when the channel has nothing left to do in this call.
    position: Option<Position>,
    tsi: u32,
    set: u8,
    /// Those of its request, once it has been sent.
    exponents: [i8; 2],
}

/// One rank's state. Times are from any fixed start, and every method of a call must be given the
/// same [`Values`]. After an error it must not be used again.
#[derive(Debug)]
pub struct Exchange {
    plan: Plan,
    timeout: Duration,
    channels: Vec<Channel>,
    schedule: Schedule,
    busy_channels: usize,
    layout: Layout,
    /// Calls begun.
    calls: u64,
    last_progress: Duration,
    statistics: Statistics,
}

impl Exchange {
    /// A call fails when it has made no progress for `timeout`.
    pub fn new(plan: Plan, timeout: Duration) -> Self {
        Self {
            plan,
            timeout,
            channels: vec![Channel::default(); plan.channels],
            schedule: Schedule::new(plan),
            busy_channels: 0,
            layout: Layout::default(),
            calls: 0,
            last_progress: Duration::ZERO,
            statistics: Statistics::default(),
        }
    }

    pub fn set_timeout(&mut self, timeout: Duration) {
        self.timeout = timeout;
    }

    /// Says that the switch has `count` cores, which own `stripe` consecutive channels each, in
    /// turn. Without this, a core that falls behind the others would shrink the window.
    pub fn set_cores(&mut self, count: usize, stripe: usize) {
        self.schedule.cores = Cores::new(count, stripe);
    }

    pub fn plan(&self) -> Plan {
        self.plan
    }

    pub fn statistics(&self) -> Statistics {
        self.statistics
    }

    /// Starts a call of at most [`MAX_BLOCKS`], once the one before is done.
    pub fn begin(&mut self, values: &Values, now: Duration) {
        self.layout = Layout::new(self.plan, values, self.calls);
        self.calls += 1;
        self.busy_channels = self.layout.channels;
        for index in 0..self.busy_channels {
            self.channels[index].position = Some(self.layout.start(index));
            self.channels[index].tsi = index as u32;
            self.schedule.add(index, index as u32);
        }
        self.schedule.begin(now);
        self.last_progress = now;
    }

    /// When the latest call began, or last had a result.
    pub fn last_progress(&self) -> Duration {
        self.last_progress
    }

    pub fn is_done(&self) -> bool {
        self.busy_channels == 0
    }

    /// The next block to send, which from now on counts as in flight.
    pub fn next_request(&mut self, values: &Values, now: Duration) -> Option<Request> {
        let Turn { channel: index, packets, is_retransmission } = self.schedule.next_turn(now)?;
        self.statistics.packets_sent += packets as u64;
        self.statistics.retransmissions += if is_retransmission { packets as u64 } else { 0 };
        let tag = self.tag(index);
        let channel = &mut self.channels[index];
        let position = channel.position.expect("only a channel with a round is scheduled");
        channel.exponents = self.layout.exponents(position, values);
        Some(Request { channel: index, tag, exponents: channel.exponents, packets, position })
    }

    /// When [`Exchange::tick`] may next have something to do.
    pub fn next_tick(&self) -> Duration {
        self.schedule.next_tick().min(self.last_progress + self.timeout)
    }

    /// Makes overdue channels send again.
    pub fn tick(&mut self, now: Duration) -> Result<(), Error> {
        if self.is_done() {
            return Ok(());
        }
        if now >= self.last_progress + self.timeout {
            return Err(Error::stalled(self.timeout));
        }
        self.schedule.tick(now);
        Ok(())
    }

    fn tag(&self, channel: usize) -> Tag {
        let Channel { tsi, set, .. } = self.channels[channel];
        Tag { call: (self.calls - 1) as u32, tsi, set }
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
        let is_sent = channel < self.channels.len() && self.schedule.whole_attempts(channel) > 0;
        is_sent.then(|| self.tag(channel))
    }

    /// Whether `exponents` can be maxima that include those of the channel's request.
    pub(super) fn may_include_own(&self, channel: usize, exponents: [i8; 2]) -> bool {
        let own = self.channels[channel].exponents;
        exponents[0] >= own[0] && exponents[1] >= own[1]
    }

    pub(super) fn schedule(&mut self) -> &mut Schedule {
        &mut self.schedule
    }

    pub(super) fn ignore_reply(&mut self) {
        self.statistics.ignored_replies += 1;
    }

    /// Takes in the whole result of the round that a channel [awaits](Exchange::awaited).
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

        self.schedule.on_result(index, now);
        self.last_progress = now;
        channel.set ^= 1;
        channel.tsi += self.layout.channels as u32;
        match channel.position {
            Some(_) => self.schedule.add(index, channel.tsi),
            None => self.busy_channels -= 1,
        }
        Ok(())
    }
}
