//! A cluster in which things take time: real workers and a real pipeline, on modelled links and CPUs.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use fastrand::Rng;
use swml_switch::{JobSpec, Output, Pipeline, PortId, Settings, observe::Observer};
use swml_wire::PayloadSize;
use swml_worker::protocol::Plan;

use crate::{
    call::Slice,
    rank::{Rank, SWITCH_IP, SWITCH_MAC, addressees},
    scenario::Scenario,
};

/// Nanoseconds.
pub const US: u64 = 1000;
pub const MS: u64 = 1000 * US;
const BURST: usize = 32;

/// A rank's surroundings.
#[derive(Clone, Copy, Debug)]
pub struct Host {
    /// Between calls, and how much more in every `extra_every`th of them.
    pub compute: u64,
    pub extra: u64,
    pub extra_every: usize,
    /// Ranks with the same number take turns.
    pub cpu: usize,
    pub cpu_per_packet: u64,
    /// The chance that a turn on the CPU starts with a pause of up to 12 ms.
    pub pauses: f64,
    pub wire_per_packet: u64,
    /// One way.
    pub latency: u64,
    pub loss_up: f64,
    pub loss_down: f64,
}

#[derive(Clone, Debug)]
pub struct Setup {
    pub seed: u64,
    pub hosts: Vec<Host>,
    pub is_roce: bool,
    pub payload: usize,
    /// These two count packets.
    pub window: usize,
    pub call_len: usize,
    pub calls: usize,
    pub switch_per_packet: u64,
    pub stride: u16,
}

impl Setup {
    /// Equal hosts on 10 Gbit/s links, with a window that fills them.
    pub fn healthy(workers: usize, is_roce: bool) -> Self {
        let host = |cpu| Host {
            compute: 500 * US,
            extra: 0,
            extra_every: 1,
            cpu,
            cpu_per_packet: 100,
            pauses: 0.0,
            wire_per_packet: 900,
            latency: 10 * US,
            loss_up: 0.0,
            loss_down: 0.0,
        };
        Self {
            seed: 1,
            hosts: (0..workers).map(host).collect(),
            is_roce,
            payload: 1024,
            window: 64,
            call_len: 512,
            calls: 12,
            switch_per_packet: 100,
            stride: 1,
        }
    }

    pub fn with(mut self, rank: usize, change: impl FnOnce(&mut Host)) -> Self {
        change(&mut self.hosts[rank]);
        self
    }

    pub fn with_all(mut self, change: impl FnMut(&mut Host)) -> Self {
        self.hosts.iter_mut().for_each(change);
        self
    }

    pub fn packets_per_message(&self) -> usize {
        if self.is_roce { self.window.min(4) } else { 1 }
    }
}

enum Event {
    ToSwitch(Vec<u8>),
    Poll,
    ToRank(usize, Vec<u8>),
    Run(usize),
}

struct Process {
    rank: Rank,
    inbox: Vec<Vec<u8>>,
    calls_begun: usize,
    /// When its compute ends, between calls.
    begins_at: Option<u64>,
    runs_at: Option<u64>,
    wire_free_at: u64,
}

pub struct Cluster<'a> {
    setup: &'a Setup,
    rng: Rng,
    now: u64,
    events: BTreeMap<(u64, usize), Event>,
    scheduled: usize,
    processes: Vec<Process>,
    cpus_free_at: Vec<u64>,
    ring: VecDeque<Vec<u8>>,
    is_polling: bool,
    pub pipeline: Pipeline,
    /// What the switch received and sent.
    pub capture: Vec<(u64, Vec<u8>)>,
}

impl<'a> Cluster<'a> {
    pub fn run(setup: &'a Setup) -> Self {
        let mut cluster = Self::new(setup);
        (0..setup.hosts.len()).for_each(|rank| cluster.wake(rank, 0));
        while let Some(((time, _), event)) = cluster.events.pop_first() {
            cluster.now = time;
            match event {
                Event::ToSwitch(frame) => {
                    cluster.ring.push_back(frame);
                    if !std::mem::replace(&mut cluster.is_polling, true) {
                        cluster.schedule(time, Event::Poll);
                    }
                }
                Event::Poll => cluster.poll(),
                Event::ToRank(rank, frame) => {
                    cluster.processes[rank].inbox.push(frame);
                    cluster.wake(rank, time);
                }
                Event::Run(rank) => cluster.take_turn(rank),
            }
        }
        cluster
    }

