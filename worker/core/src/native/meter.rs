//! Measures how fast a host's daemons and its link carry blocks, whatever calls those belong to.

use std::{
    mem::{replace, take},
    time::Duration,
};

use swml_wire::native::Pattern;

use super::Exchange;

/// One block more or less would move a rate from fewer than these by much, so half of them count again.
const FEW_BLOCKS: f32 = 48.0;

/// What a host has measured since its last report. Rates are in blocks a second, and 0 if unknown.
#[derive(Debug, Default)]
pub struct Rates {
    pub daemons: Vec<f32>,
    /// Its link's rate, as a calibration found it and as other calls did.
    pub calibrated: f32,
    pub carried: f32,
    /// The rate of those other calls, and the part of their time in which no daemon had work.
    pub job: f32,
    pub embedded_alone: f32,
    /// The part of the blocks in which each host's data came last.
    pub came_last: Vec<f32>,
}

impl Rates {
    pub fn unknown(daemons: usize, hosts: usize) -> Self {
        Self { daemons: vec![0.0; daemons], came_last: vec![0.0; hosts], ..Self::default() }
    }

    pub fn to_values(&self) -> Vec<f32> {
        let single = [self.calibrated, self.carried, self.job, self.embedded_alone];
        [&single[..], &self.daemons, &self.came_last].concat()
    }

    pub fn from_values(values: &[f32], daemons: usize) -> Option<Self> {
        let (&[calibrated, carried, job, embedded_alone], rest) = values.split_first_chunk()?;
        let (daemons, came_last) = rest.split_at_checked(daemons)?;
        let (daemons, came_last) = (daemons.into(), came_last.into());
        Some(Self { daemons, calibrated, carried, job, embedded_alone, came_last })
    }
}

/// The blocks that were done while there was work, and for how long there was.
#[derive(Clone, Copy, Debug, Default)]
struct Tally {
    blocks: f32,
    time: Duration,
}

impl Tally {
    fn add(&mut self, blocks: f32, time: Duration) {
        *self = Self { blocks: self.blocks + blocks, time: self.time + time };
    }

    fn rate(self) -> f32 {
        if self.time.is_zero() { 0.0 } else { self.blocks / self.time.as_secs_f32() }
    }
}

/// A daemon's blocks since the latest report, and those before it that count again.
#[derive(Clone, Copy, Debug, Default)]
struct DaemonTally {
    new: Tally,
    earlier: Tally,
}

impl DaemonTally {
    /// Few blocks take a `round_trip` however fast their daemon is, so that does not count against it.
    fn take_rate(&mut self, round_trip: Duration) -> f32 {
        let Self { new, earlier: mut all } = take(self);
        if new.time.is_zero() {
            return 0.0;
        }
        all.add(new.blocks, new.time);
        if all.blocks < FEW_BLOCKS {
            all.time -= round_trip.min(new.time / 2);
            self.earlier.add(all.blocks / 2.0, all.time / 2);
        }
        all.rate()
    }
}

#[derive(Debug)]
pub struct Meter {
    pub embedded_cost: f32,
    /// The latest reading: its time, and each exchange's blocks that were done and whether it had work.
    read_at: Duration,
    readings: Vec<(u64, bool)>,
    shares: usize,
    daemons: Vec<DaemonTally>,
    /// The link, while the embedded shares of a calibration had it alone, and in other calls.
    calibrated: Tally,
    carried: Tally,
    /// The blocks of those other calls, and for how long only the embedded shares had work.
    job: Tally,
    embedded_alone: Duration,
    /// How often each host's data had come last by the latest report.
    came_last: Vec<u64>,
    blocks: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Load {
    /// So little is outstanding that its time says more of latency than of rates.
    Light,
    Full,
    /// The embedded shares wait until the daemons have finished.
    Calibration,
}

impl Meter {
    pub fn new(daemons: usize, shares: usize, hosts: usize, embedded_cost: f32) -> Self {
        let (read_at, calibrated, carried, job, embedded_alone, blocks) = Default::default();
        let (readings, daemons) = (Vec::new(), vec![DaemonTally::default(); daemons]);
        let came_last = vec![0; hosts];
        Self {
            embedded_cost,
            read_at,
            readings,
            shares,
            daemons,
            calibrated,
            carried,
            job,
            embedded_alone,
            came_last,
            blocks,
        }
    }

