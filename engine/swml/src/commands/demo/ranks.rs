//! The demo's workers, a thread each.

use std::{
    io::{self, IsTerminal},
    sync::{Mutex, MutexGuard},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use swml_worker::{Op, Options, Statistics};

use crate::{
    output::{remark, remark_line},
    timings::Timings,
    workload::{ElementType, Task, Workload},
};

/// How much longer than the others the slow rank computes before each call.
const SLOWNESS: Duration = Duration::from_millis(30);

/// What all ranks are to do, and how far they are.
pub struct Plan {
    pub elements: usize,
    pub slow_rank: Option<usize>,
    state: Mutex<State>,
}

pub struct State {
    /// Without a limit, the ranks go on until [`Plan::stop`].
    limit: Option<usize>,
    /// How many calls the rank that is furthest ahead has begun.
    pub calls: usize,
    /// The durations of all ranks' calls.
    pub timings: Timings,
}

/// What a rank knows at its end.
pub struct Outcome {
    pub payload: usize,
    pub statistics: Statistics,
}

impl Plan {
    pub fn new(elements: usize, calls: Option<usize>, slow_rank: Option<usize>) -> Self {
        let state = Mutex::new(State { limit: calls, calls: 0, timings: Timings::new() });
        Self { elements, slow_rank, state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no holder panics")
    }

    /// Makes the newest call that any rank has begun the last for all.
    pub fn stop(&self) {
        let mut state = self.state();
        state.limit = Some(state.calls);
    }

    pub fn run_rank(&self, options: &Options) -> Result<Outcome> {
        let run = || {
            let mut workload = Workload::join(options)?;
            for call in (0..).take_while(|&call| self.begin(call)) {
                if self.slow_rank == Some(options.rank) {
                    thread::sleep(SLOWNESS);
                }
                let element_type = [ElementType::I32, ElementType::F32][call % 2];
                let time = workload.call(Task::allreduce(element_type, Op::Sum, self.elements))?;
                self.state().timings.record(time);
            }
            let worker = workload.worker;
            anyhow::Ok(Outcome { payload: worker.payload(), statistics: worker.statistics() })
        };
        run().inspect_err(|_| self.stop()).with_context(|| format!("rank {}", options.rank))
    }

    fn begin(&self, call: usize) -> bool {
        let mut state = self.state();
        let is_wanted = state.limit.is_none_or(|limit| call < limit);
        if is_wanted && call == state.calls {
            state.calls += 1;
            state.show_progress();
        }
        is_wanted
    }
}

impl State {
    /// On a terminal each line overwrites the last. Anywhere else, only a few lines are printed.
    fn show_progress(&self) {
        let of_limit = self.limit.map_or_else(String::new, |limit| format!(" of {limit}"));
        if io::stderr().is_terminal() {
            remark(format_args!("allreduce {}{of_limit}\r", self.calls));
        } else if self.calls.is_power_of_two() || Some(self.calls) == self.limit {
            remark_line(format_args!("allreduce {}{of_limit}", self.calls));
        }
    }
}
