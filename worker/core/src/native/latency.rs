//! Tells a path's own round trip from the queues on it.
//!
//! A result also waits for jitter, for late peers and for their repairs. So only the quickest of each
//! *flight* counts: the results from one block up to the first that was sent after its result.

use std::time::Duration;

const LEAST_RESULTS: u32 = 8;
/// A whole flight may wait for a peer's pause, so a queue counts once it has stood for this many.
const STANDING_FLIGHTS: usize = 3;
/// A path without a queue still varies by this much, and by this part of its round trip.
const NOISE: Duration = Duration::from_micros(250);
const PARTS_OF_NOISE: u32 = 8;
/// A drain that leaves this part of the round trip has found a longer path. Less may be other hosts' queue.
const UNDRAINED: f64 = 0.7;
/// A slower flight lowers the rate to this part at most, since it may have waited for a peer.
const RATE_DECAY: f64 = 0.96;

#[derive(Debug, Default)]
pub struct Latency {
    /// The round trip without any queue, and those of the latest flights, the newest first.
    base: Option<Duration>,
    latest: [Duration; STANDING_FLIGHTS],
    /// The results a second of the best recent flight, and when the latest result came.
    rate: f64,
    last_result: Duration,
    flight: Flight,
    /// The first block to be sent after a drain. Its flight may replace the base.
    drained_at: Option<u64>,
}

#[derive(Debug, Default)]
struct Flight {
    end: u64,
    results: u32,
    quickest: Duration,
    is_drained: bool,
    /// The results that were awaited when the one before came, and the time between those.
    busy_results: u32,
    busy_time: Duration,
    has_receipts: bool,
}

impl Latency {
    /// Takes in the time that a block took, when `next` is the next to be sent. Returns whether that
    /// ends a flight.
    #[inline]
    pub fn on_result(&mut self, took: Duration, number: u64, next: u64, now: Duration) -> bool {
        let is_drained = self.drained_at.take_if(|first| number >= *first).is_some();
        if is_drained || self.flight.results == 0 {
            self.flight = Flight { end: next, quickest: took, is_drained, ..Flight::default() };
        }
        let Self { base, flight, last_result, .. } = self;
        let gap = now.saturating_sub(std::mem::replace(last_result, now));
        if gap <= took {
            (flight.busy_results, flight.busy_time) =
                (flight.busy_results + 1, flight.busy_time + gap);
        }
        *base = Some(base.map_or(took, |base| base.min(took)));
        (flight.quickest, flight.results) = (flight.quickest.min(took), flight.results + 1);
        if number < flight.end || flight.results < LEAST_RESULTS {
            return false;
        }
        if flight.is_drained && flight.quickest > self.latest[0].mul_f64(UNDRAINED) {
            *base = Some(flight.quickest);
        }
        if !flight.busy_time.is_zero() {
            let least = if flight.has_receipts { flight.quickest } else { Duration::ZERO };
            let rate = f64::from(flight.busy_results) / flight.busy_time.max(least).as_secs_f64();
            self.rate = rate.max(self.rate * RATE_DECAY);
        }
        self.latest.rotate_right(1);
        (self.latest[0], flight.results) = (flight.quickest, 0);
        true
    }

    /// The next result is a receipt. Those bunch up behind other hosts' values, so the time between
    /// them says nothing of the rate.
    #[inline]
    pub fn note_receipt(&mut self) {
        self.flight.has_receipts = true;
    }

    /// The queues will be empty when this block is sent.
    pub fn note_drain(&mut self, next: u64) {
        self.drained_at = Some(next);
    }

    #[inline]
    pub fn base(&self) -> Duration {
        self.base.unwrap_or_default()
    }

    pub fn latest(&self) -> Duration {
        self.latest[0]
    }

    /// The round trip with the queue that has stood through all recent flights.
    pub fn standing(&self) -> Duration {
        self.latest.into_iter().fold(Duration::MAX, Duration::min)
    }

    /// The longest round trip that shows no queue.
    pub fn unqueued(&self) -> Duration {
        self.base() + self.base() / PARTS_OF_NOISE + NOISE
    }

    pub fn has_met_queue(&self) -> bool {
        self.latest() > self.unqueued()
    }

    pub fn has_standing_queue(&self) -> bool {
        self.standing() > self.unqueued()
    }

    /// The window that keeps the rate up over this round trip. One packet more is at the share,
    /// where it waits for those of the other ranks.
    pub fn window_for(&self, round_trip: Duration) -> f64 {
        self.rate * round_trip.as_secs_f64() + 1.0
    }

    /// The packets that the path itself holds. The start of a round trip is spent in the hosts.
    pub fn on_the_wire(&self) -> f64 {
        self.rate * self.base().saturating_sub(NOISE).as_secs_f64()
    }

    pub fn rate(&self) -> f64 {
        self.rate
    }

    /// The time between two results, or none if that is unknown.
    pub fn gap(&self) -> Duration {
        Duration::try_from_secs_f64(self.rate.recip()).unwrap_or_default()
    }

    /// How long a rank takes to use a window that meets no queue.
    pub fn cycle(&self) -> Duration {
        self.base() + self.gap()
    }
}
