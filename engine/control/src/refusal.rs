use std::{
    net::IpAddr,
    time::{Duration, Instant},
};

/// Why a call is turned down. A stock worker prints the text and exits, so it says what to change.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text}")]
pub(crate) struct Refusal {
    pub kind: Kind,
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Forbidden,
    /// The request is wrong in itself, or disagrees with the job.
    Invalid,
    /// The request could be right for a switch that is set up otherwise, or at another time.
    Unsuitable,
    /// Somebody else has the rank or the address.
    Taken,
    Exhausted,
}

/// Returns a [`Refusal`] of this kind and text unless the condition holds.
macro_rules! require {
    ($condition:expr, $kind:ident, $($text:tt)+) => {
        if !$condition {
            return Err($crate::refusal::refusal!($kind, $($text)+));
        }
    };
}

macro_rules! refusal {
    ($kind:ident, $($text:tt)+) => {
        $crate::refusal::Refusal { kind: $crate::refusal::Kind::$kind, text: format!($($text)+) }
    };
}

pub(crate) use {refusal, require};

impl From<Refusal> for tonic::Status {
    fn from(Refusal { kind, text }: Refusal) -> Self {
        match kind {
            Kind::Forbidden => Self::permission_denied(text),
            Kind::Invalid => Self::invalid_argument(text),
            Kind::Unsuitable => Self::failed_precondition(text),
            Kind::Taken => Self::already_exists(text),
            Kind::Exhausted => Self::resource_exhausted(text),
        }
    }
}

impl From<Refusal> for swml_cm::Refusal {
    fn from(Refusal { kind, text }: Refusal) -> Self {
        use swml_cm::RefusalKind;
        let kind = match kind {
            Kind::Forbidden => RefusalKind::Forbidden,
            Kind::Invalid | Kind::Unsuitable | Kind::Taken => RefusalKind::Invalid,
            Kind::Exhausted => RefusalKind::Full,
        };
        Self::new(kind, text)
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
