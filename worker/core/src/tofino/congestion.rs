//! How many packets a rank may have on the network.
//!
//! All ranks of a job send to one link and see the same losses, so they keep the same window. Its
//! steps are divided by their number, which makes the job as a whole compete as one TCP flow does.

/// The packets that all ranks together start with, and keep under any loss.
const LEAST_OF_JOB: usize = 16;
/// The share of the window that a loss leaves, as in CUBIC.
const DECREASE: f64 = 0.7;
/// The last step to the size that lost a packet takes this many times longer. With many ranks one
/// step is a large part of a small queue, and taking it costs a burst of losses.
const CAUTION: f64 = 8.0;

#[derive(Debug)]
pub struct CongestionWindow {
    size: f64,
    least: f64,
    most: f64,
    workers: f64,
    /// The whole size at the latest loss. Until there is one, the window is in slow start.
    lossy_size: Option<usize>,
}

impl CongestionWindow {
    /// `most` is the job's number of slots.
    pub fn new(workers: usize, most: usize) -> Self {
        let least = LEAST_OF_JOB.div_ceil(workers).min(most) as f64;
        Self { size: least, least, most: most as f64, workers: workers as f64, lossy_size: None }
    }

    #[inline]
    pub fn packets(&self) -> usize {
        self.size as usize
    }

    /// Notes one packet's result. Call it only while the window is what holds the rank back, since
    /// other traffic says nothing about a larger one.
    #[inline]
    pub fn grow(&mut self) {
        if self.size < self.most {
            let results_per_step = match self.lossy_size {
                None => 1.0,
                Some(lossy) if self.packets() + 1 == lossy => {
                    CAUTION * self.workers * self.size.floor()
                }
                Some(_) => self.workers * self.size.floor(),
            };
            self.size = (self.size + results_per_step.recip()).min(self.most);
        }
    }

    /// Call it once for all the losses of a round trip.
    pub fn shrink(&mut self) {
        // A loss at the least size says nothing new about which size is too large.
        self.lossy_size =
            self.lossy_size.filter(|_| self.size < self.least + 1.0).or(Some(self.packets()));
        self.size = (self.size.floor() * DECREASE).floor().max(self.least);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the size after `count` round trips without a loss.
    fn after_round_trips(window: &mut CongestionWindow, count: usize) -> usize {
        for _ in 0..count {
            (0..window.packets()).for_each(|_| window.grow());
        }
        window.packets()
    }

    #[test]
    fn it_doubles_up_to_the_slots_until_a_loss() {
        let mut window = CongestionWindow::new(4, 100);
        assert_eq!([0, 1, 1, 9].map(|n| after_round_trips(&mut window, n)), [4, 8, 16, 100]);
    }

    #[test]
    fn after_a_loss_the_whole_job_gains_a_packet_in_each_round_trip() {
        let mut window = CongestionWindow::new(4, 1000);
        assert_eq!(after_round_trips(&mut window, 4), 64);
        window.shrink();
        assert_eq!([0, 41].map(|n| after_round_trips(&mut window, n)), [44, 54]);
    }

    #[test]
    fn it_is_slow_to_return_to_the_size_that_lost_a_packet() {
        let mut window = CongestionWindow::new(32, 1000);
        assert_eq!(after_round_trips(&mut window, 1), 2);
        (0..5).for_each(|_| window.shrink());
        assert_eq!([0, 255, 1].map(|n| after_round_trips(&mut window, n)), [1, 1, 2]);
    }
}
