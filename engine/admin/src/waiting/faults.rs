//! What is wrong with the switch itself, for which no rank is to blame.

use swml_control::{ACTIVE_FOR, LaunchSnapshot};
use swml_switch::{Address, Nanos, RankReading};
use swml_wire::Transport;

use super::{Diagnosis, hints::port_trouble, ranks::Finding};
use crate::report::Cause;

impl Diagnosis<'_> {
    /// Returns since when the switch has kept all of a launch's ranks from advancing, and how.
    pub(super) fn fault(&self, launch: &LaunchSnapshot) -> Option<(Nanos, Finding)> {
        let (began, finding) = self.new_address(launch).or_else(|| self.outage(launch))?;
        let reading = &launch.reading;
        // Workers without a named job never say that they have finished.
        let last_active = reading.last_heard().unwrap_or_default().max(launch.last_joined);
        let was_running = launch.spec.key.is_some()
            || reading.unfinished_sets > 0
            || began <= last_active + ACTIVE_FOR.as_nanos() as Nanos;
        let since = began.max(launch.last_joined).max(reading.last_progress.unwrap_or_default());
        was_running.then_some((since, finding))
    }

    fn new_address(&self, launch: &LaunchSnapshot) -> Option<(Nanos, Finding)> {
        let mut former = self.snapshot.former_addresses.iter();
        let &(changed, Address { mac, ip, .. }) =
            former.rfind(|(until, _)| *until > launch.started)?;
        let now = self.snapshot.address;
        // A kernel finds a new MAC by ARP, but these workers keep the one that they were given.
        let keeps_mac = launch.spec.transport == Transport::Roce
            || launch.members.iter().flatten().any(|member| member.is_stock);
        let is_lost = ip != now.ip || (mac != now.mac && keeps_mac);
        let text = format!(
            "The switch's address has changed under the job, from {ip} at {mac} to {} at {}. Its \
             ranks know only the old one: start them again.",
            now.ip, now.mac
        );
        (is_lost && launch.reading.last_progress < Some(changed))
            .then(|| (changed, Finding::new(Cause::AddressChanged, text)))
    }

    fn outage(&self, launch: &LaunchSnapshot) -> Option<(Nanos, Finding)> {
        let ranks = launch.senders.iter().map(|&rank| self.outage_of(&launch.reading.ranks[rank]));
        ranks.collect::<Option<Vec<_>>>()?.into_iter().max_by_key(|&(since, _)| since)
    }

    /// Finds that the rank's port cannot send. One that has not been heard may be behind any.
    pub(super) fn outage_of(&self, rank: &RankReading) -> Option<(Nanos, Finding)> {
        let cables = self.snapshot.ports.iter().filter(|port| !port.is_host_port).count();
        let ports = rank.path.map_or(0..cables, |(port, ..)| port.into()..usize::from(port) + 1);
        let outages: Option<Vec<_>> = self.outages[ports.clone()].iter().copied().collect();
        let since = outages?.into_iter().max()?;
        let troubles: Vec<_> = self.status.ports[ports].iter().filter_map(port_trouble).collect();
        let text = format!("The switch's own port cannot carry packets. {}", troubles.join(" "));
        Some((since, Finding::new(Cause::LinkDown, text)))
    }
}
