//! Trouble that the switch cannot tie to a rank, but that may be why a job waits.

use std::net::IpAddr;

use swml_control::LaunchSnapshot;
use swml_switch::{Stranger, Verdict};

use super::Diagnosis;
use crate::{
    drops,
    report::{Drops, LinkState, Port, RECENT},
};

const MAX_STRANGERS: usize = 4;

pub(super) fn port_trouble(port: &Port) -> Option<String> {
    match (port.link, &port.fault) {
        (LinkState::Gone, _) => Some(format!("Interface {} no longer exists.", port.name)),
        (_, Some(fault)) => Some(format!("Fault: {fault}.")),
        (LinkState::Down, None) => Some(format!("The link of port {} is down.", port.name)),
        (LinkState::Up, None) => None,
    }
}

impl Diagnosis<'_> {
    /// Lists what may hang workers although no job is seen to wait.
    pub(super) fn general_hints(&self) -> Vec<String> {
        let former = self.snapshot.former_addresses.first();
        let moved = former.filter(|&&(until, _)| self.ago(until) < RECENT).map(|(until, old)| {
            let (ago, ip, mac) = (self.ago(*until), old.ip, old.mac);
            format!("Until {ago:.0} s ago, the switch's address was {ip} at {mac}.")
        });
        self.port_troubles().chain(moved).chain(self.strangers_within(RECENT)).collect()
    }

    pub(super) fn port_troubles(&self) -> impl Iterator<Item = String> {
        let hazards = self.snapshot.hazards.iter().map(|hazard| format!("Warning: {hazard}."));
        self.status.ports.iter().filter_map(port_trouble).chain(hazards)
    }

    /// Describes the losses in the last `span` seconds whose sender the switch cannot know.
    pub(super) fn losses_within(&self, span: f64) -> impl Iterator<Item = String> {
        let is_anonymous = |reason: &str| {
            reason == Verdict::SimulatedLoss.name()
                || drops::at_ports(self.snapshot).any(|loss| loss.reason == reason)
        };
        let recent = self.status.drops.iter().filter(move |drops| {
            is_anonymous(&drops.reason) && drops.last_seconds.is_some_and(|last| last <= span)
        });
        let recent = recent.map(|Drops { reason, count, explanation, .. }| {
            format!("Frames were lost as {reason} ({count} so far). {explanation}")
        });
        recent.chain(self.strangers_within(span))
    }

    fn strangers_within(&self, span: f64) -> Vec<String> {
        let strangers = self.snapshot.strangers.iter().filter(|it| self.ago(it.time) <= span);
        let mut strangers: Vec<_> = strangers.collect();
        strangers.sort_by_key(|stranger| (stranger.verdict, stranger.ip));
        let describe = |alike: &[Stranger]| {
            let ips: Vec<_> =
                alike.iter().take(MAX_STRANGERS).map(|it| it.ip.to_string()).collect();
            let more = if alike.len() > ips.len() { " and others" } else { "" };
            let (name, help) = (alike[0].verdict.name(), alike[0].verdict.help());
            format!("A frame from {}{more} was dropped as {name}. {help}", ips.join(", "))
        };
        strangers.chunk_by(|a, b| a.verdict == b.verdict).map(describe).collect()
    }

    /// The addresses that have sent without being registered since the launch began.
    pub(super) fn unknown_workers(&self, launch: &LaunchSnapshot) -> impl Iterator<Item = IpAddr> {
        let recent = self.snapshot.strangers.iter().filter(|it| it.time >= launch.started);
        recent.filter(|it| it.verdict == Verdict::UnknownWorker).map(|it| it.ip)
    }

    /// Tells of a second rank 0, which has taken the job from workers that are still sending.
    pub(super) fn replacement(&self, launch: &LaunchSnapshot) -> Option<String> {
        let is_sending = |ip| self.unknown_workers(launch).any(|unknown| unknown == ip);
        let (rank, ip) = launch.replaced.iter().find(|&&(_, ip)| is_sending(ip))?;
        Some(format!(
            "Rank 0 at {} has replaced a launch whose rank {rank} still sends from {ip}. Either two \
             workers claim rank 0, or two jobs share this controller port: give each worker its own \
             rank and each job its own --listen port, and start all again.",
            launch.members[0].as_ref()?.spec.ip
        ))
    }
}
