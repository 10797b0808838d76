//! Spreads packets over time, so that the bursts of all ranks do not meet in one short queue.

use std::time::Duration;

/// The packets of this much time leave together, since a thread cannot be woken for each.
const QUANTUM: Duration = Duration::from_micros(250);
/// A longer gap would come from a late peer rather than from the path.
const LONGEST_GAP: Duration = Duration::from_millis(4);

#[derive(Debug)]
pub struct Pacer {
    /// The time between two packets, and how far a burst may be ahead of that.
    gap: Duration,
    slack: Duration,
    burst: u64,
    next_due: Duration,
    /// When it lets a waiting packet go. Until none waits, time that the thread oversleeps is made up.
    wake: Option<Duration>,
}

impl Default for Pacer {
    /// It lets everything go at once.
    fn default() -> Self {
        let (gap, slack, next_due, wake) = Default::default();
        Self { gap, slack, burst: u64::MAX, next_due, wake }
    }
}

impl Pacer {
    /// At least `burst` packets may leave together.
    pub fn set_gap(&mut self, gap: Duration, burst: usize) {
        self.gap = gap.min(LONGEST_GAP);
        let in_quantum = QUANTUM.as_nanos().checked_div(self.gap.as_nanos());
        self.burst = in_quantum.map_or(u32::MAX.into(), |count| (count as u64).max(burst as u64));
        self.slack = self.gap * (self.burst as u32 - 1);
    }

    /// The most packets that leave together.
    #[inline]
    pub fn burst(&self) -> u64 {
        self.burst
    }

    /// Whether a packet may leave. If so, it counts as sent.
    #[inline]
    pub fn admit(&mut self, now: Duration) -> bool {
        match self.wake {
            Some(wake) if now < wake => return false,
            Some(_) => {}
            None if self.gap.is_zero() => return true,
            None => self.next_due = self.next_due.max(now.saturating_sub(self.slack)),
        }
        if now < self.next_due {
            self.wake = Some(self.next_due + self.slack);
            return false;
        }
        self.next_due += self.gap;
        true
    }

    /// No packet waits.
    #[inline]
    pub fn rest(&mut self, now: Duration) {
        self.wake.take_if(|wake| now >= *wake);
    }

    pub fn pause_until(&mut self, end: Duration) {
        (self.next_due, self.wake) = (end.saturating_sub(self.slack), Some(end));
    }

    #[inline]
    pub fn wake(&self) -> Option<Duration> {
        self.wake
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_makes_up_for_a_late_wake_but_not_for_a_rest() {
        let mut pacer = Pacer::default();
        pacer.set_gap(Duration::from_micros(100), 1);
        let burst = |pacer: &mut Pacer, micros| {
            (0..99).take_while(|_| pacer.admit(Duration::from_micros(micros))).count()
        };
        assert_eq!([1000, 1100, 1200, 2200].map(|at| burst(&mut pacer, at)), [2, 0, 2, 10]);
        pacer.rest(Duration::from_micros(3000));
        assert_eq!(burst(&mut pacer, 9000), 2);
    }
}
