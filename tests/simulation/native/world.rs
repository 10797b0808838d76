//! Plays one scenario to its end: it starts the launches, and passes events on.

use swml_membership::Loss;
use swml_proto::job_news::News;
use swml_switch::{Nanos, Verdicts};
use swml_wire::{
    Datagram,
    native::{Header, Kind},
};
use swml_worker_core::membership::{self, Miss};

use super::{
    cuts::Node,
    endings,
    network::{Event, Network, Owner, Way},
    rank::{Ending, Process},
    scenario::{SECOND, Scenario, Start, Trouble},
    scheduler::{Scheduler, Task},
    splits,
    stock::StockJob,
    switch::{self, Switch},
    upsets::History,
    workload::Workload,
};
use crate::scenario::{MS, pick};

/// A scenario that takes more events than this is taken never to end.
const MAX_EVENTS: usize = 4_000_000;
/// The ranks of a launch start within this time, which is well below a job's time to settle.
const START_SPREAD: Nanos = 50 * MS;
/// No step or news is on its way for this long.
const CONTROL_DELAY: Nanos = 20 * MS;
/// A rank gives a connection up that gets no answer for this long.
const CONNECT_TIMEOUT: Nanos = 2500 * MS;

pub struct World<'a> {
    pub(super) scenario: &'a Scenario,
    pub(super) network: Network,
    pub(super) scheduler: Scheduler,
    pub(super) switches: Vec<Switch>,
    pub processes: Vec<Process<'a>>,
    /// The calls of each launch that has started.
    pub workloads: Vec<Workload>,
    stock_job: Option<StockJob>,
    /// The next turn of each rank of the stock job.
    stock_turns: Vec<Nanos>,
    /// While trouble is to come, this is how many calls its victim begins before that.
    pub(super) at_risk_from: Option<usize>,
    pub(super) history: History,
}

