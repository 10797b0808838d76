//! Long paths that reorder or lose frames, in turns with Gloo on CUBIC and on BBR.

use std::time::Duration;

use anyhow::Result;
use swml_tests::{Faults, FaultySwitch};

use super::{
    Cases, Finding,
    contest::{self, DAEMON_MEGABITS, RANKS, Rates},
    gloo::Gloo,
    hosts::Cluster,
    job::Job,
};

/// A job through a daemon and one with embedded shares, on the same hosts.
struct Network {
    daemon: Job,
    embedded: Job,
    cluster: Cluster,
    _switch: FaultySwitch,
}

impl Network {
    fn new(faults: Faults) -> Result<Self> {
        let cluster = Cluster::new(RANKS, 1, &[DAEMON_MEGABITS]);
        let switch = FaultySwitch::install(&cluster.lan, faults);
        Ok(Self {
            daemon: cluster.join_some(0..RANKS, &[0], false)?,
            embedded: cluster.join_some(0..RANKS, &[], true)?,
            cluster,
            _switch: switch,
        })
    }
}

pub fn run(cases: &mut Cases<'_>) -> Result<()> {
    let (rounds, calm) = (cases.rounds(), Faults::round_trip(5));
    let jitter = Faults { jitter: Duration::from_micros(200), ..calm };
    let late = Faults { late: 0.01, lateness: Duration::from_millis(1), ..calm };
    for (name, faults) in [("jitter", jitter), ("late", late)] {
        cases.measure(&format!("reorder_{name}"), || reordering(faults, calm, rounds))?;
    }
    for milliseconds in [2, 20] {
        for percent in [0.1, 0.5] {
            let faults = Faults { loss: percent / 100.0, ..Faults::round_trip(milliseconds) };
            cases.measure(&format!("loss_{milliseconds}ms_{percent}"), || loss(faults, rounds))?;
        }
    }
    Ok(())
}

/// The calm jobs have a network of their own, so that nothing they learn comes from the faults.
fn reordering(faults: Faults, calm: Faults, rounds: usize) -> Result<Vec<Finding<String>>> {
    let (mut network, mut calm) = (Network::new(faults)?, Network::new(calm)?);
    let gloo = Gloo::start(&network.cluster.ranks)?;
    let rates = contest::run(
        rounds,
        [
            ("calm", &mut calm.daemon),
            ("daemon", &mut network.daemon),
            ("cubic", &mut gloo.on("cubic")?),
            ("bbr", &mut gloo.on("bbr")?),
            ("embedded", &mut network.embedded),
            ("calm", &mut calm.embedded),
        ],
    )?;
    let [calm_daemon, daemon, cubic, bbr, embedded, calm_embedded] = &rates;
    let mut findings = Vec::from([daemon, embedded, cubic, bbr].map(Rates::megabits));
    for (ours, calm) in [(daemon, calm_daemon), (embedded, calm_embedded)] {
        let targets = [(calm, 0.8), (cubic, 0.9), (bbr, 0.9)];
        findings.extend(targets.map(|(other, least)| ours.versus(other, Some(least))));
    }
    Ok(findings)
}

fn loss(faults: Faults, rounds: usize) -> Result<Vec<Finding<String>>> {
    let mut network = Network::new(faults)?;
    let gloo = Gloo::start(&network.cluster.ranks)?;
    let rates = contest::run(
        rounds,
        [
            ("daemon", &mut network.daemon),
            ("embedded", &mut network.embedded),
            ("cubic", &mut gloo.on("cubic")?),
            ("bbr", &mut gloo.on("bbr")?),
        ],
    )?;
    let [daemon, embedded, cubic, bbr] = &rates;
    let mut findings = Vec::from(rates.each_ref().map(Rates::megabits));
    for ours in [daemon, embedded] {
        findings.extend([ours.versus(cubic, Some(1.0)), ours.versus(bbr, Some(0.7))]);
    }
    Ok(findings)
}
