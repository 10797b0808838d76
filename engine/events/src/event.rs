//! The events. Their names and fields are released as JSON keys and to plugins.

use std::{net::Ipv4Addr, time::SystemTime};

use serde::{Deserialize, Serialize, Serializer};

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event {
    PortData(Reading<PortData>),
    PortErrors(Reading<PortErrors>),
    PortWait(Reading<PortWait>),
    Trap(Trap),
    /// Every port is ready.
    FabricUp {
        ports: usize,
    },
}

/// How much a port's counters have risen since the reading before.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Reading<T> {
    pub port: String,
    pub interval_ns: u64,
    #[serde(flatten)]
    pub change: T,
}

/// Declares a group of counters that only rise.
macro_rules! counters {
    ($(#[$doc:meta])* $name:ident { $($(#[$field_doc:meta])* $field:ident),* $(,)? }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
        pub struct $name {
            $($(#[$field_doc])* pub $field: u64),*
        }

        impl $name {
            /// Raises these counts to `totals`, and returns by how much.
            pub fn catch_up(&mut self, totals: &Self) -> Self {
                let change = Self { $($field: totals.$field.saturating_sub(self.$field)),* };
                $(self.$field += change.$field;)*
                change
            }

            pub fn named(&self) -> Vec<(&'static str, u64)> {
                vec![$((stringify!($field), self.$field)),*]
            }
        }
    };
}

counters! {
    /// Multicast includes broadcast.
    PortData {
        rx_packets,
        tx_packets,
        rx_bytes,
        tx_bytes,
        rx_unicast,
        tx_unicast,
        rx_multicast,
        tx_multicast,
    }
}

counters! {
    PortErrors {
        /// Frames that were damaged, or too long for the link or the buffers.
        rx_errors,
        icrc_errors,
        /// Frames that were read and then dropped, for any reason.
        rx_discards,
        /// Frames that could not be sent.
        tx_discards,
        /// Frames lost because a receive ring was full.
        rx_overruns,
        link_downs,
    }
}

counters! {
    PortWait {
        /// Time that poll cores spent waiting for room to transmit.
        tx_wait_ns,
    }
}

/// Something that happened. A job is named by its controller port.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "trap", rename_all = "snake_case")]
pub enum Trap {
    LinkUp { port: String },
    LinkDown { port: String, vanished: bool },
    WorkerJoined { job: u16, rank: usize, ip: Ipv4Addr },
    WorkerLeft { job: u16, rank: usize, ip: Ipv4Addr },
    JobReplaced { job: u16 },
    JobStalled { job: u16, missing_ranks: Vec<usize>, cause: String },
}

/// An event as sinks get it.
#[derive(Debug, Serialize)]
pub(crate) struct Record {
    #[serde(serialize_with = "rfc3339")]
    pub time: SystemTime,
    /// The sequence counts up from 0, so that a gap shows a reader what it lost.
    pub sequence: u64,
    #[serde(flatten)]
    pub event: Event,
}

fn rfc3339<S: Serializer>(time: &SystemTime, out: S) -> Result<S::Ok, S::Error> {
    out.collect_str(&humantime::format_rfc3339_micros(*time))
}
