//! Decides which round goes next, for the first time or again, within the congestion window.
//!
//! Ranks may differ in their windows. Each sends its lowest tsi first, and never holds back a round
//! below the highest that it has sent, so all of them send the job's oldest unfinished round.
//!
//! A round is *overtaken* when a later one has its result. If it stays so for a while it is *lost*:
//! it is sent again, and the window shrinks. Every rank sees that, whichever of them lost a packet.
//!
//! *Silence* may only mean that a peer is late, so it changes no window, and only the oldest round
//! is sent again, as a *probe*. If that alone is answered, the rest of the window was lost.
//!
//! Under *heavy loss* a whole small window is often lost, and probes would take too long. A short
//! silence in the middle of a call then counts as overtaking everything in flight.

use std::{cmp::Reverse, collections::BinaryHeap, time::Duration};

use super::congestion::CongestionWindow;
use super::{
    Plan,
    cores::Cores,
    loss::Loss,
    stages::{Stage, Stages},
    timer::Timer,
};

/// Under heavy loss the probes back off only this far, which is 16 in a second.
const LOSSY_PROBE_INTERVAL: Duration = Duration::from_micros(62_500);

/// A channel's current round.
#[derive(Clone, Copy, Debug, Default)]
struct Round {
    tsi: u32,
    /// How often it has been sent, and how often with all of its packets.
    attempts: u32,
    whole_attempts: u32,
    /// Its place in the order of sending, on all channels, when it was last sent.
    order: u64,
    sent_at: Duration,
    overtaken_at: Duration,
    was_lost: bool,
    was_probe: bool,
    has_first_packet: bool,
    /// Whether only its first packet was sent last time, or is about to be.
    is_cut_short: bool,
}

/// What to send now.
pub struct Turn {
    pub channel: usize,
    pub packets: usize,
    pub is_retransmission: bool,
}

#[derive(Debug)]
pub struct Schedule {
    packets_per_message: usize,
    rounds: Vec<Round>,
    /// The tsi of each channel's previous round and when it was last sent, if it was sent again.
    resent: Vec<Option<(u32, Duration)>>,
    /// The tsi and channel of each round that has yet to be sent.
    ready: BinaryHeap<Reverse<(u32, u32)>>,
    stages: Stages,
    pub cores: Cores,
    timer: Timer,
    /// The newest [`Round::order`].
    sent: u64,
    highest_tsi: u32,

    window: CongestionWindow,
    least_window: usize,
    is_window_full: bool,
    /// Rounds up to this order were sent before the window last shrank.
    shrunk_at: u64,
    loss: Loss,

    /// The last result or probe, or the start of the call.
    quiet_since: Duration,
    /// The last result, if it was for a round that had been sent again.
    repaired: Option<Round>,
}

impl Schedule {
    pub fn new(plan: Plan) -> Self {
        let window = CongestionWindow::new(plan.workers, plan.window());
        Self {
            packets_per_message: plan.packets_per_message,
            rounds: vec![Round::default(); plan.channels],
            resent: vec![None; plan.channels],
            ready: BinaryHeap::with_capacity(plan.channels),
            stages: Stages::new(plan.channels),
            cores: Cores::new(1, 1),
            timer: Timer::default(),
            sent: 0,
            highest_tsi: 0,
            least_window: window.packets().max(plan.packets_per_message),
            window,
            is_window_full: false,
            shrunk_at: 0,
            loss: Loss::default(),
            quiet_since: Duration::ZERO,
            repaired: None,
        }
    }

    /// Starts a call, for which any peer may be late.
    pub fn begin(&mut self, now: Duration) {
        (self.highest_tsi, self.quiet_since, self.repaired) = (0, now, None);
        self.loss.begin();
    }

    /// Gives a channel its next round.
    pub fn add(&mut self, channel: usize, tsi: u32) {
        self.rounds[channel].tsi = tsi;
        self.ready.push(Reverse((tsi, channel as u32)));
    }

    /// How often the whole of the channel's current round has been sent.
    pub fn whole_attempts(&self, channel: usize) -> u32 {
        self.rounds[channel].whole_attempts
    }

