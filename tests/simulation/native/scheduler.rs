//! When each thread of each process runs. All are independent, and may be slow to wake or paused.

use std::{
    sync::{Arc, Mutex},
    task::{Wake, Waker},
};

use swml_switch::Nanos;

use super::network::{Event, Network};

/// The most threads that a simulated rank sends with.
pub const MAX_THREADS: usize = 4;

/// A thread of a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Task {
    Control,
    Program,
    Thread(usize),
    Share(usize),
}

impl Task {
    pub fn all() -> impl Iterator<Item = Self> {
        let pairs = (0..MAX_THREADS).flat_map(|index| [Self::Thread(index), Self::Share(index)]);
        [Self::Control, Self::Program].into_iter().chain(pairs)
    }

    fn index(self) -> usize {
        match self {
            Self::Control => 0,
            Self::Program => 1,
            Self::Thread(index) => 2 + 2 * index,
            Self::Share(index) => 3 + 2 * index,
        }
    }
}

/// How busy the hosts' CPUs are.
#[derive(Clone, Copy, Debug, Default)]
pub struct Contention {
    /// The longest that a thread takes to wake.
    pub delay: Nanos,
    /// After this share of its turns, a thread does not run for up to `pause`.
    pub pausing: f64,
    pub pause: Nanos,
}

#[derive(Clone, Copy, Default)]
struct Turn {
    at: Option<Nanos>,
    paused_until: Nanos,
}

/// The tasks whose wakers have been woken since the scheduler last looked.
#[derive(Clone, Default)]
pub struct Bells(Arc<Mutex<Vec<(usize, Task)>>>);

struct Bell(Bells, usize, Task);

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.0.ring(self.1, self.2);
    }
}

impl Bells {
    pub fn waker(&self, process: usize, task: Task) -> Waker {
        Arc::new(Bell(self.clone(), process, task)).into()
    }

    pub fn ring(&self, process: usize, task: Task) {
        self.0.lock().unwrap().push((process, task));
    }
}

pub struct Scheduler {
    pub bells: Bells,
    contention: Contention,
    turns: Vec<[Turn; 2 + 2 * MAX_THREADS]>,
}

impl Scheduler {
    pub fn new(contention: Contention) -> Self {
        Self { bells: Bells::default(), contention, turns: Vec::new() }
    }

    pub fn add_process(&mut self) {
        self.turns.push(Default::default());
    }

    pub fn next_turn(&self, process: usize, task: Task) -> Option<Nanos> {
        self.turns[process][task.index()].at
    }

    /// Whether a task that is woken now runs at once, and so needs no event.
    pub fn is_prompt(&self, process: usize, task: Task, now: Nanos) -> bool {
        self.contention.delay == 0 && self.turns[process][task.index()].paused_until <= now
    }

    /// Gives a task a turn soon after `time`, unless it has an earlier one.
    pub fn wake(&mut self, process: usize, task: Task, time: Nanos, network: &mut Network) {
        let turn = &mut self.turns[process][task.index()];
        let mut time = time.max(network.now).max(turn.paused_until);
        if self.contention.delay > 0 {
            time += network.rng.u64(..=self.contention.delay);
        }
        if turn.at.is_none_or(|at| time < at) {
            turn.at = Some(time);
            network.schedule(time, Event::Turn(process, task));
        }
    }

    pub fn answer_bells(&mut self, network: &mut Network) {
        let rung = std::mem::take(&mut *self.bells.0.lock().unwrap());
        for (process, task) in rung {
            self.wake(process, task, 0, network);
        }
    }

    /// Returns whether the task runs now. A turn that an earlier one replaced is still in the queue.
    pub fn take_turn(&mut self, process: usize, task: Task, network: &mut Network) -> bool {
        let turn = &mut self.turns[process][task.index()];
        if turn.at.take_if(|at| *at == network.now).is_none() {
            return false;
        }
        let is_paused = turn.paused_until > network.now;
        if is_paused {
            self.wake(process, task, 0, network);
        }
        !is_paused
    }

    pub fn pause(&mut self, process: usize, task: Task, until: Nanos) {
        let turn = &mut self.turns[process][task.index()];
        turn.paused_until = turn.paused_until.max(until);
    }

    pub fn pause_by_chance(&mut self, process: usize, task: Task, network: &mut Network) {
        if network.happens(self.contention.pausing) {
            self.pause(process, task, network.now + network.rng.u64(..=self.contention.pause));
        }
    }
}
