//! A daemon's part in a job that has several shares.

use serde::{Deserialize, Serialize};

use crate::units::percent;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Spread {
    /// The part of each large call that this daemon gets.
    pub share: f32,
    /// The rank that sends for each host. Unless the job embeds shares, each rank is a host.
    pub leaders: Vec<usize>,
}

impl Spread {
    pub(crate) fn note(&self, job: &str) -> String {
        let mut note = format!(
            "Job {job} is spread over several shares, and this daemon has {} of each large call. \
             Bytes and rates are of that part, and short calls may all go to another share. A rank \
             that is slow on its path to another share looks here as if it started late.",
            percent(self.share.into())
        );
        if !self.leaders.iter().copied().eq(0..self.leaders.len()) {
            let leaders: Vec<_> = self.leaders.iter().map(usize::to_string).collect();
            note += &format!(
                " The ranks here are its hosts, whose lowest ranks are {}.",
                leaders.join(", ")
            );
        }
        note
    }
}
