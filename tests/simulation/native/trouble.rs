//! Makes the trouble that befalls a launch's victim, at a moment that the seed picks.

use swml_switch::Nanos;

use super::{
    network::Event,
    rank::Ending,
    scenario::{SECOND, Trouble},
    scheduler::Task,
    world::World,
};
use crate::scenario::{MS, pick};

/// The news of a death may be held up for this long.
const HELD_UP: Nanos = 11 * SECOND;

impl World<'_> {
    /// Call it after each turn of a process.
    pub(super) fn make_trouble(&mut self, id: usize) {
        let (process, network) = (&self.processes[id], &mut self.network);
        let (Some(trouble), Some(from)) = (process.spec.trouble, self.at_risk_from) else { return };
        let is_victim = process.suffers().is_some();
        // A victim that is meant for set-up must not live to see the last rank start.
        let is_waiting =
            self.scheduler.next_turn(id, Task::Control) > Some(process.started + SECOND);
        let is_due = match trouble {
            Trouble::RestartsInSetUp if is_victim && is_waiting => true,
            Trouble::RestartsInSetUp | Trouble::Crashes | Trouble::LosesDaemon => {
                // Joining takes many turns, and trouble should come in the last as well.
                let chance = if process.agreement.is_some() { 0.25 } else { 0.08 };
                let is_running = is_victim && process.ending.is_none();
                is_running && process.program.calls_begun() >= from && network.happens(chance)
            }
            Trouble::IsPausedAtTheEnd => process.ending.is_some(),
            Trouble::DiesLingering => {
                is_victim && process.ending.is_some() && process.machine.has_left
            }
            _ => false,
        };
        if !is_due {
            return;
        }
        self.at_risk_from = None;
        match trouble {
            Trouble::LosesDaemon => {
                let daemon = network.rng.usize(..self.scenario.daemons);
                let has_spare = self.scenario.daemons > 1 + self.scenario.unreached.iter().len();
                self.switches[daemon].stop(0, network);
                if !has_spare {
                    self.switches[daemon].start(network);
                }
            }
            Trouble::IsPausedAtTheEnd => self.pause_victim(),
            _ => self.kill(id, trouble),
        }
    }

    /// Call it before a daemon takes a step or a tick.
    pub(super) fn restart_in_set_up(&mut self, daemon: usize, is_tick: bool) {
        let (switch, network) = (&mut self.switches[daemon], &mut self.network);
        let is_due = self.scenario.launches[0].trouble == Some(Trouble::DaemonRestartsInSetUp)
            && daemon < self.scenario.daemons
            && self.scenario.unreached.is_none_or(|(_, missed)| missed != daemon)
            && switch.jobs.iter().any(|job| !job.has_formed())
            && self
                .at_risk_from
                .take_if(|_| network.happens(if is_tick { 0.3 } else { 0.05 }))
                .is_some();
        if is_due {
            switch.stop(50 * MS, network);
            let back = network.now + pick(&mut network.rng, [0, 30 * MS, SECOND]);
            network.schedule(back, Event::Start(daemon));
        }
    }

    fn pause_victim(&mut self) {
        let victim = self.processes.iter().position(|it| it.suffers().is_some()).unwrap();
        let until = self.network.now + self.network.rng.u64(2 * SECOND..8 * SECOND);
        let paused = self.network.rng.u8(..3);
        for task in Task::all() {
            if matches!((paused, task), (0, _) | (1, Task::Thread(_)) | (2, Task::Share(_))) {
                self.scheduler.pause(victim, task, until);
            }
        }
    }

    fn kill(&mut self, id: usize, trouble: Trouble) {
        let unnoticed = pick(&mut self.network.rng, [0, 0, HELD_UP]);
        self.processes[id].ending = Some(Ending::Killed);
        // The next launch must wait for the new process too.
        if trouble == Trouble::RestartsInSetUp
            || (trouble == Trouble::Crashes && self.network.rng.bool())
        {
            self.spawn(self.processes[id].launch, self.processes[id].rank, unnoticed);
        }
        self.exit(id, unnoticed);
    }
}
