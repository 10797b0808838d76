//! Several jobs that take turns, each for about the same time, however slow one of them is.

use anyhow::Result;

use super::{Finding, job::Job, shares::SETTLING_CALLS};
use crate::{report::Target::AtLeast, turns::Spread};

pub const RANKS: usize = 4;
/// A lone daemon's link carries all that the ranks' links do.
pub const DAEMON_MEGABITS: u32 = RANKS as u32 * super::WORKER_MEGABITS;
const BYTES: usize = 2 << 20;
/// A turn has as many calls as it takes to fill this time.
const TURN_SECONDS: f64 = 0.5;
/// A job's start is judged by this many calls.
const FIRST_CALLS: usize = 3;

pub trait Side {
    /// Makes one sum of `bytes`, and returns the slowest rank's seconds.
    fn call(&mut self, bytes: usize) -> Result<f64>;

    /// Makes calls until `is_done` with their number and seconds, and returns their Mbit/s.
    fn rate_until(&mut self, is_done: &dyn Fn(usize, f64) -> bool) -> Result<f64> {
        let (mut calls, mut seconds) = (0, 0.0);
        while !is_done(calls, seconds) {
            (calls, seconds) = (calls + 1, seconds + self.call(BYTES)?);
        }
        Ok((calls * BYTES) as f64 * 8e-6 / seconds)
    }

    /// Lets a new job's split settle, and returns the Mbit/s of its first calls.
    fn settle(&mut self) -> Result<f64> {
        let first = self.rate_until(&|calls, _| calls == FIRST_CALLS)?;
        self.rate_until(&|calls, _| calls == SETTLING_CALLS - FIRST_CALLS)?;
        Ok(first)
    }
}

impl Side for Job {
    fn call(&mut self, bytes: usize) -> Result<f64> {
        Ok(bytes as f64 * 8e-6 / self.sum(bytes, 1)?)
    }
}

/// One side's name, and the Mbit/s of each of its turns.
pub struct Rates {
    pub name: &'static str,
    turns: Vec<f64>,
}

impl Rates {
    pub fn median(&self) -> f64 {
        Spread::of(self.turns.iter().copied()).median
    }

    pub fn megabits(&self) -> Finding<String> {
        (format!("{}_megabits", self.name), self.median(), None, "Mbit/s of one rank's values")
    }

    /// The median ratio of turns in the same round.
    pub fn versus(&self, other: &Self, least: Option<f64>) -> Finding<String> {
        let ratios = self.turns.iter().zip(&other.turns).map(|(ours, theirs)| ours / theirs);
        let name = format!("{}_versus_{}", self.name, other.name);
        (name, Spread::of(ratios).median, least.map(AtLeast), "times its rate")
    }
}

/// Gives each side a turn in each round. A first round warms up and is not counted.
pub fn run<const SIDES: usize>(
    rounds: usize,
    mut sides: [(&'static str, &mut dyn Side); SIDES],
) -> Result<[Rates; SIDES]> {
    let mut rates = sides.each_ref().map(|&(name, _)| Rates { name, turns: Vec::new() });
    for round in 0..=rounds {
        for ((_, side), rates) in sides.iter_mut().zip(&mut rates) {
            let rate = side.rate_until(&|_, seconds| seconds >= TURN_SECONDS)?;
            rates.turns.extend((round > 0).then_some(rate));
        }
    }
    Ok(rates)
}