impl<'a> World<'a> {
    /// Panics on a wrong result or a wrong ending.
    pub fn play(scenario: &'a Scenario) -> Self {
        let mut world = Self {
            scenario,
            network: Network::new(scenario),
            scheduler: Scheduler::new(scenario.contention),
            switches: (0..scenario.controllers()).map(|it| Switch::new(it, scenario)).collect(),
            processes: Vec::new(),
            workloads: Vec::new(),
            stock_job: None,
            stock_turns: Vec::new(),
            at_risk_from: None,
            history: History::default(),
        };
        for daemon in 0..scenario.daemons {
            if scenario.upsets.late.contains(&daemon) {
                let time = world.network.rng.u64(..3 * SECOND);
                world.network.schedule(time, Event::Start(daemon));
            } else {
                world.switches[daemon].start(&mut world.network);
            }
        }
        world.start_launches();
        let mut events = 0;
        while let Some(event) = world.network.next_event() {
            events += 1;
            assert!(events < MAX_EVENTS, "the scenario does not end");
            world.upset_by_chance(&event);
            world.handle(event);
        }

        assert_eq!(world.workloads.len(), scenario.launches.len(), "a launch never started");
        endings::check(scenario, &world.processes, &world.workloads);
        splits::check(&world.processes);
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
                let Some(id) = switch.checked_sub(self.switches.len()) else {
                    return self.switches[switch].cores.receive(core, frame, network);
                };
                if let Some(share) = self.processes[id].machine.shares.get(core) {
                    share.borrow_mut().arrived.push(frame);
                    self.rouse(id, Task::Share(core));
                }
            }
            Event::Frame(Way::Down { .. }, frame) => match network.hosts.addressee(&frame) {
                Some(Owner::Process(id)) if !is_lost_tail(&self.processes[id], &frame) => {
                    if let Some(task) = self.processes[id].receive(&frame) {
                        self.rouse(id, task);
                    }
                }
                Some(Owner::Stock(rank)) => {
                    self.stock_job.as_mut().unwrap().receive(rank, &frame, now);
                    self.run_stock(rank);
                }
                _ => {}
            },
            Event::Describe { process, address } => {
                let switch = switch::controller_at(address);
                let is_reached =
                    self.scenario.unreached != Some((self.processes[process].rank, switch));
                let (answer, time) =
                    match network.cuts.blocks_tcp(network.ends(process, switch), now) {
                        Some(_) => (Err(Miss::silent(address)), now + CONNECT_TIMEOUT),
                        None => (
                            self.switches[switch].describe(process, is_reached),
                            network.control_arrival(process, switch),
                        ),
                    };
                let event = membership::Event::Described(address, answer);
                network.schedule(time, Event::Control(process, event));
            }
            Event::Step(stream, Some(step)) => {
                let switch = network.streams[stream].switch;
                self.restart_in_set_up(switch, false);
                self.switches[switch].take_step(stream, step, &mut self.network);
            }
            Event::Step(stream, None) => self.handle(Event::LostByController(stream, Loss::Closed)),
            Event::LostByController(stream, loss) => {
                self.switches[network.streams[stream].switch].lose(stream, loss, network);
            }
            Event::LostByProcess(stream) => {
                let process = network.streams[stream].process;
                self.handle(Event::Control(process, membership::Event::Closed(stream, None)));
            }
            Event::Control(id, event) if is_held_up(&self.processes[id], &event, network) => {
                let time = now + network.rng.u64(..SECOND);
                network.schedule(time, Event::Control(id, event));
            }
            Event::Control(id, event) => {
                self.processes[id].hear(event, now);
                self.rouse(id, Task::Control);
            }
            Event::Tick(switch) => {
                self.restart_in_set_up(switch, true);
                self.switches[switch].tick(&mut self.network);
                if self.switches[switch].has_drained(now) {
                    self.kill_daemon(switch);
                }
            }
            Event::Start(switch) => self.switches[switch].start(network),
            Event::Open(id) => {
                let switch = self.scenario.meeting_point_of(self.processes[id].launch);
                self.switches[switch].start_as(Process::instance_of(id), network);
            }
            Event::Close(id) => {
                let own = self
                    .switches
                    .iter_mut()
                    .find(|it| it.instance() == Some(Process::instance_of(id)));
                own.into_iter().for_each(|it| it.stop(0, network));
            }
            Event::Turn(id, task) => {
                if self.scheduler.take_turn(id, task, network) {
                    self.run(id, task);
                }
            }
            // A turn that an earlier one has replaced is still in the queue.
            Event::StockTurn(rank) if self.stock_turns[rank] != now => {}
            Event::StockTurn(rank) => {
                self.stock_turns[rank] = Nanos::MAX;
                self.run_stock(rank);
            }
            Event::Queued { .. } => unreachable!("the network forwards these itself"),
        }
    }

    /// Something has arrived for a task.
    fn rouse(&mut self, id: usize, task: Task) {
        if self.scheduler.is_prompt(id, task, self.network.now) {
            self.run(id, task);
        } else {
            self.scheduler.wake(id, task, 0, &mut self.network);
        }
    }

    fn run(&mut self, id: usize, task: Task) {
        let Self { processes, workloads, network, scheduler, .. } = self;
        let process = &mut processes[id];
        if process.exited.is_some() {
            return;
        }
        let next = process.run(task, &mut workloads[process.launch], network);
        if let worked @ 1.. = std::mem::take(&mut process.worked) {
            let crowded_from = process.spec.cpus.and_then(|it| it.crowded_from);
            let is_crowded = crowded_from.is_some_and(|call| process.program.calls_begun() > call);
            let shares_cpu =
                |it: &Task| *it == task || (is_crowded && matches!(it, Task::Thread(_)));
            Task::all()
                .filter(shares_cpu)
                .for_each(|it| scheduler.pause(id, it, network.now + worked));
        }
        // A pause in joining could outlast the time to settle, and then launches may mix.
        if process.agreement.is_some() {
            scheduler.pause_by_chance(id, task, network);
        }
        if let Some(time) = next {
            scheduler.wake(id, task, time, network);
        }
        scheduler.answer_bells(network);
        if process.is_over() {
            self.exit(id, 0);
        } else if self.at_risk_from.is_some() {
            self.make_trouble(id);
        }
        if task == Task::Program {
            self.start_launches();
        }
    }

    /// The controllers learn of it after `unnoticed`.
    pub(super) fn exit(&mut self, id: usize, unnoticed: Nanos) {
        let (process, network) = (&mut self.processes[id], &mut self.network);
        process.exit(unnoticed, network);
        let (launch, rank, mut delay) = (process.launch, process.rank, 0);
        if process.spec.embeds && rank == 0 {
            if self.scenario.daemons == 0 && matches!(process.ending, Some(Ending::Finished)) {
                delay = pick(&mut network.rng, [0, 100 * MS, SECOND]);
            }
            network.schedule(network.now + delay, Event::Close(id));
        }
        if self.scenario.launches.get(launch + 1).is_some_and(|it| it.start == Start::RankByRank) {
            self.spawn(launch + 1, rank, delay);
        }
        self.start_launches();
    }

    fn run_stock(&mut self, rank: usize) {
        let next = self.stock_job.as_mut().unwrap().work(rank, &mut self.network);
        self.wake_stock(rank, next);
    }

    fn wake_stock(&mut self, rank: usize, time: Nanos) {
        let time = time.max(self.network.now);
        if time < self.stock_turns[rank] {
            self.stock_turns[rank] = time;
            self.network.schedule(time, Event::StockTurn(rank));
        }
    }

    fn start_launches(&mut self) {
        let is_running = |process: &Process| process.program.began().is_some();
        if let Some(job) = &self.scenario.stock_job
            && self.stock_job.is_none()
            && self.processes.iter().any(is_running)
        {
            let job = StockJob::register(job, &mut self.switches[0], &mut self.network);
            self.stock_turns = vec![Nanos::MAX; job.workers()];
            (0..job.workers()).for_each(|rank| self.wake_stock(rank, 0));
            self.stock_job = Some(job);
        }
        while let Some(launch) = self.scenario.launches.get(self.workloads.len()) {
            let is_latest = |process: &&Process| process.launch + 1 == self.workloads.len();
            let has_ended = |process: &Process| process.ending.is_some();
            match launch.start {
                Start::Together | Start::RankByRank => {}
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
        let index = self.workloads.len();
        let launch = &self.scenario.launches[index];
        self.workloads.push(Workload::new(launch));
        if launch.start == Start::RankByRank {
            return;
        }
        let any_call = self.network.rng.usize(..=launch.calls);
        self.at_risk_from = match launch.trouble {
            Some(Trouble::Crashes | Trouble::LosesDaemon) => Some(any_call),
            Some(_) => Some(0),
            None => self.at_risk_from,
        };
        let twin = (launch.trouble == Some(Trouble::IsClaimedTwice)).then_some(launch.victim);
        for rank in (0..launch.workers).chain(twin) {
            let is_last = launch.trouble == Some(Trouble::RestartsInSetUp)
                && rank == (launch.victim + 1) % launch.workers;
            let delay = if is_last { 20 * SECOND } else { self.network.rng.u64(..START_SPREAD) };
            self.spawn(index, rank, delay);
        }
    }

    pub(super) fn spawn(&mut self, launch: usize, rank: usize, delay: Nanos) {
        let (id, at) = (self.processes.len(), self.network.now + CONTROL_DELAY + delay);
        let bells = self.scheduler.bells.clone();
        self.processes.push(Process::new(id, self.scenario, (launch, rank), at, bells));
        let spec = &self.scenario.launches[launch];
        self.network.nodes.push(Node::Host(spec.host_of(rank)));
        if spec.embeds && rank == 0 {
            self.network.schedule(at, Event::Open(id));
        }
        self.scheduler.add_process();
        self.scheduler.wake(id, Task::Control, at, &mut self.network);
    }
}

fn is_held_up(process: &Process<'_>, event: &membership::Event, network: &mut Network) -> bool {
    matches!(event, membership::Event::News(_, News::Order(_) | News::Standing(_)))
        && process.machine.recruits.is_some()
        && process.spec.cpus.is_some_and(|cpus| network.happens(cpus.stalling))
}

fn is_lost_tail(process: &Process<'_>, frame: &[u8]) -> bool {
    let is_last_result = |(header, _): (Header, _)| {
        header.kind == Kind::Result && header.block.call as usize + 1 == process.spec.calls
            // The others cannot finish unless this rank sends all of its blocks.
            && u64::from(header.block.index) + 1
                == header.block.operation.blocks(process.spec.payload)
    };
    process.suffers() == Some(Trouble::LosesTail)
        && process.departure.is_none()
        && Header::parse(Datagram::in_frame(frame).unwrap().payload).is_some_and(is_last_result)
}
