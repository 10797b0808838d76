//! Tells from readings of a lane's transmitter that it has stopped sending.

use std::time::{Duration, Instant};

use swml_cores::TxState;

/// A pause frame stops a link for milliseconds, so this is no ordinary congestion.
const STALL_TIMEOUT: Duration = Duration::from_secs(2);
/// A lane that has had nothing to send for this long gives no more reason to suspect it.
const FORGET_AFTER: Duration = Duration::from_secs(10);

/// The variants go from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum TxHealth {
    Sending,
    /// It stalled, and has had nothing to send since.
    Suspect,
    /// It has tried for [`STALL_TIMEOUT`] and nothing has left. The device holds this many frames.
    Stalled(usize),
}

#[derive(Clone, Copy, Default)]
pub(crate) struct TxWatchdog {
    /// The last reading of this transmitter.
    previous: Option<TxState>,
    /// The first and the latest reading in which the lane tried to send in vain.
    failing: Option<(Instant, Instant)>,
}

impl TxWatchdog {
    pub fn check(&mut self, state: TxState, now: Instant) -> TxHealth {
        let previous = self.previous.replace(state);
        // Some drivers keep a few frames' buffers until more follow, so holding alone is no failure.
        let was_refused = previous.is_some_and(|previous| state.queued > previous.queued)
            && state.progress.held == 0;
        let is_failing = state.is_waiting || was_refused;
        self.failing = match self.failing {
            _ if state.progress.sent > previous.map_or(0, |previous| previous.progress.sent) => {
                None
            }
            failing if is_failing => Some((failing.map_or(now, |(first, _)| first), now)),
            failing => failing.filter(|&(_, latest)| now - latest < FORGET_AFTER),
        };
        match self.failing {
            Some((first, latest)) if latest - first >= STALL_TIMEOUT && is_failing => {
                TxHealth::Stalled(state.progress.held)
            }
            Some((first, latest)) if latest - first >= STALL_TIMEOUT => TxHealth::Suspect,
            _ => TxHealth::Sending,
        }
    }

    /// Call this when the lane has a new transmitter, which counts from zero and has yet to prove itself.
    pub fn restart(&mut self) {
        self.previous = None;
    }
}

#[cfg(test)]
mod tests {
    use swml_io::TxProgress;

    use super::{TxHealth::*, *};

    /// The readings are a second apart. Each has the frames queued, sent and held, and whether a flush is pending.
    fn verdicts(readings: &[(u64, u64, usize, bool)]) -> Vec<TxHealth> {
        let (mut watchdog, start) = (TxWatchdog::default(), Instant::now());
        let check = |(&(queued, sent, held, is_waiting), second)| {
            let state = TxState { queued, progress: TxProgress { sent, held }, is_waiting };
            watchdog.check(state, start + Duration::from_secs(second))
        };
        readings.iter().zip(0..).map(check).collect()
    }

    #[test]
    fn a_slow_link_and_late_completions_are_no_stall() {
        let slow: Vec<_> = (0..9).map(|n| (2048 + n, n + 1, 2047, true)).collect();
        let late: Vec<_> = (1..10).map(|n| (n, 0, n as usize, false)).collect();
        assert_eq!((verdicts(&slow), verdicts(&late)), (vec![Sending; 9], vec![Sending; 9]));
    }

    #[test]
    fn what_an_earlier_transmitter_sent_is_not_taken_for_refused() {
        let (mut watchdog, start) = (TxWatchdog::default(), Instant::now());
        for second in 1..9 {
            watchdog.restart();
            let state = TxState { queued: 100 * second, ..TxState::default() };
            assert_eq!(watchdog.check(state, start + Duration::from_secs(second)), Sending);
        }
    }

    #[test]
    fn withheld_completions_are_a_stall_until_a_frame_leaves() {
        let (full, moving) = ((2048, 0, 2048, true), (2048, 1, 2047, true));
        assert_eq!(
            verdicts(&[full, full, full, moving]),
            [Sending, Sending, Stalled(2048), Sending]
        );
    }

    #[test]
    fn refusing_everything_is_a_stall_that_is_forgotten_in_time() {
        let readings: Vec<_> = (0..14).map(|n| (n.min(3), 0, 0, false)).collect();
        let expected =
            [&[Sending, Sending, Sending, Stalled(0)][..], &[Suspect; 9], &[Sending]].concat();
        assert_eq!(verdicts(&readings), expected);
    }
}
