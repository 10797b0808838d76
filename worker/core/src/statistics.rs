/// Totals since the worker joined.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Statistics {
    /// Packets sent, retransmissions included.
    pub packets_sent: u64,
    /// Packets that were sent again because no result had come in time.
    pub retransmissions: u64,
    /// Packets from the switch that were duplicates, late or damaged.
    pub ignored_replies: u64,
    /// Short packets that asked the switch whether others had been lost. They are not in `packets_sent`.
    pub queries: u64,
}

impl Statistics {
    pub(crate) fn plus(self, other: Self) -> Self {
        Self {
            packets_sent: self.packets_sent + other.packets_sent,
            retransmissions: self.retransmissions + other.retransmissions,
            ignored_replies: self.ignored_replies + other.ignored_replies,
            queries: self.queries + other.queries,
        }
    }
}
