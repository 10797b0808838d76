//! Mends a capture's timestamps, so that they never fall, and says what was wrong with them.

use crate::sample::{MILLISECOND, Nanos, seconds};
use crate::units::{count, time};

/// Packets from different queues are written out of order by up to this much.
const JITTER: Nanos = MILLISECOND;
/// It takes this many late rounds to make a rank slow, so fewer steps cannot frame one.
const HARMFUL_STEPS: usize = 4;
const STEPS_KEPT: usize = 1024;
/// A shorter silence is not worth a note.
const LONG_SILENCE: Nanos = 500 * MILLISECOND;

#[derive(Debug, Default)]
pub struct Clock {
    /// The latest timestamp that was believed, and its time since the first packet.
    latest: Option<(Nanos, Nanos)>,
    outliers: u64,
    /// When the timestamps stepped back, and by how much in all.
    steps: Vec<Nanos>,
    stepped: Nanos,
    /// The two longest times without a packet.
    silences: [Nanos; 2],
}

impl Clock {
    /// Returns a packet's time since the first, given its timestamp and that of the next.
    pub fn read(&mut self, stamp: Nanos, next: Option<Nanos>) -> Nanos {
        let is_before = |early: Nanos, late: Nanos| early.saturating_add(JITTER) < late;
        let (before, now) = self.latest.unwrap_or_default();
        // A timestamp is wrong by itself if its neighbours agree with each other and not with it.
        if let Some(next) = next.filter(|&next| !is_before(next, before))
            && (is_before(next, stamp) || is_before(stamp, before))
        {
            self.outliers += 1;
            return now;
        }
        let elapsed = if self.latest.is_none() {
            0
        } else if is_before(stamp, before) {
            self.steps.extend((self.steps.len() < STEPS_KEPT).then_some(now));
            self.stepped = self.stepped.saturating_add(before - stamp);
            1
        } else if stamp < before {
            return now;
        } else {
            stamp - before
        };
        let [longest, second] = self.silences;
        self.silences = [longest.max(elapsed), second.max(longest.min(elapsed))];
        // A damaged file can have many steps of centuries.
        self.latest.insert((stamp, now.saturating_add(elapsed).min(Nanos::MAX / 2))).1
    }

    pub fn elapsed(&self) -> Nanos {
        self.latest.unwrap_or_default().1
    }

    pub fn steps_between(&self, from: Nanos, to: Nanos) -> bool {
        self.steps.iter().any(|step| (from..to).contains(step))
    }

    /// Whether the packets are so far out of order that mending their times would invent delays.
    pub fn is_disordered(&self) -> bool {
        self.steps.len() >= HARMFUL_STEPS && self.stepped > self.elapsed() / 100
    }

    pub fn notes(&self) -> impl Iterator<Item = String> {
        let outliers = (self.outliers > 0).then(|| {
            format!(
                "Packets with a wrong timestamp, out of line with those around it, were given the \
                 time of the packet before: {} of them.",
                count(self.outliers)
            )
        });
        let steps = (!self.steps.is_empty()).then(|| {
            format!(
                "The timestamps step back, by {} in all: the clock was set, or files were joined \
                 end to end. The packets after a step were taken to follow straight on.",
                time(seconds(self.stepped))
            )
        });
        let [longest, second] = self.silences;
        let stands_out = longest >= LONG_SILENCE.max(self.elapsed() / 10) && longest / 10 > second;
        let silence = stands_out.then(|| {
            format!(
                "For {} there is no packet. If the clock stepped forward there, or a timestamp is \
                 wrong, that time can hide a slow rank: cut the capture in two with `editcap`.",
                time(seconds(longest))
            )
        });
        outliers.into_iter().chain(steps).chain(silence)
    }
}
