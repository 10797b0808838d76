//! When to ask the switch what has become of a rank's packets.

use std::time::Duration;

/// A query is small and resends nothing, so it may come far sooner than a retransmission could.
const MIN_SILENCE: Duration = Duration::from_micros(700);
const MAX_SILENCE: Duration = Duration::from_millis(250);
const MIN_GAP: Duration = Duration::from_micros(100);
const RESULTS_PER_ESTIMATE: u32 = 16;
/// Eager queries come this often, and last as long as a peer's repair takes.
const EAGER_PER_ROUND_TRIP: u32 = 4;
const MIN_EAGER_GAP: Duration = Duration::from_micros(300);
const EAGER_QUERIES: u32 = 3 * EAGER_PER_ROUND_TRIP;

#[derive(Debug, Default)]
pub struct QueryTimer {
    /// This follows the quickest result in each group, since the others also waited for peers.
    round_trip: Duration,
    quickest: Option<Duration>,
    results: u32,
    /// The latest progress or query, and how long a silence may last from then on.
    quiet_since: Duration,
    silence: Duration,
    last_query: Duration,
    /// When data last left, and the queries since then.
    last_data: Duration,
    eager_queries: u32,
}

impl QueryTimer {
    /// `latency` is known only for a block that was sent once.
    #[inline]
    pub fn on_result(&mut self, latency: Option<Duration>, now: Duration) {
        if let Some(latency) = latency {
            let quickest = self.quickest.map_or(latency, |quickest| quickest.min(latency));
            self.results += 1;
            self.quickest = Some(quickest);
            if self.results == RESULTS_PER_ESTIMATE {
                (self.results, self.quickest) = (0, None);
                // A rank that is always early would otherwise take its peers' pace for the path's.
                let sample = quickest.min(self.round_trip * 4 + MIN_SILENCE);
                self.round_trip = (self.round_trip + sample) / 2;
            }
        }
        self.restart(now);
    }

    /// Forgets how long the rank has been waiting.
    #[inline]
    pub fn restart(&mut self, now: Duration) {
        self.quiet_since = now;
        self.silence = (self.round_trip * 2).clamp(MIN_SILENCE, MAX_SILENCE);
    }

    /// A query may be lost too, so by itself it slows the next one only a little.
    pub fn on_query(&mut self, now: Duration) {
        (self.quiet_since, self.last_query) = (now, now);
        self.silence = (self.silence * 9 / 8).min(MAX_SILENCE);
        self.eager_queries = self.eager_queries.saturating_add(1);
    }

    /// The switch has all that this rank sent, and waits for another.
    pub fn on_late_peer(&mut self) {
        // A result that has come since the query shows that the peer is there.
        if self.quiet_since == self.last_query {
            self.silence = (self.silence * 3).min(MAX_SILENCE);
        }
    }

    pub fn round_trip(&self) -> Duration {
        self.round_trip
    }

    /// The last blocks have no later ones to show a loss, so a rank that `is_eager` asks much sooner.
    pub fn next_query(&self, is_eager: bool) -> Duration {
        let ordinary = self.quiet_since + self.silence;
        if !is_eager {
            return ordinary;
        }
        let gap = (self.round_trip / EAGER_PER_ROUND_TRIP).max(MIN_EAGER_GAP);
        ordinary.min(self.last_query.max(self.last_data) + gap)
    }

    pub fn may_be_eager(&self) -> bool {
        self.eager_queries < EAGER_QUERIES
    }

    #[inline]
    pub fn on_data(&mut self, now: Duration) {
        (self.last_data, self.eager_queries) = (now, 0);
    }

    /// Whether the last query has had time to be answered.
    #[inline]
    pub fn may_query(&self, now: Duration) -> bool {
        now >= self.last_query + self.round_trip.max(MIN_GAP)
    }
}
