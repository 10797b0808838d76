//! How long to wait before sending again.

use std::time::Duration;

const MIN_OVERTAKEN: Duration = Duration::from_millis(1);
/// This is longer than a scheduler's time slice, since silence most often means that a peer is not
/// running.
const MIN_SILENCE: Duration = Duration::from_millis(10);
const MAX_TIMEOUT: Duration = Duration::from_millis(250);
const REPLIES_PER_ESTIMATE: u32 = 64;

/// Estimates the round trip from the quickest reply in each group of replies.
///
/// TCP's mean and variance would not do: a reply also waits for the other ranks, and for their
/// retransmissions, so each rank's timeout would feed the others' and all would grow.
#[derive(Debug, Default)]
pub struct Timer {
    round_trip: Duration,
    quickest: Option<Duration>,
    replies: u32,
    /// Timeouts since the last reply.
    silences: u32,
}

impl Timer {
    /// Notes a reply. Its `round_trip` is unknown for a request that was sent more than once.
    pub fn on_reply(&mut self, round_trip: Option<Duration>) {
        self.silences = 0;
        self.quickest = self.quickest.into_iter().chain(round_trip).min();
        self.replies += 1;
        if self.replies == REPLIES_PER_ESTIMATE {
            self.replies = 0;
            self.round_trip = match self.quickest.take() {
                Some(quickest) => (self.round_trip * 3 + quickest) / 4,
                // Everything timed out, so the path may be slower than was thought.
                None => self.overtaken() / 2,
            };
        }
    }

    pub fn on_silence(&mut self) {
        self.silences += 1;
    }

    /// The timeout of a request that is unanswered although a later one has its reply.
    pub fn overtaken(&self) -> Duration {
        (self.round_trip * 4).clamp(MIN_OVERTAKEN, MAX_TIMEOUT)
    }

    /// The timeout for when no reply comes at all. It doubles each time that it passes.
    pub fn silence(&self) -> Duration {
        ((self.overtaken() * 2).max(MIN_SILENCE) * (1 << self.silences.min(8))).min(MAX_TIMEOUT)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    #[test]
    fn it_follows_the_path_and_not_the_waits_for_other_ranks() {
        let mut timer = Timer::default();
        for reply in 0..2000 {
            timer.on_reply(Some(if reply % 10 == 0 { MS * 5 } else { MS * 200 }));
        }
        assert!((MS * 19..=MS * 20).contains(&timer.overtaken()), "{timer:?}");
    }

    #[test]
    fn it_grows_until_replies_come_in_time() {
        let mut timer = Timer::default();
        for _ in 0..1000 {
            timer.on_reply(Some(MS * 40).filter(|&path| path < timer.silence()));
        }
        assert!(timer.overtaken() > MS * 40, "{timer:?}");
    }

    #[test]
    fn silence_backs_off_until_a_reply() {
        let mut timer = Timer::default();
        timer.on_silence();
        assert_eq!(timer.silence(), MIN_SILENCE * 2);
        (0..100).for_each(|_| timer.on_silence());
        assert_eq!(timer.silence(), MAX_TIMEOUT);
        timer.on_reply(None);
        assert_eq!(timer.silence(), MIN_SILENCE);
    }
}
