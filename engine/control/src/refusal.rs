//! What becomes of a refusal: its gRPC status, and its line in the log.

use std::{
    net::IpAddr,
    time::{Duration, Instant},
};

use swml_limits::{Refusal, RefusalKind::*};
use tonic::Status;

pub(crate) fn status_of(Refusal { kind, text }: Refusal) -> Status {
    match kind {
        Forbidden => Status::permission_denied(text),
        Invalid | OverLimit => Status::invalid_argument(text),
        Taken => Status::already_exists(text),
        Full => Status::resource_exhausted(text),
        Unsuitable | PacketSize(_) | NoSuchJob | Transport | Stale | ClassVersion => {
            Status::failed_precondition(text)
        }
    }
}

/// Logs refusals, but not so many that a peer could fill the disk.
#[derive(Default)]
pub(crate) struct RefusalLog {
    /// When the current second began, and how many refusals it has had.
    second: Option<(Instant, u32)>,
}

impl RefusalLog {
    const PER_SECOND: u32 = 20;

    pub fn log(&mut self, peer: IpAddr, text: &str) {
        let current = self.second.filter(|(began, _)| began.elapsed() < Duration::from_secs(1));
        let (began, count) = current.unwrap_or((Instant::now(), 0));
        self.second = Some((began, count + 1));
        if count < Self::PER_SECOND {
            tracing::warn!(peer = %peer.to_canonical(), "refused: {text}");
        }
    }
}
