//! Plays one scenario to its end: the ranks' processes on their CPUs, and the switch.

use std::time::Duration;

use fastrand::Rng;
use swml_switch::{Nanos, Verdict};
use swml_worker_core::{Error, Statistics};

use crate::{
    call::Call,
    network::{Event, Network, Node},
    rank::Rank,
    scenario::{MS, Scenario, Trouble},
    switch::Switch,
};

/// A scenario that takes more events than this is taken never to end.
const MAX_EVENTS: usize = 4_000_000;

#[derive(Debug)]
enum State {
    Computing { until: Nanos },
    Reducing,
    Finished,
    Failed(Error),
    Crashed,
}

struct Process {
    rank: Rank,
    state: State,
    /// The number of calls that it has finished.
    call: usize,
    /// The frames that wait in its socket.
    inbox: Vec<Vec<u8>>,
    next_turn: Option<Nanos>,
    wire_free_at: Nanos,
}

pub struct World<'a> {
    scenario: &'a Scenario,
    rng: Rng,
    network: Network,
    switch: Switch,
    processes: Vec<Process>,
    cpus_free_at: Vec<Nanos>,
    /// If there are fewer than the scenario makes, they are used again in turn.
    calls: Vec<Call>,
    /// The rank that the trouble strikes, and in which call.
    victim: usize,
    troubled_call: usize,
    finished_at: Nanos,
}

impl<'a> World<'a> {
    /// Panics on a wrong sum or a wrong ending. Returns the switch, with what it has recorded.
    pub fn play(scenario: &'a Scenario) -> Switch {
        Self::played(scenario).switch
    }

    /// As [`World::play`], but returns when the last rank finished, and what each has counted.
    pub fn measure(scenario: &'a Scenario) -> (Nanos, Vec<Statistics>) {
        let world = Self::played(scenario);
        let counts = world.processes.iter().map(|process| process.rank.exchange.statistics());
        (world.finished_at, counts.collect())
    }

    fn played(scenario: &'a Scenario) -> Self {
        let mut world = Self::new(scenario);
        (0..world.processes.len()).for_each(|rank| world.compute(rank));
        let mut events = 0;
        while let Some(event) = world.network.next_event() {
            events += 1;
            assert!(events < MAX_EVENTS, "the scenario does not end");
            world.handle(event);
        }

        for (rank, Process { state, .. }) in world.processes.iter().enumerate() {
            let is_expected = matches!(
                (scenario.trouble, state),
                (None, State::Finished)
                    | (Some(_), State::Failed(Error::Stalled { .. }))
                    | (Some(Trouble::RankCrashes), State::Crashed)
                    | (Some(Trouble::RankDisagrees), State::Failed(Error::Mismatch))
            );
            assert!(is_expected, "rank {rank} ended as {state:?}");
        }
        assert_eq!(world.switch.verdicts()[Verdict::ToConnectionManager], 0);
        world
    }

    fn new(scenario: &'a Scenario) -> Self {
        let (workers, mut rng) = (scenario.hosts.len(), Rng::with_seed(scenario.seed).fork());
        let (ranks, members): (Vec<_>, Vec<_>) =
            (0..workers).map(|rank| Rank::new(scenario, rank, &mut rng)).unzip();

        // A call follows the troubled one, so that no rank can finish by luck.
        let (victim, troubled_call) = (rng.usize(..workers), rng.usize(..scenario.calls - 1));
        let mut calls = if scenario.stride.is_some() || scenario.shaping.is_some() {
            vec![Call::of_ones(scenario)]
        } else {
            (0..scenario.calls).map(|_| Call::random(scenario, &mut rng)).collect()
        };
        if scenario.trouble == Some(Trouble::RankDisagrees) {
            calls[troubled_call].make_disagree(victim, &mut rng);
        }
        let process = |rank| Process {
            rank,
            state: State::Computing { until: 0 },
            call: 0,
            inbox: Vec::new(),
            next_turn: None,
            wire_free_at: 0,
        };
        Self {
            scenario,
            network: Network::new(scenario.faults, scenario.shaping, rng.fork()),
            rng,
            switch: Switch::new(scenario, &members),
            processes: ranks.into_iter().map(process).collect(),
            cpus_free_at: vec![0; workers],
            calls,
            victim,
            troubled_call,
            finished_at: 0,
        }
    }

