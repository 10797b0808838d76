//! What befalls the daemons and the network while a job runs. None of it may cost a call.

use swml_membership::Loss;
use swml_proto::join_step::Step;
use swml_switch::Nanos;

use super::{
    cuts::{Cut, Node, Severity},
    network::Event,
    rank::Process,
    scenario::SECOND,
    scheduler::Task,
    world::World,
};
use crate::scenario::{MS, pick};

/// A frame of this length holds a query, and no full block.
const SHORT_FRAME: usize = 14 + 28 + 40 + 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Upset {
    /// A daemon is killed, and is back later unless the job can do without it. One that is down starts.
    Kill,
    Drain,
    /// A daemon or a host is cut off, from one other machine or from all.
    Cut,
    /// Something on the way resets a `Join` stream.
    Reset,
    /// A process is stopped for seconds.
    Pause,
}

#[derive(Clone, Debug, Default)]
pub struct Upsets {
    pub kinds: Vec<Upset>,
    pub most: usize,
    /// The chance of one at each frame, and at each message of a controller.
    pub per_frame: f64,
    pub per_message: f64,
    /// The chance at each message of a rank that takes part in a regrouping.
    pub per_pause: f64,
    /// Whether one follows soon after each change of epoch, and after the first rank has finished.
    pub strikes_again: bool,
    /// These daemons start only once the job has run for a while.
    pub late: Vec<usize>,
}

/// What the world knows of its upsets.
#[derive(Default)]
pub struct History {
    pub made: Vec<Upset>,
    /// The latest epoch and the count of processes that have ended, as last seen.
    seen: (u64, usize),
    /// The next upset comes after this many more frames, and not before this time.
    countdown: Option<usize>,
    calm_until: Nanos,
    paused_until: Nanos,
}

impl World<'_> {
    /// Call it before each event.
    pub(super) fn upset_by_chance(&mut self, event: &Event) {
        let (upsets, history, network) =
            (&self.scenario.upsets, &mut self.history, &mut self.network);
        if history.made.len() >= upsets.most || network.now < history.calm_until {
            return;
        }
        let epoch = self.processes.iter().map(Process::epoch).max().unwrap_or_default();
        let seen = (epoch, self.processes.iter().filter(|it| it.ending.is_some()).count().min(1));
        if std::mem::replace(&mut history.seen, seen) != seen && upsets.strikes_again {
            history.countdown = Some(network.rng.usize(..if seen.1 > 0 { 1 } else { 40 }));
        }
        let chance = match event {
            _ if history.countdown == Some(0) => 1.0,
            Event::Frame(..) => {
                history.countdown = history.countdown.map(|count| count - 1);
                upsets.per_frame
            }
            Event::Step(_, Some(Step::Standing(it))) if it.pause.is_some() => upsets.per_pause,
            Event::Step(..) | Event::Control(..) => upsets.per_message,
            _ => 0.0,
        };
        if network.happens(chance) && self.processes.iter().any(|it| it.exited.is_none()) {
            let upset = upsets.kinds[network.rng.usize(..upsets.kinds.len())];
            history.countdown = None;
            history.made.push(upset);
            self.make(upset);
        }
    }

    fn make(&mut self, upset: Upset) {
        let daemon = self.network.rng.usize(..self.scenario.daemons);
        match upset {
            Upset::Kill if !self.switches[daemon].is_up => {
                self.switches[daemon].start(&mut self.network)
            }
            Upset::Kill => self.kill_daemon(daemon),
            Upset::Drain if self.switches[daemon].is_up => {
                self.switches[daemon].drain(&mut self.network)
            }
            Upset::Drain => {}
            Upset::Cut => self.cut(daemon),
            Upset::Reset => self.reset(),
            Upset::Pause => {
                let id = self.network.rng.usize(..self.processes.len());
                let until = self.network.now + self.network.rng.u64(SECOND..15 * SECOND);
                Task::all().for_each(|task| self.scheduler.pause(id, task, until));
                self.history.paused_until = self.history.paused_until.max(until);
            }
        }
    }

    pub(super) fn kill_daemon(&mut self, daemon: usize) {
        let network = &mut self.network;
        self.switches[daemon].stop(0, network);
        // If the job waited for one that stays down, it would hang.
        let is_needed = daemon == 0 && !self.scenario.has_rendezvous;
        if is_needed || network.rng.u8(..4) > 0 {
            let absence = pick(&mut network.rng, [0, MS, 30 * MS, SECOND, 8 * SECOND]);
            network.schedule(network.now + absence, Event::Start(daemon));
        }
    }

    fn cut(&mut self, daemon: usize) {
        let (launch, rng) = (&self.scenario.launches[0], &mut self.network.rng);
        let [host, other] =
            [(); 2].map(|()| Node::Host(launch.host_of(rng.usize(..launch.workers))));
        let daemon = Node::Daemon(daemon);
        let (node, peer) =
            pick(rng, [(daemon, None), (daemon, Some(host)), (host, Some(other)), (host, None)]);
        // A path that is blocked from the start is an error of its own.
        let severity = match self.processes.iter().all(|it| it.agreement.is_some()) {
            true => pick(rng, [Severity::Everything, Severity::Udp, Severity::Longer(SHORT_FRAME)]),
            false => Severity::Everything,
        };
        let until = self.network.now
            + pick(rng, [SECOND / 2, 3 * SECOND, 8 * SECOND, 15 * SECOND, 40 * SECOND]);
        self.network.cut(Cut { node, peer, severity, until });
    }

    /// A rank that cannot claim again at once is rightly taken for dead, so nothing else may be wrong.
    fn reset(&mut self) {
        let network = &mut self.network;
        let is_calm = network
            .cuts
            .0
            .iter()
            .map(|cut| cut.until + 30 * SECOND)
            .chain([self.history.paused_until])
            .all(|it| it <= network.now);
        let open: Vec<_> = self.switches.iter().flat_map(|switch| switch.streams()).collect();
        if is_calm && self.scenario.contention.pause < 100 * MS && !open.is_empty() {
            let stream = open[network.rng.usize(..open.len())];
            network.break_stream(stream, (network.now, Loss::Closed), network.now);
            self.history.calm_until = network.now + SECOND;
        }
    }
}
