//! Parts of the network that pass nothing for a while, or only some things.

use swml_switch::Nanos;

/// A machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Node {
    Daemon(usize),
    Host(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Severity {
    Everything,
    Udp,
    /// The MTU has shrunk below this many bytes of a frame.
    Longer(usize),
}

#[derive(Clone, Copy, Debug)]
pub struct Cut {
    /// Without a peer, the node is cut off from all others.
    pub node: Node,
    pub peer: Option<Node>,
    pub severity: Severity,
    pub until: Nanos,
}

impl Cut {
    pub fn parts(&self, [one, other]: [Node; 2]) -> bool {
        let leads = |from, to| from == self.node && self.peer.is_none_or(|peer| peer == to);
        one != other && (leads(one, other) || leads(other, one))
    }
}

#[derive(Default)]
pub struct Cuts(pub Vec<Cut>);

impl Cuts {
    pub fn drops(&self, ends: [Node; 2], len: usize, now: Nanos) -> bool {
        let passes = |cut: &Cut| matches!(cut.severity, Severity::Longer(most) if len <= most);
        self.between(ends, now).any(|cut| !passes(cut))
    }

    /// If TCP does not pass now, returns until when.
    pub fn blocks_tcp(&self, ends: [Node; 2], now: Nanos) -> Option<Nanos> {
        let cuts = self.between(ends, now).filter(|cut| cut.severity == Severity::Everything);
        cuts.map(|cut| cut.until).max()
    }

    fn between(&self, ends: [Node; 2], now: Nanos) -> impl Iterator<Item = &Cut> {
        self.0.iter().filter(move |cut| now < cut.until && cut.parts(ends))
    }
}
