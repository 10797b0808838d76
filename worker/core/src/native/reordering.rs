//! How long a packet may be overtaken before it counts as lost, as in RACK (RFC 8985).

use std::time::Duration;

const PARTS_OF_ROUND_TRIP: u32 = 8;
/// Bonds and busy hosts hold packets back for longer than a short path's round trip.
const LEAST_LEARNED: Duration = Duration::from_micros(100);
const MOST_ON_A_SHORT_PATH: Duration = Duration::from_millis(4);
/// Each loss takes this part off what has been learned, since waiting delays its repair.
const PARTS_OF_DECAY: u32 = 64;

#[derive(Debug, Default)]
pub struct Reordering {
    learned: Duration,
    /// The quickest answer to a query. It shows the path long before results have.
    quickest_status: Option<Duration>,
}

impl Reordering {
    pub fn allowance(&self, round_trip: Duration) -> Duration {
        let round_trip = round_trip.max(self.quickest_status.unwrap_or_default());
        self.learned.max(round_trip / PARTS_OF_ROUND_TRIP)
    }

    pub fn on_status(&mut self, took: Duration) {
        self.quickest_status = Some(self.quickest_status.unwrap_or(took).min(took));
    }

    pub fn on_loss(&mut self) {
        self.learned -= self.learned / PARTS_OF_DECAY;
    }

    /// Both copies of a block have been answered.
    pub fn on_mistake(&mut self, round_trip: Duration) {
        let most = round_trip.max(MOST_ON_A_SHORT_PATH);
        self.learned = (2 * self.allowance(round_trip)).clamp(LEAST_LEARNED, most);
    }
}
