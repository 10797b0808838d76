//! One rank's process. It runs the worker's real state machines, as the worker's threads do.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use swml_proto::{Claim, job_news::News};
use swml_switch::Nanos;
use swml_wire::{Datagram, native};
use swml_worker_core::{
    Calls, Driver, Error, Next, Role, Sender,
    host::Follower,
    membership::{Agreement, Config, Event, Joined, Membership, Name},
    native::{Failure, Thread},
};

use super::{
    machine::{Machine, Online},
    network::Network,
    program::Program,
    scenario::{Launch, Scenario, Trouble},
    scheduler::{Bells, Task},
    sockets, switch,
    transport::Queues,
    workload::Workload,
};

const JOIN_TIMEOUT: Duration = Duration::from_secs(30);
/// Upsets may hold a job up for this long before it has started.
const UPSET_JOIN_TIMEOUT: Duration = Duration::from_secs(600);
/// No wait in any scenario is this long, so a process that lives for this long has found a fault.
pub const CALL_TIMEOUT: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug)]
pub enum Ending {
    Finished,
    Killed,
    Failed(Error),
}

enum AnyRole {
    Sender(Box<Sender<Queues>>),
    Follower(Follower),
}

struct Loop {
    driver: Driver,
    role: AnyRole,
    next: Next,
}

/// An epoch's agreement, and how many calls had ended well when that came.
pub struct Resumption {
    pub agreement: Agreement,
    pub finished: usize,
}

pub struct Process<'a> {
    id: usize,
    /// The index of its launch, and that launch.
    pub launch: usize,
    pub spec: &'a Launch,
    pub rank: usize,
    pub started: Nanos,
    pub machine: Machine<'a>,
    bells: Bells,
    pub calls: Arc<Calls>,
    membership: Membership,
    events: VecDeque<Event>,
    loops: Vec<Loop>,
    pub program: Program<'a>,
    pub agreement: Option<Arc<Agreement>>,
    /// What its program has come to, and when its last thread ended.
    pub ending: Option<Ending>,
    pub exited: Option<Nanos>,
    /// Why the exchanges of its threads have failed.
    pub failures: Vec<Failure>,
    /// What its first thread has gone through after the first epoch, if it sends.
    pub epochs: Vec<Resumption>,
    /// Each split that its first thread has held in its latest epoch, if it sends.
    pub splits: Vec<Vec<f32>>,
    /// When it was first told that a rank had left.
    pub departure: Option<Nanos>,
    /// The datagrams that it has sent since it joined, and the bytes of their frames.
    pub sent: (usize, usize),
    /// The CPU time that its latest turn has taken.
    pub worked: Nanos,
    /// Each later count of its threads, with the first call that had it.
    pub regroupings: Vec<(usize, usize)>,
    /// Whether threads that were replaced had been given pieces since their halt.
    pub has_dealt_again: bool,
}

impl<'a> Process<'a> {
    pub fn new(
        id: usize,
        scenario: &'a Scenario,
        (launch, rank): (usize, usize),
        started: Nanos,
        bells: Bells,
    ) -> Self {
        let (spec, now) = (&scenario.launches[launch], Duration::from_nanos(started));
        let name = |switch| Name::parse(&switch::address_of(switch).to_string(), 0).unwrap();
        let meeting_point = scenario.meeting_point_of(launch);
        let has_rendezvous = scenario.daemons == 0 || scenario.has_rendezvous;
        let own = (Self::instance_of(id), switch::address_of(meeting_point).port());
        let timeout = if scenario.upsets.most > 0 { UPSET_JOIN_TIMEOUT } else { JOIN_TIMEOUT };
        let config = Config {
            names: (0..scenario.daemons).map(name).collect(),
            rendezvous: Vec::from_iter(has_rendezvous.then(|| name(meeting_point))),
            meeting_point: (spec.embeds && rank == 0).then_some(own),
            claim: Claim {
                name: spec.name.into(),
                rank: rank as u32,
                num_workers: spec.workers as u32,
                embed: spec.embeds,
                native_version: native::VERSION,
                is_introduced: spec.is_introduced,
                nonce: id as u64,
                timeout_seconds: 20,
                ..Claim::default()
            },
            deadline: now + timeout,
            timeout,
            call_timeout: CALL_TIMEOUT,
            ..Config::default()
        };
        let calls = Calls::new(bells.waker(id, Task::Control));
        Self {
            id,
            launch,
            spec,
            rank,
            started,
            machine: Machine::new(id, spec, rank),
            membership: Membership::new(config, calls.clone(), now),
            program: Program::new(spec, rank, calls.clone(), bells.waker(id, Task::Thread(0))),
            bells,
            calls,
            events: VecDeque::new(),
            loops: Vec::new(),
            agreement: None,
            ending: None,
            exited: None,
            failures: Vec::new(),
            epochs: Vec::new(),
            splits: Vec::new(),
            departure: None,
            sent: (0, 0),
            worked: 0,
            regroupings: Vec::new(),
            has_dealt_again: false,
        }
    }