    fn new(setup: &'a Setup) -> Self {
        let (workers, packets_per_message) = (setup.hosts.len(), setup.packets_per_message());
        let payload = PayloadSize::from_bytes(setup.payload).unwrap();
        let channels = setup.window / packets_per_message;
        let plan = Plan { workers, payload, channels, packets_per_message };
        let is_roce = setup.is_roce;
        let scenario = Scenario { plan, is_roce, udp_ports: 1, ..Scenario::in_order(0) };
        let mut rng = Rng::with_seed(setup.seed);
        let (ranks, members): (Vec<_>, Vec<_>) =
            (0..workers).map(|rank| Rank::new(&scenario, rank, &mut rng)).unzip();
        let job = match is_roce {
            true => JobSpec::roce(workers as u8, payload, packets_per_message, channels, false),
            false => JobSpec::udp(workers as u8, Some(payload), false),
        };
        let settings = Settings::new(SWITCH_MAC, SWITCH_IP);
        let mut pipeline = Pipeline::with_job(settings, &job, &members).unwrap();
        pipeline.observer = Some(Observer::new(1 << 20, setup.stride));

        let process = |rank| Process {
            rank,
            inbox: Vec::new(),
            calls_begun: 0,
            begins_at: None,
            runs_at: None,
            wire_free_at: 0,
        };
        Self {
            setup,
            rng,
            now: 0,
            events: BTreeMap::new(),
            scheduled: 0,
            processes: ranks.into_iter().map(process).collect(),
            cpus_free_at: vec![0; workers],
            ring: VecDeque::new(),
            is_polling: false,
            pipeline,
            capture: Vec::new(),
        }
    }

    fn schedule(&mut self, time: u64, event: Event) {
        self.scheduled += 1;
        self.events.insert((time, self.scheduled), event);
    }

    fn wake(&mut self, rank: usize, time: u64) {
        if self.processes[rank].runs_at.is_none_or(|planned| time < planned) {
            self.processes[rank].runs_at = Some(time);
            self.schedule(time, Event::Run(rank));
        }
    }

    fn poll(&mut self) {
        let burst: Vec<_> = self.ring.drain(..self.ring.len().min(BURST)).collect();
        self.is_polling = !burst.is_empty();
        let done = self.now + burst.len() as u64 * self.setup.switch_per_packet;
        self.pipeline.set_time(self.now);
        for frame in burst {
            let mut replies = Replies(Vec::new());
            self.pipeline.process(0, &frame, &mut replies);
            self.capture.push((self.now, frame));
            for reply in replies.0 {
                for rank in addressees(&reply, self.processes.len()) {
                    let host = self.setup.hosts[rank];
                    if self.rng.f64() >= host.loss_down {
                        self.schedule(done + host.latency, Event::ToRank(rank, reply.clone()));
                    }
                }
                self.capture.push((self.now, reply));
            }
        }
        if self.is_polling {
            self.schedule(done, Event::Poll);
        }
    }

    fn take_turn(&mut self, rank: usize) {
        let (host, process) = (self.setup.hosts[rank], &mut self.processes[rank]);
        if process.runs_at.take_if(|planned| *planned == self.now).is_none() {
            return;
        }
        if self.cpus_free_at[host.cpu] > self.now {
            return self.wake(rank, self.cpus_free_at[host.cpu]);
        }
        if self.rng.f64() < host.pauses {
            self.cpus_free_at[host.cpu] = self.now + self.rng.u64(..12 * MS);
            return self.wake(rank, self.cpus_free_at[host.cpu]);
        }

        let now = Duration::from_nanos(self.now);
        process.inbox.drain(..).for_each(|frame| process.rank.receive(&frame, now).unwrap());
        if process.begins_at.take_if(|time| *time <= self.now).is_some() {
            let values = vec![1; self.setup.call_len * self.setup.payload / 4];
            process.rank.begin(&Slice::Integers(values), now).unwrap();
            process.calls_begun += 1;
        }
        process.rank.reducer.tick(now).unwrap();
        let mut frames = Vec::new();
        process.rank.send(now, |_, frame| frames.push(frame.to_vec()));

        let next = if !process.rank.reducer.is_done() {
            Some(process.rank.reducer.next_tick().as_nanos() as u64)
        } else if process.calls_begun < self.setup.calls {
            let extra = if process.calls_begun % host.extra_every == 0 { host.extra } else { 0 };
            let compute = host.compute + extra + self.rng.u64(..=host.compute / 10);
            Some(*process.begins_at.get_or_insert(self.now + compute))
        } else {
            None
        };
        let sent = self.now + frames.len() as u64 * host.cpu_per_packet;
        self.cpus_free_at[host.cpu] = sent;
        for frame in frames {
            let wire = &mut self.processes[rank].wire_free_at;
            *wire = sent.max(*wire) + host.wire_per_packet;
            let arrival = *wire + host.latency;
            if self.rng.f64() >= host.loss_up {
                self.schedule(arrival, Event::ToSwitch(frame));
            }
        }
        next.into_iter().for_each(|time| self.wake(rank, time));
    }
}

struct Replies(Vec<Vec<u8>>);

impl Output for Replies {
    fn transmit(&mut self, _: PortId, len: usize, write: impl FnOnce(&mut [u8])) {
        self.0.push(vec![0; len]);
        write(self.0.last_mut().unwrap());
    }

    fn hand_off(&mut self, _: usize, _: PortId, _: &[u8]) {
        unreachable!("there is one core");
    }

    fn to_connection_manager(&mut self, _: PortId, _: &[u8]) -> bool {
        unreachable!("no worker uses it");
    }
}
