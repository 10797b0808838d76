//! A job of processes that check sums without end, while a test takes its servers away.

use std::{fs, net::Ipv4Addr, path::Path, process::Command};

use nix::sys::signal::Signal;
use tempfile::TempDir;

use crate::{Lan, Process, Station, swml_binary, wait_until};

/// A rank prints this many lines before its lengths repeat.
pub const ROUND_OF_CALLS: usize = 5;

/// How to start a [`Job`]. Hosts are indexes into [`Lan::workers`].
#[derive(Clone, Copy, Default)]
pub struct Launch<'a> {
    /// The host of each rank.
    pub places: &'a [usize],
    /// The hosts whose daemons it lists.
    pub daemons: &'a [usize],
    /// Words such as `SWML_EMBED=1`, and the flags of `examples/endless_rank.rs`.
    pub settings: &'a str,
    /// What the ranks see in place of `/etc`.
    pub etc: Option<&'a Path>,
}

impl Launch<'_> {
    /// Starts the ranks, and does not wait.
    pub fn on(self, lan: &Lan) -> Job {
        let directory = TempDir::new().unwrap();
        let start = |rank| Process::spawn(self.command(lan, rank, directory.path()));
        Job {
            ranks: (0..self.places.len()).map(start).collect(),
            places: self.places.into(),
            directory,
        }
    }

    fn command(&self, lan: &Lan, rank: usize, directory: &Path) -> Command {
        let mut command = lan.workers[self.places[rank]].command("env");
        let daemons: Vec<_> = self.daemons.iter().map(|&host| ip(host).to_string()).collect();
        let (variables, flags): (Vec<_>, Vec<_>) =
            self.settings.split_whitespace().partition(|word| word.starts_with("SWML_"));
        command.arg(format!("SWML_CONTROLLER={}", daemons.join(","))).args(variables);
        if let Some(etc) = self.etc {
            command.args(["sh", "-c", r#"mount --bind "$0" /etc && exec "$@""#]).arg(etc);
        }
        command.arg(swml_binary().with_file_name("examples/endless_rank"));
        command.args([rank, self.places.len()].map(|it| it.to_string())).arg(directory).args(flags);
        command
    }
}

pub struct Job {
    pub ranks: Vec<Process>,
    places: Vec<usize>,
    directory: TempDir,
}

impl Job {
    /// Starts a [`Launch`] that keeps the machine's `/etc`.
    pub fn start(lan: &Lan, places: &[usize], daemons: &[usize], settings: &str) -> Self {
        Launch { places, daemons, settings, etc: None }.on(lan)
    }

    /// Waits until every rank has made a further round of calls with the shares on just these hosts.
    #[track_caller]
    pub fn wait_until_on(&mut self, hosts: &[usize]) {
        let mut wanted: Vec<_> = hosts.iter().map(|&host| ip(host)).collect();
        wanted.sort();
        self.wait_for_round(&format!("calls on {wanted:?}"), |shares| shares == wanted);
    }

    /// As [`Job::wait_until_on`], for any shares.
    #[track_caller]
    pub fn wait_for_calls(&mut self) {
        self.wait_for_round("calls", |_| true);
    }

    #[track_caller]
    fn wait_for_round(&mut self, what: &str, is_wanted: impl Fn(&[Ipv4Addr]) -> bool) {
        let before: Vec<_> = self.ranks.iter().map(|rank| rank.stdout().lines().count()).collect();
        wait_until(what, || {
            assert!(self.ranks.iter_mut().all(Process::is_running), "a rank has ended");
            self.ranks.iter().zip(&self.places).zip(&before).all(|((rank, &host), &before)| {
                let lines = rank.stdout();
                let calls = lines.lines().skip(before).filter_map(|line| shares(line, host));
                calls.filter(|shares| is_wanted(shares)).count() >= ROUND_OF_CALLS
            })
        });
    }

    /// Waits until every rank has a warning with all of `phrases`.
    #[track_caller]
    pub fn wait_for_warning(&self, phrases: &[&str]) {
        (0..self.ranks.len()).for_each(|rank| self.wait_for_warning_of(rank, phrases));
    }

    #[track_caller]
    pub fn wait_for_warning_of(&self, rank: usize, phrases: &[&str]) {
        let what = format!("rank {rank} to warn of {phrases:?}");
        wait_until(&what, || has_warned(&self.ranks[rank], phrases));
    }

    /// Only the first rank to doubt a share is sure to name the cause.
    #[track_caller]
    pub fn wait_for_warning_of_any(&self, phrases: &[&str]) {
        let what = format!("a rank to warn of {phrases:?}");
        wait_until(&what, || self.ranks.iter().any(|rank| has_warned(rank, phrases)));
    }

    /// Those of all ranks so far.
    pub fn warnings(&self) -> Vec<String> {
        self.ranks.iter().flat_map(warnings).collect()
    }

    pub fn signal(&self, signal: Signal) {
        self.ranks.iter().for_each(|rank| rank.signal(signal));
    }

    /// Lets the ranks agree on a last call. All must then end well.
    #[track_caller]
    pub fn finish(&mut self) {
        fs::write(self.directory.path().join("stop"), "").unwrap();
        for rank in &mut self.ranks {
            rank.wait().success();
        }
    }
}

fn ip(host: usize) -> Ipv4Addr {
    Station::worker(host).ip
}

/// The sorted addresses in a line of a rank on `host`, unless that is only half written.
fn shares(line: &str, host: usize) -> Option<Vec<Ipv4Addr>> {
    let mut shares: Vec<Ipv4Addr> = serde_json::from_str(line).ok()?;
    shares.iter_mut().filter(|it| it.is_loopback()).for_each(|own| *own = ip(host));
    shares.sort();
    Some(shares)
}

fn has_warned(rank: &Process, phrases: &[&str]) -> bool {
    warnings(rank).iter().any(|line| phrases.iter().all(|phrase| line.contains(phrase)))
}

fn warnings(rank: &Process) -> Vec<String> {
    rank.log().lines().filter(|line| line.contains(" WARN ")).map(String::from).collect()
}
