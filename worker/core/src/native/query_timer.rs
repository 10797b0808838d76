//! When to ask the switch what has become of a rank's packets.

use std::time::Duration;

/// A query is small and resends nothing, so it may come far sooner than a retransmission could.
const MIN_SILENCE: Duration = Duration::from_micros(700);
const MAX_SILENCE: Duration = Duration::from_millis(250);
const MIN_GAP: Duration = Duration::from_micros(100);
const RESULTS_PER_ESTIMATE: u32 = 16;

#[derive(Debug, Default)]
pub struct QueryTimer {
    /// This follows the quickest result in each group, since the others also waited for peers.
    round_trip: Duration,
    quickest: Option<Duration>,
    /// The quickest of all groups, and how much longer the latest one's quickest took.
    unloaded: Option<Duration>,
    queueing: Duration,
    results: u32,
    /// The latest progress or query, and how long a silence may last from then on.
    quiet_since: Duration,
    silence: Duration,
    last_query: Duration,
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
                let unloaded = self.unloaded.map_or(quickest, |unloaded| unloaded.min(quickest));
                (self.unloaded, self.queueing) = (Some(unloaded), quickest - unloaded);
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
    }

    /// The switch has all that this rank sent, and waits for another.
    pub fn on_late_peer(&mut self) {
        // A result that has come since the query shows that the peer is there.
        if self.quiet_since == self.last_query {
            self.silence = (self.silence * 3).min(MAX_SILENCE);
        }
    }

    /// How long packets have lately spent in queues.
    #[inline]
    pub fn queueing(&self) -> Duration {
        self.queueing
    }

    pub fn silence_ends(&self) -> Duration {
        self.quiet_since + self.silence
    }

    /// Whether the last query has had time to be answered.
    #[inline]
    pub fn may_query(&self, now: Duration) -> bool {
        now >= self.last_query + self.round_trip.max(MIN_GAP)
    }
}
