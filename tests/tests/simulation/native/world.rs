//! Plays one scenario to its end: it starts the launches, passes events on, and makes the trouble.

use swml_switch::{Nanos, Verdicts};
use swml_wire::{
    Datagram,
    native::{Header, Kind},
};

use super::{
    calls::Calls,
    endings,
    network::{Event, Network, Owner, Way},
    process::{Ending, Process},
    scenario::{SECOND, Scenario, Start, Trouble},
    splits,
    stock::StockJob,
    switch::Switch,
};
use crate::scenario::{MS, pick};

/// A scenario that takes more events than this is taken never to end.
const MAX_EVENTS: usize = 4_000_000;
/// The ranks of a launch start within this time, which is well below a job's time to settle.
const START_SPREAD: Nanos = 50 * MS;
/// No step or news is on its way for this long.
const CONTROL_DELAY: Nanos = 20 * MS;
/// Keepalive gives a silent host up after this time.
const KEEPALIVE: Nanos = 11 * SECOND;

pub struct World<'a> {
    scenario: &'a Scenario,
    network: Network,
    switches: Vec<Switch>,
    pub processes: Vec<Process<'a>>,
    /// The calls of each launch that has started.
    pub calls: Vec<Calls>,
    stock_job: Option<StockJob>,
    /// The next turn of each process, and of each rank of the stock job.
    turns: [Vec<Nanos>; 2],
    /// Once the latest launch's victim has begun this many calls, any turn may be its last.
    at_risk_from: Option<usize>,
}

impl<'a> World<'a> {
    /// Panics on a wrong result or a wrong ending.
    pub fn play(scenario: &'a Scenario) -> Self {
        let mut network = Network::new(scenario);
        let switch = |index| Switch::new(index, scenario, network.rng.u64(..));
        let switches = (0..scenario.controllers()).map(switch).collect();
        let (processes, calls, stock_job, turns, at_risk_from) = Default::default();
        let mut world =
            Self { scenario, network, switches, processes, calls, stock_job, turns, at_risk_from };
        world.start_launches();
        let mut events = 0;
        while let Some(event) = world.network.next_event() {
            events += 1;
            assert!(events < MAX_EVENTS, "the scenario does not end");
            world.handle(event);
        }

        assert_eq!(world.calls.len(), scenario.launches.len(), "a launch never started");
        endings::check(scenario, &world.processes, &world.calls);
        splits::check(&world.processes);
        assert!(world.processes.iter().all(|it| it.share.is_none()), "a share is left");
        assert!(world.stock_job.as_ref().is_none_or(StockJob::has_finished));
        assert!(world.switches.iter().all(|it| it.jobs.iter().next().is_none()), "a job is left");
        world
    }

    pub fn verdicts(&self) -> Verdicts {
        let mut verdicts = Verdicts::default();
        self.switches.iter().for_each(|switch| verdicts += &switch.cores.verdicts());
        verdicts
    }

    fn handle(&mut self, event: Event) {
        let (now, network) = (self.network.now, &mut self.network);
        match event {
            Event::Frame(Way::Up { switch, core }, frame) => {
                let cores = match switch.checked_sub(self.switches.len()) {
                    Some(process) => self.processes[process].share.as_mut(),
                    None => Some(&mut self.switches[switch].cores),
                };
                if let Some(cores) = cores {
                    cores.receive(core, frame, network);
                }
            }
            Event::Frame(Way::Down { .. }, frame) => match network.hosts.addressee(&frame) {
                Some(Owner::Process(id)) if !is_lost_tail(&self.processes[id], &frame) => {
                    self.run(id, |process| process.receive(&frame, now));
                }
                Some(Owner::Stock(rank)) => {
                    self.stock_job.as_mut().unwrap().receive(rank, &frame, now);
                    self.run_stock(rank);
                }
                _ => {}
            },
            Event::Step { process, switch, step } => {
                self.switches[switch].take_step(process, step, network);
                self.start_launches();
            }
            Event::News { process, switch, news } => {
                let has_hung_up = news.is_none();
                self.run(process, |process| process.hear(switch, news, now));
                if has_hung_up {
                    self.processes[process].note_hang_up(switch);
                }
                self.start_launches();
            }
            Event::Tick(switch) => self.switches[switch].tick(network),
            // A turn that an earlier one has replaced is still in the queue.
            Event::Turn(owner) if *self.turn(owner) != now => {}
            Event::Turn(owner) => {
                *self.turn(owner) = Nanos::MAX;
                match owner {
                    Owner::Process(id) => self.run(id, |_| Ok(())),
                    Owner::Stock(rank) => self.run_stock(rank),
                }
            }
            Event::Queued { .. } => unreachable!("the network forwards these itself"),
        }
    }

    fn turn(&mut self, owner: Owner) -> &mut Nanos {
        match owner {
            Owner::Process(id) => &mut self.turns[0][id],
            Owner::Stock(rank) => &mut self.turns[1][rank],
        }
    }

    /// Gives `owner` a turn at `time`, unless it has an earlier one.
    fn wake(&mut self, owner: Owner, time: Nanos) {
        let time = time.max(self.network.now);
        if time < *self.turn(owner) {
            *self.turn(owner) = time;
            self.network.schedule(time, Event::Turn(owner));
        }
    }

