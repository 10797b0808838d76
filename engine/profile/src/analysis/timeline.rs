//! The single calls and rounds that are kept for drawing.

use crate::kind::Kind;
use crate::sample::Nanos;

#[derive(Debug)]
pub struct Timeline {
    pub calls: Vec<CallSpan>,
    pub rounds: Vec<RoundSpan>,
}

#[derive(Debug)]
pub struct CallSpan {
    pub number: u64,
    pub kind: Kind,
    /// When each rank's first packet came.
    pub starts: Vec<Nanos>,
    pub end: Nanos,
    pub bytes: u64,
}

impl CallSpan {
    pub fn start(&self) -> Nanos {
        self.starts.iter().copied().min().unwrap_or(self.end)
    }

    /// When every rank had begun the call.
    pub fn all_started(&self) -> Nanos {
        self.starts.iter().copied().max().unwrap_or(self.end)
    }
}

#[derive(Debug)]
pub struct RoundSpan {
    pub slot: u16,
    /// When each rank's packet came.
    pub arrivals: Vec<Nanos>,
}