    /// The instance of a process's meeting point, which no daemon has.
    pub fn instance_of(id: usize) -> u64 {
        u64::MAX - id as u64
    }

    pub fn epoch(&self) -> u64 {
        self.epochs.last().map_or(0, |it| it.agreement.epoch)
    }

    pub fn suffers(&self) -> Option<Trouble> {
        self.spec.trouble_of(self.rank)
    }

    pub fn is_follower(&self) -> bool {
        self.agreement.as_ref().is_some_and(|agreement| agreement.place > 0)
    }

    /// Whether all of its threads have ended.
    pub fn is_over(&self) -> bool {
        self.ending.is_some()
            && self.membership.is_gone()
            && self.loops.iter().all(|it| it.next == Next::Never)
    }

    pub fn hear(&mut self, event: Event, now: Nanos) {
        if let Event::News(_, News::Left(_)) = event {
            self.departure.get_or_insert(now);
        }
        self.events.push_back(event);
    }

    /// Puts a frame into one of its sockets, and returns the task that this wakes.
    pub fn receive(&mut self, frame: &[u8]) -> Option<Task> {
        let datagram = Datagram::in_frame(frame).unwrap();
        let task = sockets::reader(&datagram)?;
        let Task::Thread(index) = task else {
            self.events.push_back(self.machine.echo(&datagram)?);
            return Some(task);
        };
        let Loop { role: AnyRole::Sender(sender), next, .. } = self.loops.get_mut(index)? else {
            return None;
        };
        sender.transport.deliver(&datagram);
        (*next == Next::OnArrival).then_some(task)
    }

    /// Gives a task one turn, and returns when it wants the next if nothing wakes it.
    pub fn run(&mut self, task: Task, work: &mut Workload, network: &mut Network) -> Option<Nanos> {
        let next = match task {
            Task::Control => self.run_control(network),
            Task::Program => return self.run_program(work, network),
            Task::Thread(index) => self.run_thread(index, network),
            Task::Share(index) => self.run_share(index, network),
        };
        if self.ending.is_none() && self.program.has_outcome() {
            self.bells.ring(self.id, Task::Program);
        }
        next.map(|time| time.as_nanos() as Nanos)
    }

    fn run_control(&mut self, network: &mut Network) -> Option<Duration> {
        if self.membership.is_gone() {
            return None;
        }
        let (now, system) =
            (Duration::from_nanos(network.now), &mut Online(&mut self.machine, network));
        if let Some(event) = self.events.pop_front() {
            self.membership.handle(event, now, system);
        }
        match self.membership.poll(now, system) {
            Some(Joined::Named(agreement)) => {
                self.machine.host.iter_mut().for_each(|(_, listener)| *listener = None);
                self.start_threads(&agreement);
                self.bells.ring(self.id, Task::Program);
                self.agreement = Some(agreement);
            }
            Some(Joined::Regrouped(agreement)) => self.regroup(&agreement, now),
            Some(Joined::Stock(_)) => unreachable!("every controller has a description"),
            None if self.membership.is_gone() && self.agreement.is_none() => {
                self.ending = Some(Ending::Failed(self.calls.failure().expect("it has a reason")));
            }
            None if self.membership.is_gone() => self.calls.dismiss(),
            None => {}
        }
        if self.events.is_empty() { self.membership.next_tick() } else { Some(now) }
    }

