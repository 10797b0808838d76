//! How many rounds are lost, and how long a silence that explains.

/// From this share of lost rounds on, a whole small window is often lost.
const HEAVY: f32 = 1.0 / 8.0;
/// The share is an average over about this many rounds.
const MEMORY: f32 = 32.0;
/// This many windows in a row may go unanswered before a peer counts as late.
const MAX_UNANSWERED: u32 = 64;
/// After this many of them the wait for the next has doubled.
const UNANSWERED_PER_STEP: u32 = 8;

#[derive(Debug, Default)]
pub struct Loss {
    share: f32,
    /// The rounds in the average, up to [`MEMORY`].
    rounds: f32,
    /// The windows since the last result. Until a call has one, any peer may be late for it.
    unanswered: Option<u32>,
}

impl Loss {
    pub fn begin(&mut self) {
        self.unanswered = None;
    }

    pub fn on_result(&mut self, was_lost: bool, was_probe: bool) {
        let was_lost = was_lost || (was_probe && self.unanswered.is_some());
        self.rounds = (self.rounds + 1.0).min(MEMORY);
        self.share += (f32::from(was_lost) - self.share) / self.rounds;
        // Without a floor the share would end as a denormal, which is slow.
        self.share = self.share.max(f32::EPSILON);
        self.unanswered = Some(0);
    }

    pub fn on_unanswered_window(&mut self) {
        self.unanswered = self.unanswered.map(|windows| windows + 1);
    }

    pub fn is_heavy(&self) -> bool {
        self.share > HEAVY
    }

    pub fn explains_silence(&self) -> bool {
        self.unanswered.is_some_and(|windows| windows < MAX_UNANSWERED)
    }

    /// How many times longer to wait for the next window, in case a full queue drops them.
    pub fn slowdown(&self) -> u32 {
        1 + self.unanswered.unwrap_or(0) / UNANSWERED_PER_STEP
    }
}
