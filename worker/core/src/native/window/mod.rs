//! How many packets a thread may have on the way to a share, and how fast they leave.
//! `docs/internals/native-protocol.md` gives the reasons.
//!
//! Each rank judges its own losses, and its [`Signal`] comes back to all in a result. So the windows
//! of a job move together, and in steps that make it compete as one TCP flow does.

use std::time::Duration;

use swml_wire::native::Signal;

use super::{Plan, drains::Drains, latency::Latency, pacer::Pacer};

/// The packets that all ranks together start with, and keep under any loss.
const LEAST_OF_JOB: usize = 16;
/// They may always work up to this many, since a long queue may be another flow's.
const FAIR_OF_JOB: usize = 56;
/// Slow start goes up to this many times the window that the rate so far needs.
const SLOW_START_GAIN: f64 = 2.5;
/// The least that congestion leaves of the window, as in CUBIC.
const DECREASE: f64 = 0.7;
/// An overflow whose queue shows leaves what the path needs, up to this part.
const DECREASE_IF_QUEUED: f64 = 0.85;
/// The last step to the size that overflowed takes this many times longer. With many ranks one step
/// is a large part of a small queue, and taking it costs a burst of losses.
const CAUTION: f64 = 8.0;
/// While there is no queue, the step doubles with each flight, up to this part of the window. After
/// an overflow it first waits for this many flights, as that queue may be too short to measure.
const LARGEST_STEP: f64 = 0.25;
const FLIGHTS_AFTER_OVERFLOW: i32 = 8;

/// A small window's packets are at least this part as far apart as its results.
const CLOSEST_IF_SMALL: f64 = 0.95;

/// A rank may lose this part of its packets by chance, and this many more in a burst.
const CHANCE_LOSS: f64 = 0.04;
const CHANCE_BURST: f64 = 5.0;

/// A longer queue adds no speed, and delays the end of every call.
const LONG_QUEUE: Duration = Duration::from_millis(4);
/// Jumbo frames would fill that with a few packets, so it counts once for each this many bytes of one.
const BYTES_PER_LONG_QUEUE: usize = 2048;
/// A flight through a long queue takes this part off the window, and at least a packet.
const EASING: f64 = 1.0 / 8.0;

/// A longer round trip would come from a late peer rather than from a queue.
const LONGEST_DRAIN: Duration = Duration::from_millis(100);

/// What congestion changes, and a mistake restores.
#[derive(Clone, Copy, Debug)]
struct State {
    size: f64,
    /// The whole size at the latest congestion. Until there is any, the window is in slow start.
    congested_size: Option<usize>,
    /// The flights in a row that have met no queue.
    calm_flights: i32,
}

/// The losses of about two round trips, which shrink the window once.
#[derive(Clone, Copy, Debug, Default)]
struct Episode {
    /// It has the blocks below this number.
    end: u64,
    signal: Signal,
    before: Option<State>,
}

#[derive(Debug)]
pub struct Window {
    pub pacer: Pacer,
    state: State,
    plan: Plan,
    least: f64,
    most: f64,
    /// What each result adds to a full window, or takes off if it is negative.
    step: f64,
    has_shrunk: bool,
    latency: Latency,
    drains: Drains,
    episode: Episode,
    /// What this rank says in its data, until a result has told everybody.
    signal: Signal,
    /// Its losses beyond what chance explains, and those of the episode that were no mistake.
    excess: f64,
    losses: u32,
}

impl Window {
    pub fn new(plan: Plan) -> Self {
        let most = plan.buffer.min(plan.slots) as f64;
        let least =
            if plan.is_own { most } else { most.min(LEAST_OF_JOB.div_ceil(plan.windows()) as f64) };
        Self {
            pacer: Pacer::default(),
            state: State { size: least, congested_size: None, calm_flights: 0 },
            plan,
            least,
            most,
            step: 1.0,
            has_shrunk: false,
            latency: Latency::default(),
            drains: Drains::default(),
            episode: Episode::default(),
            signal: Signal::Clear,
            excess: 0.0,
            losses: 0,
        }
    }

    #[inline]
    pub fn packets(&self) -> usize {
        self.state.size as usize
    }

    #[inline]
    pub fn signal(&self) -> Signal {
        self.signal
    }

