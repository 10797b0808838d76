//! Plays one scenario to its end.

use std::time::Duration;

use fastrand::Rng;
use swml_switch::{JobSpec, Output, Pipeline, PortId, Settings, Steering, Verdicts};
use swml_worker::Error;

use crate::{
    call::Call,
    network::{Event, Network, Node},
    rank::{Rank, SWITCH_IP, SWITCH_MAC, addressees},
    scenario::{Scenario, Trouble},
};

/// A run that takes more events than this is taken never to end.
const MAX_EVENTS: usize = 2_000_000;

#[derive(Debug)]
enum State {
    Computing,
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
    wake_at: Duration,
}

pub struct World<'a> {
    scenario: &'a Scenario,
    rng: Rng,
    network: Network,
    cores: Vec<Pipeline>,
    processes: Vec<Process>,
    calls: Vec<Call>,
    /// Whom the trouble strikes, and in which call. That call is never empty.
    victim: usize,
    troubled_call: usize,
    is_switch_down: bool,
}

impl<'a> World<'a> {
    pub fn new(scenario: &'a Scenario) -> Self {
        let Scenario { plan, cores, stripe, reorder_safe, .. } = *scenario;
        let mut rng = Rng::with_seed(scenario.seed).fork();
        let (ranks, members): (Vec<_>, Vec<_>) =
            (0..plan.workers).map(|rank| Rank::new(scenario, rank, &mut rng)).unzip();
        let workers = plan.workers as u8;
        let job = if scenario.is_roce {
            JobSpec::roce(
                workers,
                plan.payload,
                plan.packets_per_message,
                plan.channels,
                reorder_safe,
            )
        } else {
            JobSpec::udp(workers, Some(plan.payload), reorder_safe)
        };
        let pipeline = |core| {
            let steering = Steering { core, cores, stripe };
            let settings = Settings { steering, ..Settings::new(SWITCH_MAC, SWITCH_IP) };
            Pipeline::with_job(settings, &job, &members).unwrap()
        };

        // A call follows the troubled one, so that no rank can finish by luck.
        let (victim, troubled_call) = (rng.usize(..plan.workers), rng.usize(..scenario.calls - 1));
        let may_be_empty = |call| !(troubled_call..=troubled_call + 1).contains(&call);
        let mut calls: Vec<_> =
            (0..scenario.calls).map(|n| Call::new(scenario, may_be_empty(n), &mut rng)).collect();
        if scenario.trouble == Some(Trouble::RankDisagrees) {
            calls[troubled_call].upset(victim, &mut rng);
        }
        let process =
            |rank| Process { rank, state: State::Computing, call: 0, wake_at: Duration::ZERO };
        Self {
            scenario,
            network: Network::new(scenario.faults, rng.fork()),
            rng,
            cores: (0..cores).map(pipeline).collect(),
            processes: ranks.into_iter().map(process).collect(),
            calls,
            victim,
            troubled_call,
            is_switch_down: false,
        }
    }

    /// Panics on a wrong sum or a wrong ending. Returns what the switch counted.
    pub fn run(mut self) -> Verdicts {
        (0..self.processes.len()).for_each(|rank| self.compute(rank));
        let mut events = 0;
        while let Some(event) = self.network.next_event() {
            events += 1;
            assert!(events < MAX_EVENTS, "the run does not end");
            match event {
                Event::Frame { to: Node::Core(core), bytes, .. } => self.switch(core, &bytes),
                Event::Frame { to: Node::Rank(rank), bytes, .. } => self.receive(rank, &bytes),
                Event::Wake { rank } => self.wake(rank),
            }
        }

        for (rank, Process { state, .. }) in self.processes.iter().enumerate() {
            let is_expected = matches!(
                (self.scenario.trouble, state),
                (None, State::Finished)
                    | (Some(_), State::Failed(Error::Stalled { .. }))
                    | (Some(Trouble::RankCrashes), State::Crashed)
                    | (Some(Trouble::RankDisagrees), State::Failed(Error::Mismatch))
            );
            assert!(is_expected, "rank {rank} ended as {state:?}");
        }
        let mut verdicts = Verdicts::default();
        self.cores.iter().for_each(|core| verdicts += &core.verdicts);
        verdicts
    }

