//! What a job knows of one daemon's rate, and whether that is worth waiting for.

use std::mem::replace;

/// A rate that is not within this factor of the known one is news.
pub const NEWS: f32 = 1.25;
/// A shaper passes a slow daemon's few blocks in one burst, and only more work shows its limit. So
/// its rate rises by this factor at most, and a settled one only after this many good reports in a row.
const WARY_RISE: f32 = 1.5;
const WARY_REPORTS: u32 = 4;
/// Each rise that proves wrong doubles the wait for the first, up to this many times.
const MOST_MISTAKES: u32 = 6;
/// A daemon is left out when this many reports in a row have found it slow.
const SLOW_REPORTS: u32 = 4;
/// It is then tried again in one span of this many.
const REPORTS_PER_RETRIAL: u32 = 16;

#[derive(Clone, Copy, Debug, Default)]
pub struct DaemonRate {
    /// In blocks a second. It is 0 until it has been measured.
    pub known: f32,
    /// The latest report's. One span can be an accident.
    latest: f32,
    /// The reports in a row that have found it slow, and those that have had good news.
    slow_reports: u32,
    good_reports: u32,
    /// Whether its rate last settled at one that brings it few blocks, and its rises that proved wrong.
    has_settled_low: bool,
    mistakes: u32,
}

impl DaemonRate {
    pub fn inherited(known: f32) -> Self {
        Self { known, ..Self::default() }
    }

    /// Returns whether `rate` is news.
    pub fn learn(&mut self, rate: f32, gets_few: bool) -> bool {
        let Self { known, slow_reports, .. } = *self;
        // Few blocks measure mostly latency, so a daemon is not given up while more of them do better.
        if rate >= known * WARY_RISE {
            self.slow_reports = slow_reports.min(1);
        }
        let first_rise = WARY_REPORTS << self.mistakes;
        let is_good = self.has_settled_low && rate >= known * NEWS;
        let good_reports = if is_good { self.good_reports.wrapping_add(1) } else { 0 };
        let has_risen = replace(&mut self.good_reports, good_reports) >= first_rise;
        if is_good && (good_reports < first_rise || !good_reports.is_multiple_of(WARY_REPORTS)) {
            return false;
        }
        if has_risen && rate < known / NEWS {
            (self.latest, self.mistakes) = (rate, (self.mistakes + 1).min(MOST_MISTAKES));
        }
        let rate = if is_good || slow_reports > 0 { rate.min(known * WARY_RISE) } else { rate };
        // A small difference is mostly noise. Work that has left a daemon is slow to come back, so
        // other bad news must be heard twice.
        let is_near = (NEWS.recip()..NEWS).contains(&(rate / known));
        let before = replace(&mut self.latest, rate);
        self.known = if is_near { (known + rate) / 2.0 } else { rate.max(before.min(known)) };
        if is_near {
            self.has_settled_low = gets_few;
        }
        !is_near
    }

    /// Call it once for each report.
    pub fn judge(&mut self, is_slow: bool) {
        self.slow_reports = if is_slow { self.slow_reports.wrapping_add(1) } else { 0 };
    }

    pub fn is_slow(&self) -> bool {
        self.slow_reports > 0
    }

    pub fn is_left_out(&self) -> bool {
        self.slow_reports >= SLOW_REPORTS
    }

    /// Whether it gets blocks of the next span.
    pub fn is_used(&self) -> bool {
        !self.is_left_out() || self.slow_reports.is_multiple_of(REPORTS_PER_RETRIAL)
    }
}