    pub fn next_turn(&mut self, now: Duration) -> Option<Turn> {
        let channel = self.choose()?;
        self.stages.put(channel, Stage::InFlight);
        self.sent += 1;
        let round = &mut self.rounds[channel];
        (round.attempts, round.order, round.sent_at) = (round.attempts + 1, self.sent, now);
        round.whole_attempts += u32::from(!round.is_cut_short);
        self.highest_tsi = self.highest_tsi.max(round.tsi);
        let packets = if round.is_cut_short { 1 } else { self.packets_per_message };
        Some(Turn { channel, packets, is_retransmission: round.attempts > 1 })
    }

    fn choose(&mut self) -> Option<usize> {
        if let Some(channel) = self.stages.first(Stage::Urgent) {
            return Some(channel);
        }
        let in_flight = self.stages.len(Stage::InFlight);
        let has_room =
            in_flight == 0 || (in_flight + 1) * self.packets_per_message <= self.window.packets();
        // One repair always goes, since the peers may have made room for it and for nothing else.
        let is_fresh = |channel: usize| self.rounds[channel].attempts == 1;
        if let Some(channel) = self.stages.first(Stage::Lost)
            && (has_room || self.stages.last(Stage::InFlight).is_some_and(is_fresh))
        {
            return Some(channel);
        }
        let lowest = self.ready.peek();
        self.is_window_full = !has_room && lowest.is_some();
        lowest.filter(|Reverse((tsi, _))| has_room || *tsi < self.highest_tsi)?;
        self.ready.pop().map(|Reverse((_, channel))| channel as usize)
    }

    /// Has the whole of a round sent again, whatever the window.
    pub fn resend(&mut self, channel: usize) {
        self.rounds[channel].is_cut_short = false;
        self.stages.put(channel, Stage::Urgent);
    }

    /// Notes that the first packet of a round's result has come, so no peer is late for it. If
    /// that answers a probe, the rest must follow soon.
    pub fn on_first_packet(&mut self, channel: usize, now: Duration) {
        let round = &mut self.rounds[channel];
        if std::mem::replace(&mut round.has_first_packet, true) {
            self.timer.on_duplicate(now.saturating_sub(round.sent_at));
        }
        if std::mem::take(&mut round.is_cut_short) {
            round.overtaken_at = now;
            self.stages.put(channel, Stage::Overtaken);
        }
    }

    /// Notes a result that was not awaited. RoCE's has only the low half of its tsi.
    pub fn on_stray_result(&mut self, channel: usize, tsi: u16, now: Duration) {
        if let Some(&Some((resent_tsi, sent_at))) = self.resent.get(channel)
            && resent_tsi as u16 == tsi
        {
            self.timer.on_duplicate(now.saturating_sub(sent_at));
        }
    }

    pub fn on_result(&mut self, channel: usize, now: Duration) {
        let round = std::mem::take(&mut self.rounds[channel]);
        self.stages.remove(channel);
        // Ranks differ in when they send a round again, so the order of sending alone proves nothing.
        self.overtake(now, |earlier| earlier.order < round.order && earlier.tsi < round.tsi);

        let is_first_attempt = round.attempts == 1;
        if is_first_attempt {
            self.cores.on_result(channel, round.order);
        }
        let round_trip = is_first_attempt.then(|| now.saturating_sub(round.sent_at));
        if self.has_heavy_loss() {
            self.timer.on_reply_despite_loss(round_trip);
        } else {
            self.timer.on_reply(round_trip);
        }
        self.resent[channel] = (!is_first_attempt).then_some((round.tsi, round.sent_at));
        self.loss.on_result(round.was_lost, round.was_probe);
        if self.is_window_full && self.stages.len(Stage::Overtaken) == 0 {
            (0..self.packets_per_message).for_each(|_| self.window.grow());
        }
        self.quiet_since = now;
        self.repaired = (!is_first_attempt).then_some(round);
    }

    /// When [`Schedule::tick`] next has something to do.
    pub fn next_tick(&self) -> Duration {
        let silence = self.quiet_since + self.patience();
        self.first_overtaken().map_or(silence, |(_, lost_at)| lost_at.min(silence))
    }

