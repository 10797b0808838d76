//! Chooses the lead of a job whose calls are all too small to show any rate.
//!
//! In a *trial*, each daemon and then one embedded share leads a few small calls. The hosts time
//! those, and a report tells all of them which share was quickest. Only the count of earlier calls
//! decides the lead, so ranks that differ in their next call still meet there.

use std::time::Duration;

use super::{Exchange, Laggard, split::SLOW_SPEED};

/// A trial begins after this many small calls, and again in each period of this many.
const FIRST_CALL: u64 = 16;
const PERIOD: u64 = 1 << 14;
/// A program's calls may differ in length, so each share gets a run of them.
const CALLS_PER_SHARE: u64 = 8;
/// An earlier share is preferred to one that is quicker only by this factor, or by this time.
const ALIKE: f32 = 1.5;
const JITTER: Duration = Duration::from_micros(50);

/// A call that is being timed. It has ended when its share is done up to the number `end`.
#[derive(Debug)]
struct Timed {
    share: usize,
    end: u64,
    bytes: usize,
    since: Duration,
}

#[derive(Debug)]
pub struct LeadTrials {
    /// The small calls of this period.
    calls: u64,
    timed: Option<Timed>,
    /// Each share's best call in bytes a second: here, and on any host in the latest whole trial.
    own: Vec<f32>,
    agreed: Vec<f32>,
}

impl LeadTrials {
    /// The first `shares` take part.
    pub fn new(shares: usize) -> Self {
        Self { calls: 0, timed: None, own: vec![0.0; shares], agreed: vec![0.0; shares] }
    }

    pub fn lead(&self) -> usize {
        let best = self.best();
        let is_quick = |&rate: &f32| rate * ALIKE >= best;
        self.on_trial().or_else(|| self.agreed.iter().position(is_quick)).unwrap_or(0)
    }

    /// Counts a small call that `share` has just been given. Returns whether the span must end, so
    /// that the next brings the trial's report, or so that the report is waited for.
    pub fn note_call(
        &mut self,
        (share, exchange): (usize, &Exchange),
        bytes: usize,
        now: Duration,
    ) -> bool {
        // A host that came last would have its own share's result in no time.
        if self.on_trial() == Some(share) && !exchange.plan().is_own {
            self.timed.get_or_insert(Timed { share, end: exchange.submitted(), bytes, since: now });
        }
        self.calls = (self.calls + 1) % PERIOD;
        if self.calls == FIRST_CALL {
            self.own.fill(0.0);
        }
        (self.end()..=self.end() + 1).contains(&self.calls)
    }

    #[inline]
    pub fn measure(&mut self, exchanges: &[Exchange], now: Duration) {
        if let Some(it) = self.timed.take_if(|it| exchanges[it.share].done() >= it.end) {
            let rate = it.bytes as f32 / (now - it.since + JITTER).as_secs_f32();
            self.own[it.share] = self.own[it.share].max(rate);
        }
    }

    /// This host's part of a report.
    pub fn report(&self) -> &[f32] {
        &self.own
    }

    /// Takes in the maximum of all hosts' parts, since the one that came last waited for nobody.
    pub fn hear(&mut self, report: &[f32]) {
        if self.calls == self.end() + 1 {
            self.agreed.copy_from_slice(report);
        }
    }

    /// Those of the first `daemons` that are so slow that the user should know.
    pub fn laggards(&self, daemons: usize) -> impl Iterator<Item = Laggard> {
        let best = self.best();
        let speeds = self.agreed.iter().take(daemons).map(move |rate| rate / best).enumerate();
        let slow = speeds.filter(|&(_, speed)| speed > 0.0 && speed < SLOW_SPEED);
        slow.map(|(share, speed)| Laggard { share, speed: Some(speed) })
    }

    fn on_trial(&self) -> Option<usize> {
        let share = |calls| (calls / CALLS_PER_SHARE) as usize;
        self.calls.checked_sub(FIRST_CALL).map(share).filter(|&share| share < self.own.len())
    }

    fn end(&self) -> u64 {
        FIRST_CALL + CALLS_PER_SHARE * self.own.len() as u64
    }

    fn best(&self) -> f32 {
        self.agreed.iter().copied().fold(0.0, f32::max)
    }
}
