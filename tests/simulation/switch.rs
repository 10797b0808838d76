//! The switch: real pipelines on cores that read their rings in bursts.

use std::collections::VecDeque;

use swml_switch::{
    JobNumbers, JobSpec, MemberSpec, Nanos, Pipeline, Settings, Steering, Verdicts,
    observe::{Observation, Observer},
};

use crate::{
    network::{Event, Network, Node},
    outbox::Outbox,
    rank::{SWITCH_IP, SWITCH_MAC, addressees},
    scenario::Scenario,
};

const BURST: usize = 32;

struct Core {
    pipeline: Pipeline,
    ring: VecDeque<Vec<u8>>,
    is_polling: bool,
}

pub struct Switch {
    cores: Vec<Core>,
    pub is_down: bool,
    /// The frames that it received and sent, if the scenario is profiled.
    pub capture: Vec<(Nanos, Vec<u8>)>,
}

impl Switch {
    pub fn new(scenario: &Scenario, members: &[MemberSpec]) -> Self {
        let Scenario { cores, stripe, reorder_safe, packets_per_message, .. } = *scenario;
        let (plan, workers) = (scenario.plan(), members.len() as u8);
        let mut job = if scenario.is_roce {
            JobSpec::roce(workers, plan.payload, packets_per_message, plan.channels, reorder_safe)
        } else {
            JobSpec::udp(workers, Some(plan.payload), reorder_safe)
        };
        job.job_numbers = JobNumbers::Consecutive;
        job.filters_late = scenario.filters_late;
        let core = |core| {
            let steering = Steering { core, cores, stripe };
            let settings = Settings { steering, ..Settings::new(SWITCH_MAC, SWITCH_IP) };
            let mut pipeline = Pipeline::with_job(settings, &job, members).unwrap();
            pipeline.observer = scenario.stride.map(|stride| Observer::new(1 << 20, stride));
            Core { pipeline, ring: VecDeque::new(), is_polling: false }
        };
        Self { cores: (0..cores).map(core).collect(), is_down: false, capture: Vec::new() }
    }

    pub fn receive(&mut self, core: usize, frame: Vec<u8>, network: &mut Network) {
        let Core { ring, is_polling, .. } = &mut self.cores[core];
        if !self.is_down {
            ring.push_back(frame);
            if !std::mem::replace(is_polling, true) {
                network.schedule(network.now, Event::Turn(Node::Core(core)));
            }
        }
    }

    /// Has a core process one burst. What it sends leaves when the whole burst is done.
    pub fn poll(&mut self, core: usize, scenario: &Scenario, network: &mut Network) {
        let Core { pipeline, ring, is_polling } = &mut self.cores[core];
        let (now, burst) = (network.now, ring.len().min(BURST));
        if let Some((period, pause)) = scenario.core_pauses.filter(|_| core == 0)
            && let Some(left) = (now % period).checked_sub(period - pause).map(|past| pause - past)
        {
            return network.schedule(now + left, Event::Turn(Node::Core(core)));
        }
        let done = now + burst as u64 * scenario.switch_per_packet;
        pipeline.set_time(now);
        for frame in ring.drain(..burst) {
            let mut outbox = Outbox::default();
            pipeline.process(0, &frame, &mut outbox);
            for (_, reply) in &outbox.sent {
                for rank in addressees(reply, scenario) {
                    let host = &scenario.hosts[rank];
                    network.send(done, host, Node::Core(core), Node::Rank(rank), reply);
                }
            }
            if let Some(owner) = outbox.handed_to {
                network.hand_off(done, core, owner, frame);
            } else if scenario.stride.is_some() {
                self.capture.push((now, frame));
                self.capture.extend(outbox.sent.into_iter().map(|(_, reply)| (now, reply)));
            }
        }
        *is_polling = burst > 0;
        if *is_polling {
            network.schedule(done, Event::Turn(Node::Core(core)));
        }
    }

    pub fn verdicts(&self) -> Verdicts {
        let mut verdicts = Verdicts::default();
        self.cores.iter().for_each(|core| verdicts += &core.pipeline.verdicts);
        verdicts
    }

    /// What the profiler's observer recorded. A profiled scenario has one core.
    pub fn into_observations(mut self) -> Vec<Observation> {
        self.cores[0].pipeline.observer.take().unwrap().observations
    }
}
