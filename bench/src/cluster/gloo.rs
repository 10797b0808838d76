//! Gloo's ranks on a cluster's hosts, which stay up and make one call at a time.

use std::{
    io::{Read, Write},
    os::unix::net::{UnixListener, UnixStream},
    time::Duration,
};

use anyhow::{Context, Result};
use swml_tests::{Netns, Process, wait_for};

use super::contest::Side;
use crate::pytorch;

const CALL_TIMEOUT: Duration = Duration::from_secs(120);

pub struct Gloo {
    hosts: Vec<Netns>,
    /// A rank ends when its connection does.
    ranks: Vec<UnixStream>,
    process: Process,
}

impl Gloo {
    pub fn start(hosts: &[Netns]) -> Result<Self> {
        let directory = tempfile::tempdir()?;
        let path = directory.path().join("socket");
        let listener = UnixListener::bind(&path)?;
        listener.set_nonblocking(true)?;
        let mut command = pytorch::script("gloo_ranks.py")?;
        command.arg(path).args(hosts.iter().map(Netns::path));
        let process = Process::spawn(command);
        let accept = |_| {
            let (rank, _) = wait_for("a rank of Gloo", || listener.accept().ok());
            rank.set_read_timeout(Some(CALL_TIMEOUT)).map(|()| rank)
        };
        let ranks = hosts.iter().map(accept).collect::<Result<_, _>>()?;
        Ok(Self { hosts: hosts.into(), ranks, process })
    }

    /// Connects the ranks with one of TCP's congestion controls, such as `cubic` or `bbr`.
    pub fn on(&self, congestion_control: &'static str) -> Result<Group<'_>> {
        // A connection keeps what its route said when it opened. The machine's default stays.
        for host in &self.hosts {
            host.sh(&format!(
                "ip route change 198.18.0.0/24 dev eth0 congctl {congestion_control}"
            ));
        }
        let mut group = Group { gloo: self, name: congestion_control };
        group.call(size_of::<f32>())?;
        Ok(group)
    }
}

pub struct Group<'a> {
    gloo: &'a Gloo,
    name: &'static str,
}

impl Side for Group<'_> {
    fn call(&mut self, bytes: usize) -> Result<f64> {
        let Gloo { ranks, process, .. } = self.gloo;
        for mut rank in ranks {
            writeln!(rank, "{} {bytes}", self.name)?;
        }
        ranks.iter().try_fold(0.0, |slowest, mut rank| {
            let mut seconds = [0; _];
            rank.read_exact(&mut seconds).with_context(|| process.log())?;
            Ok(f64::from_ne_bytes(seconds).max(slowest))
        })
    }
}
