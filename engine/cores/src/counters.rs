//! The counters of ports and of cores. [`counters!`] says what an entry means.

use swml_io::DeviceStatus;
use swml_switch::{Published, Verdict, counters};

counters! {
    /// A port's counters. Each core has a copy, and [`PortCounters::complete`] fills in those that
    /// no core counts.
    PortCounters {
        /// Frames received.
        rx_packets: PortData,
        /// Frames sent.
        tx_packets: PortData,
        /// Bytes received.
        rx_bytes: PortData,
        /// Bytes sent.
        tx_bytes: PortData,
        /// Unicast frames received.
        rx_unicast: PortData,
        /// Unicast frames sent.
        tx_unicast: PortData,
        /// Multicast and broadcast frames received.
        rx_multicast: PortData,
        /// Multicast and broadcast frames sent.
        tx_multicast: PortData,

        /// Frames that were damaged, or too long for the link or the buffers.
        rx_errors: PortErrors,
        /// RoCE packets with a wrong ICRC.
        icrc_errors: PortErrors,
        /// Frames that were read and then dropped, for any reason.
        rx_discards: PortErrors,
        /// Frames that could not be sent, for any reason.
        tx_discards: PortErrors,
        /// Frames lost because a receive ring was full.
        rx_overruns: PortErrors,
        /// Times that the link went down. The admin crate's monitor counts them.
        link_downs: PortErrors,

        /// Time that cores waited for room to transmit.
        tx_wait_ns: PortWait,

        /// The port had no room to transmit for too long: its link is paused or too slow.
        tx_blocked: Drop,
        /// Not sent, because the port's link was down.
        tx_link_down: Drop,
        /// Not sent, because it exceeds the port's MTU. Raise that, or use a smaller payload.
        tx_too_long: Drop,
        /// The kernel or the device refused it or dropped it, as a full queue does. Check
        /// `tc -s qdisc` and `ip -s link`.
        tx_error: Drop,
        /// Dropped on its way out by `swml set loss`.
        tx_simulated_loss: Drop,
    }
}

impl PortCounters {
    /// Counts a received frame that reached no slot. Those that did are all unicast and kept.
    #[cold]
    pub(crate) fn count_unsummed(&mut self, frame: &[u8], verdict: Verdict) {
        self.rx_multicast += frame.first().map_or(0, |byte| u64::from(byte & 1));
        self.rx_discards += u64::from(verdict.is_drop());
        self.icrc_errors += u64::from(verdict == Verdict::BadIcrc);
    }

    #[inline(always)]
    pub(crate) fn count_sent(&mut self, len: usize) {
        self.tx_packets += 1;
        self.tx_bytes += len as u64;
    }

    /// Adds to the sum over all cores what only the device knows, and what follows from the rest.
    pub fn complete(mut self, device: &DeviceStatus) -> Self {
        self.rx_errors = device.rx_errors;
        self.rx_overruns = device.rx_overruns;
        self.tx_error = device.tx_errors;
        self.rx_unicast = self.rx_packets - self.rx_multicast;
        self.tx_unicast = self.tx_packets - self.tx_multicast;
        // A drop counts as a discard on the way out if its name says so.
        let drops = self.list().filter(|counter| counter.published == Published::Drop);
        self.tx_discards = drops.filter(|it| it.name.starts_with("tx_")).map(|it| it.value).sum();
        self
    }
}

counters! {
    /// A poll core's counters.
    CoreCounters {
        /// Frames taken from ports.
        packets: Metric,
        /// Turns of the poll loop that found frames.
        bursts: Json,
        /// Frames taken from other cores.
        handed_in: Json,
        /// Turns of the poll loop that read no port, because another core was behind.
        handoff_stalls: Json,
        /// Native packets that waited for their sum in the buffer that they came in.
        held: Json,
        /// Those of them that were copied out after all, mostly because a rank was late.
        parked: Json,
        /// Nanoseconds spent on bursts.
        busy: Indirectly,
        /// Nanoseconds spent asleep.
        asleep: Indirectly,
    }
}