    fn switch(&mut self, core: usize, frame: &[u8]) {
        if !self.is_switch_down {
            let (network, workers) = (&mut self.network, self.processes.len());
            self.cores[core].set_time(network.now.as_nanos() as u64);
            self.cores[core].process(0, frame, &mut Cables { network, core, workers });
        }
    }

    fn receive(&mut self, rank: usize, frame: &[u8]) {
        let process = &mut self.processes[rank];
        // Between calls a frame would wait in the socket. Here it is read at once, and ignored.
        if matches!(process.state, State::Reducing | State::Computing) {
            let outcome = process.rank.receive(frame, self.network.now);
            self.advance(rank, outcome);
        }
    }

    fn wake(&mut self, rank: usize) {
        let (process, now) = (&mut self.processes[rank], self.network.now);
        let outcome = match process.state {
            _ if now != process.wake_at => return,
            State::Computing => {
                process.state = State::Reducing;
                self.network.call = self.network.call.max(process.call);
                process.rank.begin(&self.calls[process.call].inputs[rank], now)
            }
            State::Reducing => process.rank.reducer.tick(now),
            _ => return,
        };
        self.advance(rank, outcome);
    }

    /// Does what the worker's loop does after it has read or slept.
    fn advance(&mut self, rank: usize, outcome: Result<(), Error>) {
        let process = &mut self.processes[rank];
        if let Err(error) = outcome {
            process.state = State::Failed(error);
        }
        if !matches!(process.state, State::Reducing) {
            return;
        }
        let (network, cores) = (&mut self.network, self.cores.len());
        process.rank.send(network.now, |flow, frame| {
            // Like RSS, this picks a core with no regard to who owns the slot.
            network.send(Node::Rank(rank), Node::Core((rank + flow) % cores), frame);
        });

        let is_done = process.rank.reducer.is_done();
        let is_at_risk = rank == self.victim && process.call == self.troubled_call;
        if is_at_risk && (is_done || self.rng.u8(..8) == 0) {
            match self.scenario.trouble {
                Some(Trouble::RankCrashes) => return process.state = State::Crashed,
                Some(Trouble::SwitchCrashes) => self.is_switch_down = true,
                _ => {}
            }
        }
        if is_done {
            self.calls[process.call].check(&process.rank.slice);
            process.call += 1;
            self.compute(rank);
        } else if process.wake_at != process.rank.reducer.next_tick() {
            process.wake_at = process.rank.reducer.next_tick();
            network.schedule(process.wake_at, Event::Wake { rank });
        }
    }

    fn compute(&mut self, rank: usize) {
        let process = &mut self.processes[rank];
        if process.call == self.calls.len() {
            process.state = State::Finished;
        } else {
            process.state = State::Computing;
            process.wake_at = self.network.now + self.scenario.max_pause.mul_f64(self.rng.f64());
            self.network.schedule(process.wake_at, Event::Wake { rank });
        }
    }
}

/// Where one core's frames go.
struct Cables<'a> {
    network: &'a mut Network,
    core: usize,
    workers: usize,
}

impl Output for Cables<'_> {
    fn transmit(&mut self, _: PortId, len: usize, write: impl FnOnce(&mut [u8])) {
        let mut frame = vec![0; len];
        write(&mut frame);
        for rank in addressees(&frame, self.workers) {
            self.network.send(Node::Core(self.core), Node::Rank(rank), &frame);
        }
    }

    fn hand_off(&mut self, core: usize, _: PortId, frame: &[u8]) {
        self.network.deliver_in_order(Node::Core(self.core), Node::Core(core), frame.to_vec());
    }

    fn to_connection_manager(&mut self, _: PortId, _: &[u8]) -> bool {
        panic!("no frame here is for the Connection Manager");
    }
}