    fn regroup(&mut self, agreement: &Arc<Agreement>, now: Duration) {
        assert_eq!(self.machine.recruits.take(), Some(agreement.threads));
        for Loop { mut driver, role, .. } in self.loops.drain(..) {
            let mut role: Box<dyn Role> = match role {
                AnyRole::Sender(sender) => sender,
                AnyRole::Follower(follower) => Box::new(follower),
            };
            self.has_dealt_again |= !driver.is_idle();
            assert_eq!(driver.poll(&mut *role, now), Next::Never, "an old thread goes on");
        }
        self.regroupings.push((agreement.threads, agreement.gaps[0].from_call as usize));
        self.start_threads(agreement);
    }

    fn start_threads(&mut self, agreement: &Arc<Agreement>) {
        let memory = self.machine.host.as_ref().map(|(memory, _)| memory);
        let memory = memory.filter(|_| agreement.local_ranks.len() > 1);
        let waker = |index| self.bells.waker(self.id, Task::Thread(index));
        for thread @ Thread { index, .. } in Thread::all(agreement.threads) {
            let role = match memory.as_ref().map(|it| it.link(agreement, index, waker(index))) {
                Some(link) if agreement.place > 0 => AnyRole::Follower(agreement.follower(link)),
                link => {
                    let queues = Queues::new(agreement, index, self.spec.sockets, &self.machine);
                    AnyRole::Sender(Sender::new(agreement.clone(), thread, queues, link).into())
                }
            };
            let driver = Driver::new(self.calls.clone(), index, agreement.call_timeout);
            self.loops.push(Loop { driver, role, next: Next::OnWake });
        }
        let wakers = (0..agreement.threads).map(waker);
        self.calls.open(agreement.format(), agreement.shares.len(), wakers);
    }

    fn run_program(&mut self, workload: &mut Workload, network: &mut Network) -> Option<Nanos> {
        if self.ending.is_some() {
            return None;
        }
        let is_in_parts = (2..self.spec.workers).contains(&self.agreement.as_ref()?.senders);
        if let Some(outcome) = self.program.work(workload, is_in_parts, network) {
            self.ending = Some(outcome.map_or_else(Ending::Failed, |()| Ending::Finished));
            self.calls.close();
            return None;
        }
        self.program.next_call_at(workload)
    }

    /// A thread polls only when its driver asks for that, so that a wake which is missing shows.
    fn run_thread(&mut self, index: usize, network: &mut Network) -> Option<Duration> {
        let Loop { driver, role, next } = self.loops.get_mut(index)?;
        let now = Duration::from_nanos(network.now);
        let role: &dyn Role = match role {
            AnyRole::Follower(follower) => {
                *next = driver.poll(follower, now);
                follower
            }
            AnyRole::Sender(sender) => {
                *next = driver.poll(&mut **sender, now);
                let (count, bytes) = sender.transport.flush(&mut self.machine.sockets, network);
                self.sent = (self.sent.0 + count, self.sent.1 + bytes);
                let cpus = self.spec.cpus.unwrap_or_default();
                let is_victim = self.rank == self.spec.victim;
                self.worked =
                    count as Nanos * if is_victim { cpus.on_victim } else { cpus.per_datagram };
                self.failures.extend(sender.failure.take());
                if let Some(agreement) = sender
                    .transport
                    .resumed
                    .take()
                    .filter(|_| index == 0 && self.failures.is_empty())
                {
                    self.epochs
                        .push(Resumption { agreement, finished: self.program.finishes.len() });
                    self.splits.clear();
                }
                if index == 0 && self.splits.last().is_none_or(|last| last != sender.fractions()) {
                    self.splits.push(sender.fractions().to_vec());
                }
                &**sender
            }
        };
        driver.time_poll(|| now..now + Duration::from_nanos(self.worked));
        match next {
            Next::Now => Some(now),
            Next::OnArrival => Some(driver.rest(role, now)),
            Next::OnWake | Next::Never => None,
        }
    }

    fn run_share(&mut self, index: usize, network: &mut Network) -> Option<Duration> {
        let mut share = self.machine.shares.get(index)?.borrow_mut();
        share.serve(network);
        if !share.for_leader.is_empty() && self.loops.get(index)?.next == Next::OnArrival {
            self.bells.ring(self.id, Task::Thread(index));
        }
        None
    }

    /// The controllers learn of it after `delay`.
    pub fn exit(&mut self, delay: Nanos, network: &mut Network) {
        self.machine.close(delay, network);
        self.loops.clear();
        self.exited = Some(network.now);
    }
}
