//! Runs `tests/nccl/collnet.cc` on each host of a job.

use std::{fs, process::Command, sync::LazyLock};

use swml_tests::{Finished, Netns, Process, nccl::Driver, wait_until};
use tempfile::TempDir;

pub const DAEMON: &str = "--backend udp --idle-sleep 0";
pub const CONTROLLER: [(&str, &str); 1] = [("SWML_CONTROLLER", "198.18.0.254")];

pub struct Nodes {
    pub processes: Vec<Process>,
    directory: TempDir,
}

impl Nodes {
    /// All take the same steps, with the same variables, on the newest tables.
    pub fn start(hosts: &[Netns], variables: &[(&str, &str)], steps: &str) -> Self {
        Self::start_with(hosts, 12, |_, command| {
            command.envs(variables.iter().copied()).args(steps.split(' '));
        })
    }

    /// `prepare` adds each node's steps and variables.
    pub fn start_with(hosts: &[Netns], version: u8, prepare: impl Fn(usize, &mut Command)) -> Self {
        static DRIVER: LazyLock<Driver> = LazyLock::new(|| Driver::compile("collnet"));
        let directory = TempDir::new().unwrap();
        let start = |(node, host)| {
            let mut command = DRIVER.command(host);
            command.arg(version.to_string()).arg(directory.path());
            command.args([node, hosts.len()].map(|it| it.to_string()));
            // A loaded machine must not cause a fall-back.
            command.env("SWML_TIMEOUT", "60");
            prepare(node, &mut command);
            Process::spawn(command)
        };
        Self { processes: hosts.iter().enumerate().map(start).collect(), directory }
    }

    /// Each node takes its own steps.
    pub fn start_each(hosts: &[Netns], steps: &[&str]) -> Self {
        Self::start_with(hosts, 12, |node, command| _ = command.args(steps[node].split(' ')))
    }

    #[track_caller]
    pub fn wait_for(&self, node: usize, text: &str) {
        wait_until(text, || self.processes[node].stdout().contains(text));
    }

    /// Ends the step `sum-until-told`.
    pub fn tell(&self) {
        fs::write(self.directory.path().join("enough"), "").unwrap();
    }

    /// Waits for a node, which must end well and have reported `events`.
    #[track_caller]
    pub fn finish(&mut self, node: usize, events: &str) -> Finished {
        let finished = self.processes[node].wait();
        assert_eq!((finished.status.code(), events_of(&finished)), (Some(0), events.into()));
        finished
    }

    #[track_caller]
    pub fn finish_all(&mut self, events: &str) -> Vec<Finished> {
        (0..self.processes.len()).map(|node| self.finish(node, events)).collect()
    }
}

/// The driver's own lines, without times, and with commas between them.
fn events_of(finished: &Finished) -> String {
    let own = finished.stdout.lines().filter(|line| !line.starts_with("NCCL "));
    own.map(|line| line.split(" in ").next().unwrap()).collect::<Vec<_>>().join(", ")
}

#[track_caller]
pub fn assert_has(text: &str, phrases: &[&str]) {
    phrases.iter().for_each(|phrase| assert!(text.contains(phrase), "no {phrase:?} in {text}"));
}
