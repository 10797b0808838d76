//! Remembers who sends to the switch without being a rank, such as a worker behind NAT.

use std::net::IpAddr;

use crate::{Nanos, Verdict};

/// The latest dropped frame from an address that is no rank's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stranger {
    pub time: Nanos,
    pub ip: IpAddr,
    pub verdict: Verdict,
}

/// An address's last bits give its place, so the hosts of one job seldom displace each other.
#[derive(Clone, Copy, Debug, Default)]
pub struct Strangers([Option<Stranger>; 32]);

impl Strangers {
    pub(crate) fn note(&mut self, time: Nanos, ip: IpAddr, verdict: Verdict) {
        let bits = match ip {
            IpAddr::V4(ip) => ip.to_bits() as usize,
            IpAddr::V6(ip) => ip.to_bits() as usize,
        };
        self.0[bits % self.0.len()] = Some(Stranger { time, ip, verdict });
    }

    /// Takes in what another core has seen.
    pub fn merge(&mut self, other: &Self) {
        self.0.iter_mut().zip(other.0).for_each(|(ours, theirs)| *ours = theirs.max(*ours));
    }

    pub fn iter(&self) -> impl Iterator<Item = Stranger> {
        self.0.iter().flatten().copied()
    }
}
