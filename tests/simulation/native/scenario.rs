//! What is simulated: launches of named jobs, the switches, and the faults.

use fastrand::Rng;
use swml_switch::Nanos;

use super::{network::Faults, scheduler::Contention, upsets::Upsets};
use crate::{
    links::{End, Shaping},
    scenario::{MS, US, pick},
};

pub const SECOND: Nanos = 1000 * MS;

/// When a launch starts, relative to the one before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Start {
    #[default]
    Together,
    OnceItRuns,
    OnceAllHaveEnded,
    /// Each rank starts once its own process of the launch before has ended.
    RankByRank,
}

/// What befalls a launch's victim.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trouble {
    /// It has another type, operator, length or number of calls.
    Disagrees,
    /// It is killed and started again, before the last rank has started.
    RestartsInSetUp,
    /// It is killed at any moment, and is sometimes started again.
    Crashes,
    /// A second process claims its rank.
    IsClaimedTwice,
    /// Any daemon dies at any moment of the victim's life. It restarts, unless others can stand in.
    LosesDaemon,
    /// It gets no result of its last call until another rank has left.
    LosesTail,
    /// It computes for this long before its last call.
    IsLate(Nanos),
    /// It leaves out its last calls.
    FinishesEarly,
    /// It leaves without waiting for the calls that it has in flight at the end.
    Cancels,
    /// It has a bad argument in this call.
    IsRefusedIn(usize),
    /// Once any rank has finished, its process, its threads or its shares stop for seconds.
    IsPausedAtTheEnd,
    /// It is killed once it has finished and said so.
    DiesLingering,
    /// Any daemon stops before it has formed the job, and is soon back.
    DaemonRestartsInSetUp,
}

/// The calls come in bursts, as NCCL's requests do.
#[derive(Clone, Copy, Debug)]
pub struct Bursts {
    /// The first of these is a lone call, which in a launch of plain calls has 32 KiB.
    pub calls: usize,
    /// Before and after the lone call, a rank lets its calls end and pauses for up to this long.
    pub gap: Nanos,
}

/// What the ranks' threads run on.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cpus {
    /// What a datagram takes of its thread's time, and on the victim.
    pub per_datagram: Nanos,
    pub on_victim: Nanos,
    /// From this call on, all threads of a rank take turns on one CPU.
    pub crowded_from: Option<usize>,
    /// The chance that the victim cannot afford another count of threads.
    pub declining: f64,
    /// This share of the ranks' messages in a regrouping is up to a second late.
    pub stalling: f64,
}

/// The processes that are meant to form one job.
#[derive(Clone, Debug, Default)]
pub struct Launch {
    pub name: &'static str,
    pub start: Start,
    /// It decides the calls and their values, and nothing else does.
    pub input_seed: u64,
    pub workers: usize,
    /// The longest that a rank's path carries, in bytes of values.
    pub payload: usize,
    /// It replaces that on the paths, and leaves the calls as they are.
    pub most_payload: Option<usize>,
    pub window: usize,
    /// A long path's window grows to this, if that is more.
    pub slots: usize,
    pub sockets: usize,
    pub calls: usize,
    /// The most bytes in a call, but for this share of calls, which are large enough to be timed.
    pub call_len: usize,
    pub large_calls: f64,
    /// All calls have the full length, and add ones.
    pub has_plain_calls: bool,
    /// Those then take turns with these patterns: `r` for reduce-scatter and `g` for all-gather.
    pub patterns: &'static str,
    /// Other calls are of any pattern, and may travel as MXFP8.
    pub has_every_call: bool,
    /// Every call's buffers lie in one arena, and often overlap those of the calls before.
    pub is_chained: bool,
    /// Each host serves a share.
    pub embeds: bool,
    /// The host of each rank. If it is empty, each rank has its own.
    pub hosts: Vec<usize>,
    /// The threads that a rank offers besides its first.
    pub more_threads: usize,
    /// If it has these, the job starts with one thread and measures what more would gain.
    pub cpus: Option<Cpus>,
    pub is_introduced: bool,
    /// The most calls that a rank has in flight.
    pub depth: usize,
    /// The victim has only one, whatever the depth.
    pub has_blocking_victim: bool,
    pub bursts: Option<Bursts>,
    /// The longest random pause before a call.
    pub compute: Nanos,
    pub trouble: Option<Trouble>,
    pub victim: usize,
}