    /// Notes any result. Only one that came while the window `is_full` says anything of a larger one.
    #[inline]
    pub fn on_result(&mut self, signal: Signal, number: u64, next: u64, is_full: bool) {
        self.excess = (self.excess - CHANCE_LOSS).max(0.0);
        if signal != Signal::Clear && !self.plan.is_own {
            self.hear(signal, number, next);
        }
        if is_full || self.step < 0.0 {
            let packets = self.packets();
            self.state.size = (self.state.size + self.step).clamp(self.least, self.most);
            if self.packets() != packets {
                self.adjust();
            }
        }
    }

    /// Notes how long a whole block took that was sent once.
    #[inline]
    pub fn on_latency(&mut self, took: Duration, number: u64, next: u64, now: Duration) {
        if !self.plan.is_own && self.latency.on_result(took, number, next, now) {
            self.end_flight();
        }
    }

    /// See [`Latency::note_receipt`].
    #[inline]
    pub fn note_receipt(&mut self) {
        self.latency.note_receipt();
    }

    /// Each track's short packets wait behind the other's long ones, so both see the same queues. With
    /// the smaller window, a track would leave its direction of the link idle.
    pub fn even_out(&mut self, other: &mut Self) {
        if self.packets() != other.packets() {
            let mean = (self.state.size + other.state.size) / 2.0;
            for window in [self, other] {
                window.state.size = mean.clamp(window.least, window.most);
                window.adjust();
            }
        }
    }

    fn end_flight(&mut self) {
        let (is_long, most_in_slow_start) = (self.is_queue_long(), self.most_in_slow_start());
        let Self { state, drains, latency, plan, .. } = self;
        drains.on_flight(
            latency.has_standing_queue().then(|| latency.latest()),
            is_long,
            latency.rate(),
        );
        let most_calm = if latency.has_standing_queue() { 0 } else { f64::MANTISSA_DIGITS as i32 };
        state.calm_flights = (state.calm_flights + 1).min(most_calm);
        if latency.has_standing_queue() && state.size >= most_in_slow_start {
            state.congested_size.get_or_insert(usize::MAX);
        }
        self.most = (plan.buffer as f64 + latency.on_the_wire()).min(plan.slots as f64);
        state.size = state.size.min(self.most);
        self.adjust();
    }

    fn most_in_slow_start(&self) -> f64 {
        (SLOW_START_GAIN * self.latency.window_for(self.latency.unqueued()))
            .floor()
            .max(2.0 * self.least)
    }

    /// The longest round trip that is of any use.
    fn longest(&self) -> Duration {
        let queue = LONG_QUEUE * self.plan.payload.div_ceil(BYTES_PER_LONG_QUEUE) as u32;
        self.latency.base() + queue.max(self.latency.base() / 2)
    }

    fn is_queue_long(&self) -> bool {
        self.latency.latest() > self.longest()
    }

    /// Sets the step and the pace for the present state.
    fn adjust(&mut self) {
        let size = self.state.size;
        self.step = self.growth_per_round_trip() / size.floor();
        // A path that has taken every burst so far is quickest without pauses. But with many ranks,
        // even two packets of each are more than a short queue holds.
        let is_paced = self.has_shrunk
            || self.packets() > self.plan.buffer
            || self.plan.windows() >= LEAST_OF_JOB;
        let mut gap = self.latency.cycle().div_f64(size);
        if self.is_small() {
            gap = gap.max(self.latency.gap().mul_f64(CLOSEST_IF_SMALL));
        }
        self.pacer.set_gap(if is_paced { gap } else { Duration::ZERO }, self.least as usize);
    }

    /// Whether even one packet is a large step.
    fn is_small(&self) -> bool {
        self.state.size * LARGEST_STEP < 1.0
    }

    fn growth_per_round_trip(&self) -> f64 {
        let State { size, congested_size, calm_flights } = self.state;
        let (packets, windows) = (self.packets(), self.plan.windows());
        let is_needless = size > self.latency.window_for(self.longest())
            && packets > FAIR_OF_JOB.div_ceil(windows);
        let patience = if self.is_small() { FLIGHTS_AFTER_OVERFLOW } else { 0 };
        // A queue shows a flight or two late, so a large step needs a rate that has kept up.
        let needed = self.latency.window_for(self.latency.unqueued()) + LEAST_OF_JOB as f64;
        let has_room = size < needed * (1.0 + LARGEST_STEP) && !self.latency.has_met_queue();
        let additive = (windows as f64).recip();
        match congested_size {
            _ if is_needless && self.is_queue_long() => -(size * EASING).max(1.0),
            None if size < self.most_in_slow_start() => size.floor(),
            _ if calm_flights > patience && has_room => {
                (additive * f64::from(calm_flights).exp2()).min(size * LARGEST_STEP)
            }
            Some(congested) if packets + 1 == congested => additive / CAUTION,
            _ => additive,
        }
    }

