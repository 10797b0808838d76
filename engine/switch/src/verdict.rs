//! What can become of a frame. Counters, traces and metrics all take their names from this list.

use std::ops::{AddAssign, Index};

use swml_wire::Malformed;

macro_rules! verdicts {
    ($($(#[doc = $help:literal])+ $variant:ident = $name:literal,)+) => {
        /// What became of a frame. Everything from [`Verdict::NotForUs`] on is a drop.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[repr(u8)]
        pub enum Verdict {
            $($(#[doc = $help])+ $variant,)+
        }

        impl Verdict {
            pub const ALL: &[Self] = &[$(Self::$variant,)+];

            /// The name in counters, traces and metrics.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)+ }
            }

            /// A line of explanation.
            pub fn help(self) -> &'static str {
                match self { $(Self::$variant => concat!($($help),+).trim_start(),)+ }
            }
        }
    };
}

verdicts! {
    /// Summed into a slot that still waits for other ranks.
    Added = "added",
    /// Summed as the last contribution; the result went to every rank.
    Completed = "completed",
    /// A retransmission to a slot that still waits for other ranks.
    Repeated = "repeated",
    /// A retransmission, answered from the shadow copy.
    Resent = "resent",
    /// Passed to the core that owns its slot, which gives it a verdict of its own.
    HandedOff = "handed_off",
    /// A rank's question about packets that have no result yet, answered.
    Queried = "queried",
    /// A joining rank's test of its path, echoed, or a first request, answered with a ticket.
    Probed = "probed",
    /// An ARP request for the switch's address, answered.
    ArpAnswered = "arp_answered",
    /// A ping of the switch's address, answered.
    PingAnswered = "ping_answered",
    /// Passed to the Connection Manager.
    ToConnectionManager = "to_connection_manager",
    /// A NIC's congestion notification packet (CNP): replies were marked on their way to it.
    CongestionNotification = "congestion_notification",
    /// Switched to the port of its destination MAC.
    Forwarded = "forwarded",
    /// Switched to all other ports, since its destination is unknown or a group.
    Flooded = "flooded",

    /// Neither for the switch nor for anything behind another port.
    NotForUs = "not_for_us",
    /// Sent to the switch's IP but another MAC. Give the worker the switch's MAC, or flush its
    /// ARP cache.
    WrongMac = "wrong_mac",
    /// Shorter than its headers say.
    Truncated = "truncated",
    /// Has IPv4 options, which the switch does not take.
    IpOptions = "ip_options",
    /// An IPv4 fragment: the worker's packets exceed an MTU on the path. Raise the MTU or use a
    /// smaller payload.
    Fragment = "fragment",
    /// Sent to the switch's IP, but not SwitchML (UDP 48864 to 48879), RoCE (UDP 4791) or a ping.
    UnknownService = "unknown_service",
    /// From an address that no job has registered for this transport. The job may have been
    /// replaced, reset or expired, or NAT may be changing a worker's address.
    UnknownWorker = "unknown_worker",
    /// Its payload is not the job's size. Give every rank the packet size that it registered.
    WrongSize = "wrong_size",
    /// Its key is that of no job here. The job has ended, or was on an earlier daemon.
    UnknownJob = "unknown_job",
    /// It fails the native protocol's check: a link, a NIC or a router has damaged it.
    BadChecksum = "bad_checksum",
    /// It is intact, but asks for a slot, a round or an operation that its job does not have.
    BadHeader = "bad_header",
    /// Another rank is in a different call. All ranks must make the same calls in the same order,
    /// with the same type, operator and length.
    CallMismatch = "call_mismatch",
    /// A duplicate that arrived after newer packets: the network reorders frames. If workers of
    /// your own use their packets' numbers again, start the daemon with --no-reorder-safe.
    LateDuplicate = "late_duplicate",
    /// A retransmission that came within --resend-holdoff of the result.
    HeldOff = "held_off",
    /// Its ICRC is wrong: the frame was damaged, or its sender computes none (see
    /// --no-icrc-check).
    BadIcrc = "bad_icrc",
    /// Its RoCE partition key is not the job's, which is 0xFFFF unless it asked for its own. A
    /// worker of an earlier launch may still be sending.
    WrongPartition = "wrong_partition",
    /// RoCE, but not an RDMA WRITE on an unreliable connection.
    UnsupportedOpcode = "unsupported_opcode",
    /// Sent to a queue pair that the switch did not give this sender, or that has been closed.
    UnknownQueuePair = "unknown_queue_pair",
    /// An earlier packet of its RDMA message was lost. The worker must send the message again.
    SequenceViolation = "sequence_violation",
    /// Its slot is outside its queue pair's range. Check the rkey and the message size.
    SlotOutOfRange = "slot_out_of_range",
    /// Other ranks sent this slot as another part of a message: their messages differ in length.
    MessageMismatch = "message_mismatch",
    /// The Connection Manager's queue was full. The sender will try again.
    ConnectionManagerBusy = "connection_manager_busy",
    /// Dropped on arrival by `swml set loss`.
    SimulatedLoss = "simulated_loss",
    /// Sent by a stale timer of a stock UDP worker, for a call that it has left or to another
    /// packet's slot. Set `timeout = 1000000000` in its switchml.cfg.
    StaleTimer = "stale_timer",
}

impl Verdict {
    pub fn is_drop(self) -> bool {
        self >= Self::NotForUs
    }

    /// Whether the frame was a worker's packet that reached its slot, or is on its way there.
    #[inline(always)]
    pub fn is_contribution(self) -> bool {
        matches!(
            self,
            Self::Added | Self::Completed | Self::Repeated | Self::Resent | Self::HandedOff
        )
    }

    /// Whether the frame was a worker's packet that had been summed before.
    pub fn is_retransmission(self) -> bool {
        matches!(self, Self::Repeated | Self::Resent | Self::HeldOff)
    }
}

impl From<Malformed> for Verdict {
    fn from(malformed: Malformed) -> Self {
        match malformed {
            Malformed::Truncated => Self::Truncated,
            Malformed::IpOptions => Self::IpOptions,
            Malformed::Fragment => Self::Fragment,
            Malformed::OtherProtocol => Self::UnknownService,
        }
    }
}

/// A count for each verdict.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Verdicts([u64; Verdict::ALL.len()]);

impl Default for Verdicts {
    fn default() -> Self {
        Self([0; _])
    }
}

impl Verdicts {
    #[inline(always)]
    pub fn count(&mut self, verdict: Verdict) {
        self.0[verdict as usize] += 1;
    }

    #[inline(always)]
    pub(crate) fn add(&mut self, verdict: Verdict, count: usize) {
        self.0[verdict as usize] += count as u64;
    }

    /// Takes one count back, unless the counts have been reset since.
    pub(crate) fn revoke(&mut self, verdict: Verdict) {
        self.0[verdict as usize] = self.0[verdict as usize].saturating_sub(1);
    }

    pub fn iter(&self) -> impl Iterator<Item = (Verdict, u64)> {
        Verdict::ALL.iter().copied().zip(self.0)
    }

    /// The sum over the verdicts that `wanted` picks.
    pub fn total(&self, wanted: impl Fn(Verdict) -> bool) -> u64 {
        self.iter().filter(|&(verdict, _)| wanted(verdict)).map(|(_, count)| count).sum()
    }
}

impl Index<Verdict> for Verdicts {
    type Output = u64;

    fn index(&self, verdict: Verdict) -> &u64 {
        &self.0[verdict as usize]
    }
}

impl AddAssign<&Self> for Verdicts {
    fn add_assign(&mut self, other: &Self) {
        self.0.iter_mut().zip(other.0).for_each(|(count, more)| *count += more);
    }
}
