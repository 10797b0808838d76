use std::{
    collections::hash_map::Entry,
    net::{IpAddr, Ipv4Addr},
};

use rustc_hash::FxHashMap;

use crate::{JobId, MemberSpec, arrival::Sender};

#[derive(Clone, Copy, Debug)]
struct Host {
    first: Sender,
    is_alone: bool,
    has_source_ports: bool,
}

/// Says who sent a packet. The controller makes a new one whenever ranks come or go, and has
/// checked that no two of them claim one address.
#[derive(Debug, Default)]
pub struct Directory {
    hosts: FxHashMap<u32, Host>,
    sockets: FxHashMap<u64, Sender>,
}

#[inline(always)]
fn socket(ip: Ipv4Addr, port: u16) -> u64 {
    u64::from(ip.to_bits()) << 16 | u64::from(port)
}

impl Directory {
    pub fn new<'a>(members: impl IntoIterator<Item = (JobId, u8, &'a MemberSpec)>) -> Self {
        let mut directory = Self::default();
        for (job, rank, member) in members {
            // Only the native protocol has IPv6, and its packets name their sender.
            let IpAddr::V4(ip) = member.ip else { continue };
            let sender = Sender { job, rank };
            match directory.hosts.entry(ip.to_bits()) {
                Entry::Occupied(mut host) => host.get_mut().is_alone = false,
                Entry::Vacant(place) => {
                    let has_source_ports = !member.source_ports.is_empty();
                    place.insert(Host { first: sender, is_alone: true, has_source_ports });
                }
            }
            let sockets = member.source_ports.iter().map(|&port| (socket(ip, port), sender));
            directory.sockets.extend(sockets);
        }
        directory
    }

    #[inline(always)]
    pub(crate) fn udp_sender(&self, ip: Ipv4Addr, port: u16) -> Option<Sender> {
        match self.hosts.get(&ip.to_bits())? {
            Host { has_source_ports: false, first, .. } => Some(*first),
            _ => self.sockets.get(&socket(ip, port)).copied(),
        }
    }

    /// Unless their jobs have names, RoCE ranks that share an address are in one job, and
    /// their QPNs tell them apart.
    #[inline(always)]
    pub(crate) fn roce_job(&self, ip: Ipv4Addr) -> Option<JobId> {
        Some(self.hosts.get(&ip.to_bits())?.first.job)
    }

    /// Who most likely sent a frame that was dropped before its sender was known.
    pub(crate) fn suspect(&self, ip: Ipv4Addr, port: Option<u16>) -> Option<Sender> {
        let by_port = port.and_then(|port| self.sockets.get(&socket(ip, port)));
        let alone = self.hosts.get(&ip.to_bits()).filter(|host| host.is_alone);
        by_port.copied().or(alone.map(|host| host.first))
    }
}
