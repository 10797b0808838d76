//! How long to wait before sending again.

use std::time::Duration;

const MIN_DRAINED: Duration = Duration::from_micros(200);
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
    estimate: Option<Duration>,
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
            if let Some(quickest) = self.quickest.take() {
                self.estimate = Some((self.estimate.unwrap_or(quickest) * 3 + quickest) / 4);
            }
        }
    }

    /// Notes a reply under heavy loss. Nearly all of those wait for some rank's retransmission, so
    /// one can only show that the path is quicker than was thought.
    pub fn on_reply_despite_loss(&mut self, round_trip: Option<Duration>) {
        self.silences = 0;
        self.estimate = self.estimate.or(self.quickest).into_iter().chain(round_trip).min();
    }

    /// Notes a second reply to a request, which came `elapsed` after that was last sent.
    ///
    /// It has waited for no other rank, and is the only measure of a path so slow that everything
    /// times out. It may have waited in the socket, so one such reply changes little.
    pub fn on_duplicate(&mut self, elapsed: Duration) {
        self.estimate = Some((self.round_trip() * 3 + elapsed.min(self.repaired())) / 4);
    }

    pub fn on_silence(&mut self) {
        self.silences += 1;
    }

    fn round_trip(&self) -> Duration {
        self.estimate.or(self.quickest).unwrap_or_default()
    }

    /// How long it takes until what was sent has left the network.
    pub fn drained(&self) -> Duration {
        (self.round_trip() * 2).clamp(MIN_DRAINED, MAX_TIMEOUT)
    }

    /// How long a request may stay unanswered after a later one has its reply.
    pub fn overtaken(&self) -> Duration {
        (self.round_trip() / 2).clamp(MIN_OVERTAKEN, MAX_TIMEOUT)
    }

    /// How long the other replies may take once a request that was sent again has its own.
    pub fn repaired(&self) -> Duration {
        self.drained().max(MIN_OVERTAKEN * 2)
    }

    /// The timeout for when no reply comes at all. It doubles each time that it passes.
    pub fn silence(&self) -> Duration {
        ((self.drained() * 2).max(MIN_SILENCE) * (1 << self.silences.min(8))).min(MAX_TIMEOUT)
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
        assert_eq!(timer.drained(), MS * 10);
    }

    #[test]
    fn duplicates_make_it_grow_until_replies_come_in_time() {
        let mut timer = Timer::default();
        (0..100).for_each(|_| timer.on_duplicate(MS * 40));
        assert!(timer.drained() > MS * 40, "{timer:?}");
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
