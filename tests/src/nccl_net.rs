//! Runs the scenarios of `tests/nccl/net.cc`, which calls the plugin's ncclNet.

use std::{process::Command, sync::LazyLock};

use tempfile::TempDir;

use crate::{Finished, Lan, Netns, Process, nccl::Driver};

/// The ranks of one run, which meet in a directory.
pub struct Ring {
    pub version: u32,
    ranks: usize,
    directory: TempDir,
}

impl Ring {
    pub fn new(ranks: usize) -> Self {
        Self { version: 12, ranks, directory: TempDir::new().unwrap() }
    }

    /// `settings` is as in `A=1 B=2`, and `scenario` has its number if it takes one.
    pub fn command(&self, host: &Netns, rank: usize, settings: &str, scenario: &str) -> Command {
        static DRIVER: LazyLock<Driver> = LazyLock::new(|| Driver::compile("net"));
        let mut command = DRIVER.command(host);
        command.envs(settings.split_whitespace().map(|it| it.split_once('=').unwrap()));
        command.arg(self.version.to_string()).arg(self.directory.path());
        command.args([rank, self.ranks].map(|it| it.to_string())).args(scenario.split(' '));
        command
    }

    /// Starts a rank on each of two hosts, each with its own settings.
    pub fn start(&self, lan: &Lan, settings: [&str; 2], scenario: &str) -> [Process; 2] {
        [0, 1].map(|it| Process::spawn(self.command(&lan.workers[it], it, settings[it], scenario)))
    }

    /// Connects a sender and a receiver of 32 MiB, which stand still until they are resumed.
    pub fn stopped_transfer(&self, lan: &Lan, settings: &str) -> [Process; 2] {
        let ranks = self.start(lan, [settings; 2], "transfer 32");
        ranks.iter().for_each(Process::wait_until_stopped);
        ranks
    }
}

/// Checks that `call` returned `status`, and that NCCL's last error has each of `phrases`.
#[track_caller]
pub fn assert_error(rank: Finished, call: &str, status: u32, phrases: &[&str]) {
    let last = rank.stdout.lines().rfind(|it| it.starts_with("NCCL WARN")).unwrap_or_default();
    assert!(phrases.iter().all(|it| last.contains(it)), "{}{}", rank.stdout, rank.stderr);
    rank.failure(&[&format!("{call} returned {status}")]);
}
