use std::ops::AddAssign;

use swml_switch::{Nanos, Verdict};

macro_rules! summable {
    ($(#[$doc:meta])* $name:ident { $($(#[$field_doc:meta])* $field:ident,)+ }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub struct $name {
            $($(#[$field_doc])* pub $field: u64,)+
        }

        impl AddAssign<&Self> for $name {
            fn add_assign(&mut self, other: &Self) {
                $(self.$field += other.$field;)+
            }
        }
    };
}

summable! {
    /// What a core saw on a port. Multicast includes broadcast.
    PortCounters {
        rx_packets,
        rx_bytes,
        rx_multicast,
        /// Frames whose verdict was a drop.
        rx_discards,
        rx_icrc_errors,
        tx_packets,
        tx_bytes,
        tx_multicast,
        /// Dropped because the port had no room for too long.
        tx_blocked,
        /// Dropped because the link was down.
        tx_link_down,
        /// Dropped because they exceed the port's MTU.
        tx_too_long,
        /// Dropped by simulated loss.
        tx_simulated_loss,
        /// Nanoseconds spent waiting for room.
        tx_wait,
    }
}

impl PortCounters {
    /// For a received frame that reached no slot. Those that did are all unicast and kept.
    #[cold]
    pub(crate) fn count_unsummed(&mut self, frame: &[u8], verdict: Verdict) {
        self.rx_multicast += frame.first().map_or(0, |byte| u64::from(byte & 1));
        self.rx_discards += u64::from(verdict.is_drop());
        self.rx_icrc_errors += u64::from(verdict == Verdict::BadIcrc);
    }

    #[inline(always)]
    pub(crate) fn count_sent(&mut self, len: usize) {
        self.tx_packets += 1;
        self.tx_bytes += len as u64;
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CoreCounters {
    /// Taken from ports.
    pub packets: u64,
    /// Taken from other cores.
    pub handed_in: u64,
    /// Rounds that read no port because another core was behind.
    pub handoff_stalls: u64,
    /// Rounds that found frames, and the time that they took.
    pub bursts: u64,
    pub busy: Nanos,
    pub asleep: Nanos,
}
