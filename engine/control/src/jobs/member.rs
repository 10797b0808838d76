//! A rank that has joined a job, as the controller knows it.

use std::net::IpAddr;

use swml_switch::MemberSpec;
use swml_wire::MacAddr;

/// How a member registered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Via {
    Grpc,
    ConnectionManager,
    /// The `Join` stream of a named job.
    Join,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Member {
    pub via: Via,
    /// Where its gRPC request came from. Behind NAT, its packets come from there too.
    pub origin: Option<IpAddr>,
    /// What the cores know of it.
    pub spec: MemberSpec,
    /// The MAC that it registered. Replies go to the one that its packets come from.
    pub mac: MacAddr,
    /// Whether it registered for UDP with the Tofino's fields alone, as a stock worker does.
    pub is_stock: bool,
}

impl Member {
    pub fn is_connected(&self) -> bool {
        self.via != Via::ConnectionManager || self.spec.queue_pairs.iter().any(Option::is_some)
    }

    /// Copies all but its queue pairs, of which it may have thousands.
    pub(crate) fn outline(&self) -> Self {
        Self { spec: MemberSpec::udp(self.spec.ip), ..*self }
    }

    /// Whether a packet from one could be taken for the other's.
    pub(crate) fn shares_address(&self, other: &Self) -> bool {
        let (ours, theirs) = (&self.spec.source_ports, &other.spec.source_ports);
        self.spec.ip == other.spec.ip
            && (ours.is_empty()
                || theirs.is_empty()
                || ours.iter().any(|port| theirs.contains(port)))
    }
}