    pub fn tick(&mut self, now: Duration) {
        let window = self.window.packets() / self.packets_per_message;
        let (mut newest_lost, mut may_lag) = (0, false);
        while let Some((channel, _)) = self.first_overtaken().filter(|&(_, lost_at)| lost_at <= now)
        {
            let order = self.lose(channel);
            newest_lost = newest_lost.max(order);
            // A core that stands still also holds up what it should hand to the others.
            may_lag |= self.cores.may_lag(channel, order, window);
        }
        if !may_lag {
            self.shrink_for(newest_lost);
        }
        if now >= self.quiet_since + self.patience() {
            self.on_silence(now);
        }
    }

    /// How long nothing may come before that is silence.
    fn patience(&self) -> Duration {
        if self.expects_silence() {
            self.timer.drained() * self.loss.slowdown()
        } else if self.repaired.is_some() {
            self.timer.repaired()
        } else if self.has_heavy_loss() {
            self.timer.silence().min(LOSSY_PROBE_INTERVAL)
        } else {
            self.timer.silence()
        }
    }

    /// Whether many rounds are lost even with the smallest window, so that ours is not the cause.
    fn has_heavy_loss(&self) -> bool {
        self.loss.is_heavy() && self.window.packets() <= 2 * self.least_window
    }

    /// Whether loss explains a silence better than a late peer does.
    fn expects_silence(&self) -> bool {
        self.has_heavy_loss() && self.loss.explains_silence()
    }

    fn on_silence(&mut self, now: Duration) {
        if self.expects_silence() {
            if self.stages.len(Stage::InFlight) > 0 {
                self.loss.on_unanswered_window();
            }
            self.wait_again(now);
            self.overtake(now, |_| true);
        } else if let Some(repaired) = self.repaired.take() {
            while let Some(channel) = self.stages.first(Stage::InFlight)
                && self.rounds[channel].order < repaired.order
            {
                let order = self.lose(channel);
                if repaired.was_probe {
                    self.shrink_for(order);
                }
            }
        } else {
            self.probe();
            self.timer.on_silence();
            self.wait_again(now);
        }
    }

    /// Waits a little longer, at random. If all ranks sent again in step, a full queue would drop
    /// the packets of the same ranks every time.
    fn wait_again(&mut self, now: Duration) {
        let chance = fastrand::Rng::with_seed(now.as_nanos() as u64).f32();
        self.quiet_since = now + self.patience().mul_f32(chance / 4.0);
    }

    fn probe(&mut self) {
        if self.stages.len(Stage::Urgent) > 0 {
            return;
        }
        let unanswered = self.rounds.iter_mut().enumerate().filter(|(_, round)| round.attempts > 0);
        if let Some((channel, round)) = unanswered.min_by_key(|(_, round)| round.tsi) {
            round.was_probe = true;
            // A RoCE message can be long, and its first packet tells as well whether all are there.
            round.is_cut_short = self.packets_per_message > 1;
            self.stages.put(channel, Stage::Urgent);
        }
    }

    /// Takes the oldest rounds out of the window, for as long as `is_overtaken` holds.
    fn overtake(&mut self, now: Duration, is_overtaken: impl Fn(&Round) -> bool) {
        while let Some(channel) = self.stages.first(Stage::InFlight)
            && is_overtaken(&self.rounds[channel])
        {
            self.rounds[channel].overtaken_at = now;
            self.stages.put(channel, Stage::Overtaken);
        }
    }

    /// The channel that has been overtaken the longest, and when its round counts as lost.
    fn first_overtaken(&self) -> Option<(usize, Duration)> {
        let channel = self.stages.first(Stage::Overtaken)?;
        Some((channel, self.rounds[channel].overtaken_at + self.timer.overtaken()))
    }

    /// Returns the round's order.
    fn lose(&mut self, channel: usize) -> u64 {
        let round = &mut self.rounds[channel];
        // The rest of the window may be waiting for the round that had to probe.
        self.stages.put(channel, if round.was_probe { Stage::Urgent } else { Stage::Lost });
        (round.was_lost, round.is_cut_short) = (true, false);
        round.order
    }

    fn shrink_for(&mut self, lost_order: u64) {
        // The smallest window cannot shrink, and would only forget which size was too large.
        if lost_order > self.shrunk_at && self.window.packets() > self.least_window {
            self.window.shrink();
            self.shrunk_at = self.sent;
        }
    }
}
