//! This process and its ancestors, with the variables that each was started with.

use std::{collections::BTreeMap, env, fs, iter, time::Duration};

use nix::time::{ClockId, clock_gettime};

/// The unit of times in `/proc`.
const TICK: Duration = Duration::from_millis(10);

/// An environment. A blank variable counts as unset.
#[derive(Clone, Default)]
pub struct Variables(BTreeMap<String, String>);

impl Variables {
    pub fn of_this_process() -> Self {
        let texts = env::vars_os().map(|(name, value)| (name.into_string(), value.into_string()));
        Self(texts.filter_map(|(name, value)| name.ok().zip(value.ok())).collect())
    }

    /// Later assignments win.
    pub fn parse<'a>(assignments: impl Iterator<Item = &'a str>) -> Self {
        let pairs = assignments.filter_map(|assignment| assignment.split_once('='));
        Self(pairs.map(|(name, value)| (name.into(), value.into())).collect())
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(|value| value.trim()).filter(|value| !value.is_empty())
    }
}

pub struct Process {
    pub pid: u32,
    /// When it started, counted from the host's boot.
    pub started: Duration,
    pub variables: Variables,
}

impl Process {
    /// Returns its parent's id as well.
    fn read(pid: &str) -> Option<(Self, String)> {
        let read = |file| fs::read(format!("/proc/{pid}/{file}")).ok();
        let (stat, environment) = (read("stat")?, read("environ")?);
        let stat = String::from_utf8_lossy(&stat);
        // The program's name comes second, in brackets, and may have any character.
        let fields: Vec<_> = stat.rsplit_once(") ")?.1.split(' ').collect();
        let process = Self {
            pid: stat.split(' ').next()?.parse().ok()?,
            started: TICK.mul_f64(fields.get(19)?.parse().ok()?),
            variables: Variables::parse(String::from_utf8_lossy(&environment).split('\0')),
        };
        Some((process, fields.get(1)?.to_string()))
    }

    /// A sandbox such as gVisor gives every process a start of 0.
    pub fn age(&self) -> Option<Duration> {
        let now = Duration::from(clock_gettime(ClockId::CLOCK_BOOTTIME).ok()?);
        (!self.started.is_zero()).then(|| now.saturating_sub(self.started))
    }
}

/// It starts with this process, and ends below another user's, or at the edge of a container.
pub struct Lineage(pub Vec<Process>);

impl Lineage {
    pub fn of_this_process() -> Self {
        let upwards = iter::successors(Process::read("self"), |(_, parent)| Process::read(parent));
        Self(upwards.map(|(process, _)| process).collect())
    }

    /// How many processes in a row were started with the values that `names` have in `current`.
    pub fn generations_with(&self, current: &Variables, names: &[&str]) -> usize {
        let has_them = |process: &&Process| {
            names.iter().all(|name| process.variables.get(name) == current.get(name))
        };
        // A process that sets its title overwrites what `/proc` shows, so its parent speaks for it.
        match self.0.iter().skip(1).take_while(has_them).count() {
            0 => self.0.first().filter(has_them).iter().len(),
            ancestors => 1 + ancestors,
        }
    }

    /// The oldest of the first `generations`.
    pub fn oldest(&self, generations: usize) -> Option<&Process> {
        self.0.get(generations.checked_sub(1)?)
    }
}
