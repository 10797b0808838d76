//! What becomes of a refusal: its line in the log, and its part in a diagnosis.

use std::{
    collections::VecDeque,
    net::IpAddr,
    time::{Duration, Instant},
};

use swml_switch::Nanos;

use crate::Role;

/// A worker that was sent away, and that its job may now be waiting for.
#[derive(Clone, Debug)]
pub struct Refused {
    pub time: Nanos,
    pub role: Role,
    pub peer: IpAddr,
    pub text: String,
}

/// Logs refusals, but not so many that a peer could fill the disk.
#[derive(Default)]
pub(crate) struct RefusalLog {
    /// When the current second began, and how many refusals it has had.
    second: Option<(Instant, u32)>,
    /// The latest refusal of each role, the newest first.
    pub recent: VecDeque<Refused>,
}

impl RefusalLog {
    const PER_SECOND: u32 = 20;
    const REMEMBERED: usize = 256;

    pub fn remember(&mut self, refused: Refused) {
        self.forget(&refused.role);
        self.recent.truncate(Self::REMEMBERED - 1);
        self.recent.push_front(refused);
    }

    pub fn forget(&mut self, role: &Role) {
        self.recent.retain(|earlier| earlier.role != *role);
    }

    pub fn log(&mut self, peer: IpAddr, text: &str) {
        let current = self.second.filter(|(began, _)| began.elapsed() < Duration::from_secs(1));
        let (began, count) = current.unwrap_or((Instant::now(), 0));
        self.second = Some((began, count + 1));
        if count < Self::PER_SECOND {
            tracing::warn!(peer = %peer.to_canonical(), "refused: {text}");
        }
    }
}
