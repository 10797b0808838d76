//! When to empty the queues, to see whether what seems to be one is a path that has grown.
//!
//! A drain costs the whole job up to a round trip, and each rank makes its own. So they get rarer
//! while the rate holds, which it would not on a longer path.

use std::time::Duration;

/// A long queue must have stood for this many flights, and any other for this many for each rank.
const FLIGHTS_IF_LONG: u32 = 8;
const FLIGHTS_PER_RANK: u32 = 16;
const LEAST_TIME: Duration = Duration::from_millis(250);
const MOST_DOUBLINGS: u32 = 7;
/// The rate is a mean over about this many flights, and has fallen at this part of its best.
const FLIGHTS_PER_MEAN: f64 = 4.0;
const FALLEN: f64 = 0.6;

#[derive(Debug, Default)]
pub struct Drains {
    /// For how long a queue has stood, for how many flights, and for how many of those a long one.
    time: Duration,
    flights: u32,
    long_flights: u32,
    rate: f64,
    best_rate: f64,
    count: u32,
}

impl Drains {
    /// Notes a flight, with the time that it took if it met a queue.
    pub fn on_flight(&mut self, queued: Option<Duration>, is_long: bool, rate: f64) {
        self.rate += (rate - self.rate) / FLIGHTS_PER_MEAN;
        self.best_rate = self.best_rate.max(self.rate);
        self.long_flights = if is_long { self.long_flights.saturating_add(1) } else { 0 };
        (self.time, self.flights) = queued
            .map_or((Duration::ZERO, 0), |took| (self.time + took, self.flights.saturating_add(1)));
    }

    #[inline]
    pub fn is_due(&self, ranks: usize) -> bool {
        let doublings = if self.rate < self.best_rate * FALLEN { 0 } else { self.count };
        self.time >= LEAST_TIME * (1 << doublings)
            && (self.long_flights >> doublings >= FLIGHTS_IF_LONG
                || self.flights >> doublings >= FLIGHTS_PER_RANK * ranks as u32)
    }

    pub fn on_drain(&mut self) {
        let (rate, count) = (self.rate, (self.count + 1).min(MOST_DOUBLINGS));
        *self = Self { rate, best_rate: rate, count, ..Self::default() };
    }
}