    /// Counts what has happened under `load` since the last reading. `oldest` is the pattern of the
    /// oldest running call. A block of a reduce-scatter and one of an all-gather together count as one.
    pub fn read(&mut self, exchanges: &[Exchange], load: Load, oldest: Pattern, now: Duration) {
        let time = now.saturating_sub(replace(&mut self.read_at, now));
        self.readings.resize(exchanges.len(), (0, false));
        // These are the daemons' and the embedded shares'.
        let (mut blocks, mut had_work) = ([0.0; 2], [false; 2]);
        for share in 0..self.shares {
            let (mut done, mut busy_tracks) = (0, 0);
            for (exchange, reading) in
                exchanges.iter().zip(&mut self.readings).skip(share).step_by(self.shares)
            {
                let (before, was_busy) = replace(reading, (exchange.done(), exchange.has_work()));
                if was_busy {
                    (done, busy_tracks) = (done + exchange.done() - before, busy_tracks + 1);
                }
            }
            if busy_tracks == 0 || load == Load::Light {
                continue;
            }
            // A daemon takes in `n + 1` packets for the two, and passes `n` or `n − 1` for each alone.
            let (daemon, n) = (self.daemons.get_mut(share), exchanges[share].plan().workers as f32);
            let cost = match oldest {
                _ if busy_tracks > 1 => 0.5,
                Pattern::Allreduce => 1.0,
                _ if daemon.is_none() => 0.5,
                Pattern::ReduceScatter(_) => n / (n + 1.0),
                Pattern::AllGather(_) => (n - 1.0) / (n + 1.0),
            };
            let (counted, kind) = (cost * done as f32, usize::from(daemon.is_none()));
            daemon.into_iter().for_each(|it| it.new.add(counted, time));
            (blocks[kind], had_work[kind]) = (blocks[kind] + counted, true);
            self.blocks += done;
        }
        let on_link = blocks[0] + blocks[1] * self.embedded_cost;
        match (load, had_work) {
            (Load::Calibration, [false, true]) => self.calibrated.add(on_link, time),
            (Load::Full, [true, _] | [_, true]) => {
                self.carried.add(on_link, time);
                self.job.add(blocks[0] + blocks[1], time);
                self.embedded_alone += time * u32::from(!had_work[0]);
            }
            _ => {}
        }
    }

    /// Returns the rates and starts afresh, if at least this many blocks have been counted.
    pub fn take(&mut self, exchanges: &[Exchange], least: u64) -> Rates {
        if self.blocks < least {
            return Rates::unknown(self.daemons.len(), self.came_last.len());
        }
        self.blocks = 0;
        let (job, alone) = (take(&mut self.job), take(&mut self.embedded_alone));
        let others = exchanges.iter().filter(|it| !it.plan().is_own).map(Exchange::round_trip);
        let round_trip = others.filter(|it| !it.is_zero()).min().unwrap_or_default();
        Rates {
            daemons: self.daemons.iter_mut().map(|it| it.take_rate(round_trip)).collect(),
            calibrated: take(&mut self.calibrated).rate(),
            carried: take(&mut self.carried).rate(),
            job: job.rate(),
            embedded_alone: if alone.is_zero() { 0.0 } else { alone.div_duration_f32(job.time) },
            came_last: self.take_came_last(exchanges),
        }
    }

    fn take_came_last(&mut self, exchanges: &[Exchange]) -> Vec<f32> {
        let counts = self.came_last.iter_mut().enumerate().map(|(host, before)| {
            let count = exchanges.iter().map(|exchange| exchange.came_last()[host]).sum();
            (count - replace(before, count)) as f32
        });
        let counts: Vec<_> = counts.collect();
        let all = counts.iter().sum::<f32>().max(1.0);
        counts.iter().map(|count| count / all).collect()
    }
}