    /// Has a process that is alive take something in, and then do its work.
    fn run(&mut self, id: usize, take: impl FnOnce(&mut Process<'a>) -> Result<(), Ending>) {
        let process = &mut self.processes[id];
        if process.ending.is_some() {
            return;
        }
        let calls = &mut self.calls[process.launch];
        match take(process).and_then(|()| process.work(calls, &mut self.network)) {
            Ok(next) => {
                self.wake(Owner::Process(id), next);
                self.make_trouble(id);
            }
            Err(ending) => process.end(ending, 0, &mut self.network),
        }
    }

    fn run_stock(&mut self, rank: usize) {
        let next = self.stock_job.as_mut().unwrap().work(rank, &mut self.network);
        self.wake(Owner::Stock(rank), next);
    }

    fn start_launches(&mut self) {
        let is_running = |process: &Process| process.began.is_some();
        if let Some(job) = &self.scenario.stock_job
            && self.stock_job.is_none()
            && self.processes.iter().any(is_running)
        {
            let job = StockJob::register(job, &mut self.switches[0], &mut self.network);
            self.turns[1] = vec![Nanos::MAX; job.workers()];
            (0..job.workers()).for_each(|rank| self.wake(Owner::Stock(rank), 0));
            self.stock_job = Some(job);
        }
        while let Some(launch) = self.scenario.launches.get(self.calls.len()) {
            let is_latest = |process: &&Process| process.launch + 1 == self.calls.len();
            let has_ended = |process: &Process| process.ending.is_some();
            match launch.start {
                Start::Together => {}
                Start::OnceItRuns if self.processes.iter().filter(is_latest).any(is_running) => {}
                Start::OnceAllHaveEnded if self.processes.iter().all(has_ended) => {
                    self.switches.iter_mut().for_each(Switch::recycle_index);
                }
                _ => return,
            }
            self.start_launch();
        }
    }

    fn start_launch(&mut self) {
        let index = self.calls.len();
        let launch = &self.scenario.launches[index];
        self.calls.push(if launch.has_plain_calls {
            Calls::of_ones(launch)
        } else {
            Calls::random(launch)
        });
        let any_call = self.network.rng.usize(..=launch.calls);
        self.at_risk_from = match launch.trouble {
            Some(Trouble::RestartsInSetUp) => Some(0),
            Some(Trouble::Crashes | Trouble::LosesDaemon) => Some(any_call),
            _ => self.at_risk_from,
        };
        let twin = (launch.trouble == Some(Trouble::IsClaimedTwice)).then_some(launch.victim);
        for rank in (0..launch.workers).chain(twin) {
            let is_last = launch.trouble == Some(Trouble::RestartsInSetUp)
                && rank == (launch.victim + 1) % launch.workers;
            let delay = if is_last { 20 * SECOND } else { self.network.rng.u64(..START_SPREAD) };
            self.spawn(index, rank, delay);
        }
    }

    fn spawn(&mut self, launch: usize, rank: usize, delay: Nanos) {
        let (id, at) = (self.processes.len(), self.network.now + CONTROL_DELAY + delay);
        self.processes.push(Process::new(id, self.scenario, launch, rank, at));
        self.turns[0].push(Nanos::MAX);
        self.wake(Owner::Process(id), at);
    }

    fn make_trouble(&mut self, id: usize) {
        let (process, network) = (&mut self.processes[id], &mut self.network);
        let Some(trouble) = process.suffers() else { return };
        let is_due = |from: &mut usize| process.calls_begun() >= *from && network.happens(0.4);
        // A victim that is meant for set-up must not live to see the last rank start.
        let is_waiting = process.started + SECOND < self.turns[0][id];
        let is_forced = trouble == Trouble::RestartsInSetUp && is_waiting;
        if self.at_risk_from.take_if(is_due).or(self.at_risk_from.take_if(|_| is_forced)).is_none()
        {
            return;
        }
        if trouble == Trouble::LosesDaemon {
            let daemon = network.rng.usize(..self.switches.len());
            let has_spare = self.switches.len() > 1 + self.scenario.unreached.iter().len();
            network.dead_daemon = has_spare.then_some(daemon);
            return self.switches[daemon].restart(self.scenario, network);
        }
        let unnoticed = pick(&mut network.rng, [0, 0, KEEPALIVE]);
        process.end(Ending::Killed, unnoticed, network);
        if trouble == Trouble::RestartsInSetUp || network.rng.bool() {
            let (launch, rank) = (process.launch, process.rank);
            self.spawn(launch, rank, unnoticed);
        }
    }
}

fn is_lost_tail(process: &Process<'_>, frame: &[u8]) -> bool {
    let is_last_result = |(header, _): (Header, _)| {
        header.kind == Kind::Result && header.block.call as usize + 1 == process.spec().calls
            // The others cannot finish unless this rank sends all of its blocks.
            && u64::from(header.block.index) + 1
                == header.block.operation.blocks(process.spec().payload)
    };
    process.suffers() == Some(Trouble::LosesTail)
        && process.departed.is_none()
        && Header::parse(Datagram::in_frame(frame).unwrap().payload).is_some_and(is_last_result)
}