    fn handle(&mut self, event: Event) {
        let network = &mut self.network;
        match event {
            Event::Frame { to: Node::Core(core), bytes, .. } => {
                self.switch.receive(core, bytes, network);
            }
            Event::Frame { to: Node::Rank(rank), bytes, .. } => {
                self.processes[rank].inbox.push(bytes);
                self.wake(rank, self.network.now);
            }
            Event::Turn(Node::Core(core)) => self.switch.poll(core, self.scenario, network),
            Event::Turn(Node::Rank(rank)) => self.take_turn(rank),
            Event::Queued { .. } => unreachable!("the network forwards these itself"),
        }
    }

    /// Gives `rank` a turn at `time`, unless it has an earlier one.
    fn wake(&mut self, rank: usize, time: Nanos) {
        let next_turn = &mut self.processes[rank].next_turn;
        if next_turn.is_none_or(|planned| time < planned) {
            *next_turn = Some(time);
            self.network.schedule(time, Event::Turn(Node::Rank(rank)));
        }
    }

    fn take_turn(&mut self, rank: usize) {
        let (host, process) = (&self.scenario.hosts[rank], &mut self.processes[rank]);
        let (now, cpu_free_at) = (self.network.now, &mut self.cpus_free_at[host.cpu]);
        let is_running = matches!(process.state, State::Computing { .. } | State::Reducing);
        // A turn that an earlier one has replaced is still in the queue.
        if process.next_turn.take_if(|planned| *planned == now).is_none() || !is_running {
            return;
        }
        if *cpu_free_at <= now && self.rng.f64() < host.pauses {
            *cpu_free_at = now + self.rng.u64(..12 * MS);
        }
        if *cpu_free_at > now {
            self.wake(rank, self.cpus_free_at[host.cpu]);
        } else if let Err(error) = self.work(rank) {
            self.processes[rank].state = State::Failed(error);
        }
    }

    /// Does one round of the worker's loop: read, look at the timers, and send.
    fn work(&mut self, rank: usize) -> Result<(), Error> {
        let (process, now) = (&mut self.processes[rank], Duration::from_nanos(self.network.now));
        let call = process.call % self.calls.len();
        // Between calls a frame would wait in the socket. Here it is read at once, and ignored.
        process.inbox.drain(..).try_for_each(|frame| process.rank.receive(&frame, now))?;
        if let State::Computing { until } = process.state {
            if until > self.network.now {
                self.wake(rank, until);
                return Ok(());
            }
            process.state = State::Reducing;
            self.network.reach(process.call);
            process.rank.begin(&self.calls[call].inputs[rank], now);
        }
        process.rank.exchange.tick(now)?;
        self.send(rank);

        let process = &mut self.processes[rank];
        let is_done = process.rank.exchange.is_done();
        let is_at_risk = rank == self.victim && process.call == self.troubled_call;
        if is_at_risk && (is_done || self.rng.u8(..8) == 0) {
            self.switch.is_down |= self.scenario.trouble == Some(Trouble::SwitchCrashes);
            if self.scenario.trouble == Some(Trouble::RankCrashes) {
                process.state = State::Crashed;
                return Ok(());
            }
        }
        if is_done {
            self.calls[call].check(&process.rank.slice);
            process.call += 1;
            self.compute(rank);
        } else {
            let next_tick = process.rank.exchange.next_tick().as_nanos() as Nanos;
            self.wake(rank, next_tick);
        }
        Ok(())
    }

    /// The CPU makes all frames that are due, and then they take turns on the wire.
    fn send(&mut self, rank: usize) {
        let (host, process) = (&self.scenario.hosts[rank], &mut self.processes[rank]);
        let frames = process.rank.due_frames(Duration::from_nanos(self.network.now));
        let made_at = self.network.now + frames.len() as u64 * host.cpu_per_packet;
        self.cpus_free_at[host.cpu] = made_at;
        for (flow, frame) in frames {
            process.wire_free_at = made_at.max(process.wire_free_at) + host.wire_per_packet;
            // Like RSS, this picks a core with no regard to who owns the slot.
            let core = Node::Core((rank + flow) % self.scenario.cores);
            self.network.send(process.wire_free_at, host, Node::Rank(rank), core, &frame);
        }
    }

    fn compute(&mut self, rank: usize) {
        let (host, process) = (&self.scenario.hosts[rank], &mut self.processes[rank]);
        if process.call == self.scenario.calls {
            self.finished_at = self.network.now;
            return process.state = State::Finished;
        }
        let extra = if process.call.is_multiple_of(host.extra_every) { host.extra } else { 0 };
        let jitter = self.rng.u64(..=host.compute / 10 + host.compute_jitter);
        let until = self.network.now + host.compute + extra + jitter;
        process.state = State::Computing { until };
        self.wake(rank, until);
    }
}