    /// This rank sends a block again.
    pub fn on_loss(&mut self, number: u64) {
        let known = if number < self.episode.end { self.episode.signal } else { Signal::Clear };
        if known.max(self.signal) < Signal::Loss {
            self.losses = 0;
        }
        self.losses += 1;
        if known < Signal::Overflow {
            self.excess += 1.0;
        }
        let signal = if self.excess > CHANCE_BURST { Signal::Overflow } else { Signal::Loss };
        if signal > known {
            self.signal = self.signal.max(signal);
        }
    }

    /// A block that this rank has sent again had not been lost.
    pub fn on_mistake(&mut self) {
        self.excess = (self.excess - 1.0).max(0.0);
        if self.losses == 1 {
            self.signal = Signal::Mistake;
        }
        self.losses = self.losses.saturating_sub(1);
    }

    fn hear(&mut self, signal: Signal, number: u64, next: u64) {
        let own = self.signal;
        if signal == own || (Signal::Loss..=signal).contains(&own) {
            self.signal = Signal::Clear;
        }
        if signal == Signal::Mistake {
            // The smallest window sets the job's pace, so one rank's true loss keeps that down.
            self.state = self.episode.before.take_if(|_| self.losses == 0).unwrap_or(self.state);
            return self.adjust();
        }
        if number >= self.episode.end {
            // Other ranks go on signalling until they have this result too.
            let end = next + self.packets() as u64;
            self.episode = Episode { end, signal: Signal::Clear, before: Some(self.state) };
            if own < Signal::Loss {
                self.losses = 0;
            }
        }
        if signal > self.episode.signal {
            self.episode.signal = signal;
            self.shrink(signal);
        }
    }

    /// A lone loss may be chance, so it takes only the packets that stand in a queue, which costs no speed.
    fn shrink(&mut self, signal: Signal) {
        let Some(State { size, congested_size, .. }) = self.episode.before else { return };
        let mut left = size.floor() * DECREASE;
        if signal == Signal::Overflow {
            (self.excess, self.state.calm_flights) = (0.0, -FLIGHTS_AFTER_OVERFLOW);
            if self.latency.has_met_queue() && !self.is_small() {
                let needed = self.latency.window_for(self.latency.base());
                left = needed.clamp(left, size * DECREASE_IF_QUEUED);
            }
        } else if self.latency.has_standing_queue() {
            // Stalls lower the rate, and the latest flights may have had a larger window.
            let (unqueued, standing) = (self.latency.unqueued(), self.latency.standing());
            left = left
                .max(self.latency.window_for(unqueued).round())
                .max(size * unqueued.div_duration_f64(standing));
        } else {
            return;
        }
        if left < size.floor() {
            self.has_shrunk = true;
            // A loss at the least size says nothing new about which size is too large.
            self.state.congested_size =
                congested_size.filter(|_| size < self.least + 1.0).or(Some(size as usize));
            self.state.size = left.clamp(self.least, self.most);
            self.adjust();
        }
    }

    /// Whether the path itself holds so much that a window of all slots leaves its link idle at times.
    pub fn lacks_slots(&self) -> bool {
        // Bursts and other shares' queues make a path seem longer, but do not let the window grow.
        self.latency.on_the_wire().min(self.state.size) >= self.plan.slots as f64 / 2.0
    }

    /// Whether what seems to be a queue has stood for so long that the path may have grown instead.
    #[inline]
    pub fn needs_drain(&self) -> bool {
        self.drains.is_due(self.plan.workers)
    }

    /// Sends nothing until the job's queues are empty, and then measures the path afresh.
    pub fn drain(&mut self, next: u64, now: Duration) {
        self.drains.on_drain();
        self.latency.note_drain(next);
        self.pacer.pause_until(now + self.latency.latest().min(LONGEST_DRAIN));
    }
}

#[cfg(test)]
mod tests;
