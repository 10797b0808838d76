//! The events. Their names and fields are released as JSON keys and to plugins.

use std::{net::IpAddr, time::SystemTime};

use serde::{Serialize, Serializer};

use crate::JobLabel;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event {
    PortData(Reading),
    PortErrors(Reading),
    PortWait(Reading),
    Trap(Trap),
    /// Every port is ready.
    FabricUp {
        ports: usize,
    },
}

/// How much a port's counters have risen since the reading before.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Reading {
    pub port: String,
    pub interval_ns: u64,
    /// Each counter's name and its rise.
    #[serde(flatten, serialize_with = "as_map")]
    pub changes: Vec<(&'static str, u64)>,
}

/// Something that happened.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "trap", rename_all = "snake_case")]
pub enum Trap {
    LinkUp {
        port: String,
    },
    LinkDown {
        port: String,
        vanished: bool,
    },
    WorkerJoined {
        #[serde(flatten)]
        job: JobLabel,
        rank: usize,
        ip: IpAddr,
    },
    WorkerLeft {
        #[serde(flatten)]
        job: JobLabel,
        rank: usize,
        ip: IpAddr,
        reason: String,
    },
    JobReplaced {
        #[serde(flatten)]
        job: JobLabel,
    },
    JobStalled {
        #[serde(flatten)]
        job: JobLabel,
        missing_ranks: Vec<usize>,
        cause: String,
    },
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

fn as_map<S: Serializer>(pairs: &[(&str, u64)], out: S) -> Result<S::Ok, S::Error> {
    out.collect_map(pairs.iter().copied())
}