impl Launch {
    pub fn random(rng: &mut Rng) -> Self {
        let is_large = rng.u8(..60) == 0;
        let workers = if is_large { rng.usize(60..=128) } else { pick(rng, [1, 2, 2, 3, 3, 5]) };
        let (payload, depth) = (pick(rng, [128, 128, 136, 200]), pick(rng, [1, 1, 2, 7, 64]));
        let window = if is_large { 2 } else { pick(rng, [1, 2, 3, 5, 8, 21]) };
        let (calls, blocks) = match depth {
            _ if is_large => (2, 1),
            64 => (70, 0),
            _ => (rng.usize(2..=4) + depth / 2, window.min(5) * 2),
        };
        Self {
            name: "job",
            start: Start::Together,
            input_seed: rng.u64(..),
            workers,
            payload,
            window,
            slots: window * (1 + workers % 3),
            sockets: rng.usize(1..=3),
            calls,
            call_len: (blocks * payload).max(16),
            depth,
            compute: if depth == 64 { 0 } else { pick(rng, [0, 200 * US, 40 * MS]) },
            victim: rng.usize(..workers),
            ..Self::default()
        }
    }

    pub fn longest_payload(&self) -> usize {
        self.most_payload.unwrap_or(self.payload)
    }

    pub fn host_of(&self, rank: usize) -> usize {
        *self.hosts.get(rank).unwrap_or(&rank)
    }

    pub fn depth_of(&self, rank: usize) -> usize {
        if self.has_blocking_victim && rank == self.victim { 1 } else { self.depth }
    }

    /// The longest pause before this call, if the calls before it must have ended.
    pub fn gap_before(&self, call: usize) -> Option<Nanos> {
        self.bursts.filter(|bursts| call % bursts.calls < 2).map(|bursts| bursts.gap)
    }

    pub fn trouble_of(&self, rank: usize) -> Option<Trouble> {
        self.trouble.filter(|_| rank == self.victim)
    }

    pub fn with_trouble(self, trouble: Trouble) -> Self {
        Self { workers: self.workers.max(2), trouble: Some(trouble), ..self }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Change {
    /// A link gets this rate in Mbit/s.
    Rate(End, u64),
    Latency(Nanos),
}

#[derive(Clone, Debug, Default)]
pub struct Scenario {
    /// It decides the faults and the timing.
    pub seed: u64,
    pub launches: Vec<Launch>,
    pub daemons: usize,
    /// A rank, and a daemon that it does not reach.
    pub unreached: Option<(usize, usize)>,
    /// Whether the ranks know rank 0's address although they have daemons.
    pub has_rendezvous: bool,
    pub upsets: Upsets,
    pub cores: usize,
    pub stripe: usize,
    pub faults: Faults,
    pub contention: Contention,
    /// If set, links have a rate and a finite queue.
    pub shaping: Option<Shaping>,
    /// Each comes when rank 0 begins its call.
    pub changes: Vec<(usize, Change)>,
    /// A job in the Tofino's format, on the same hosts.
    pub stock_job: Option<crate::Scenario>,
}

impl Scenario {
    /// One random launch, with any mixture of faults.
    pub fn any(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let faults = Faults {
            loss: pick(rng, [0.0, 0.01, 0.05, 0.2]),
            duplication: pick(rng, [0.0, 0.05, 0.3]),
            damage: pick(rng, [0.0, 0.02, 0.1]),
            reordering: pick(rng, [0.0, 0.02, 0.2]),
            holding: pick(rng, [0.0, 0.1]),
            remapping: pick(rng, [None, None, Some(0.0), Some(0.03)]),
            latency: 10 * US,
            jitter: pick(rng, [US, 100 * US, 3 * MS]),
            ..Faults::default()
        };
        Self {
            seed,
            launches: vec![Launch::random(rng)],
            daemons: 1,
            cores: rng.usize(1..=3),
            stripe: pick(rng, [1, 2, 4, 128]),
            faults,
            contention: Contention {
                delay: pick(rng, [0, 5 * US, 300 * US]),
                pausing: pick(rng, [0.0, 0.002, 0.02]),
                pause: pick(rng, [2 * MS, 20 * MS, 200 * MS]),
            },
            ..Self::default()
        }
    }

    /// The same with up to four daemons, and with calls that are large enough to move the split.
    pub fn with_shares(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(!seed);
        let (daemons, workers) = (rng.usize(1..=4), pick(rng, [2, 2, 3, 4]));
        let depth = pick(rng, [1, 1, 2, 7, 64]);
        let (calls, blocks, large_calls) = if depth == 64 { (70, 1, 0.06) } else { (7, 10, 0.6) };
        let launch = Launch {
            name: "job",
            input_seed: rng.u64(..),
            workers,
            payload: 128,
            window: pick(rng, [1, 3, 8, 21]),
            slots: 16 * (seed % 3) as usize,
            sockets: rng.usize(1..=3),
            calls,
            call_len: blocks * 128,
            large_calls,
            embeds: daemons == 1 || rng.bool(),
            depth,
            compute: if depth == 64 { 0 } else { pick(rng, [0, 200 * US, 40 * MS]) },
            victim: rng.usize(..workers),
            ..Launch::default()
        };
        let has_unreached = daemons > 1 && rng.u8(..3) == 0;
        let unreached = has_unreached.then(|| (rng.usize(..workers), rng.usize(..daemons)));
        let shaping =
            rng.bool().then_some(Shaping { worker: 200, port: 200, queue: 8192, burst: 0 });
        let change = |_| {
            let (call, end) = (rng.usize(..calls), End::Port(rng.usize(..daemons)));
            (call, Change::Rate(end, pick(rng, [5, 50, 1000])))
        };
        let changes = (0..4).filter(|_| shaping.is_some()).map(change).collect();
        Self { launches: vec![launch], daemons, unreached, shaping, changes, ..Self::any(seed) }
    }

    /// Up to three hosts of up to four ranks, and up to two daemons. A ring has four windows, and
    /// calls are many times as long.
    pub fn with_followers(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(!seed).fork();
        let sizes = [rng.usize(2..=4), rng.usize(..=4), pick(rng, [0, 0, 1, 2])];
        let mut hosts: Vec<_> = (0..3).flat_map(|host| vec![host; sizes[host]]).collect();
        rng.shuffle(&mut hosts);
        let depth = pick(rng, [1, 1, 2, 7]);
        let launch = Launch {
            name: "job",
            input_seed: rng.u64(..),
            workers: hosts.len(),
            payload: pick(rng, [128, 136]),
            window: pick(rng, [1, 2, 3, 8]),
            slots: 40 * (seed % 2) as usize,
            sockets: rng.usize(1..=2),
            calls: 4 + depth / 2,
            call_len: pick(rng, [128, 3 * 128, 20 * 128]),
            large_calls: pick(rng, [0.1, 0.6]),
            embeds: true,
            depth,
            compute: pick(rng, [0, 200 * US, 40 * MS]),
            victim: rng.usize(..hosts.len()),
            hosts,
            ..Launch::default()
        };
        Self { launches: vec![launch], daemons: rng.usize(..=2), ..Self::any(seed) }
    }

    /// Gives the ranks two to four threads, and some calls that are long enough for all of them.
    pub fn with_threads(self) -> Self {
        let more_threads = 1 + self.seed as usize % 3;
        self.with(|launch| {
            (launch.more_threads, launch.window) = (more_threads, 9 * (1 + more_threads));
            (launch.payload, launch.calls, launch.large_calls) = (1432, 4, 0.6);
        })
    }

    /// Has the ranks try up to four threads, which takes a dozen long calls on slow CPUs.
    pub fn with_regroupings(self) -> Self {
        let declining = if self.seed % 5 == 4 { 0.3 } else { 0.0 };
        let crowded_from = (self.seed % 4 == 1).then_some(0);
        let cpus = Cpus {
            per_datagram: 2 * MS,
            on_victim: 2 * MS,
            crowded_from,
            declining,
            stalling: 0.0,
        };
        self.with_threads().with(|launch| {
            (launch.cpus, launch.depth) = (Some(cpus), launch.depth.min(3));
            (launch.calls, launch.large_calls) = (18, 0.9);
        })
    }

    /// The daemons, and then the meeting points.
    pub fn controllers(&self) -> usize {
        self.meeting_point_of(self.launches.len() - 1) + 1
    }

    /// Launches without a daemon take turns with one address.
    pub fn meeting_point_of(&self, launch: usize) -> usize {
        self.daemons + if self.daemons == 0 { 0 } else { launch }
    }

    pub fn with_trouble(mut self, trouble: Trouble) -> Self {
        let last = self.launches.pop().unwrap();
        self.launches.push(last.with_trouble(trouble));
        self
    }

    /// Adds a launch that is like the last one but for its values.
    pub fn then(mut self, start: Start, name: &'static str) -> Self {
        let last = self.launches.last().unwrap().clone();
        let input_seed = Rng::with_seed(last.input_seed).u64(..);
        self.launches.push(Launch { start, name, input_seed, trouble: None, ..last });
        self
    }

    /// Changes every launch.
    pub fn with(mut self, change: impl FnMut(&mut Launch)) -> Self {
        self.launches.iter_mut().for_each(change);
        self
    }

    pub fn with_stock_job(self) -> Self {
        let mut job = crate::Scenario::reordering(self.seed);
        job.hosts.truncate(3);
        (job.is_roce, job.packets_per_message) = (false, 1);
        (job.cores, job.stripe) = (self.cores, self.stripe);
        Self { stock_job: Some(job), ..self }
    }
}
