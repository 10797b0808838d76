//! Why a worker is turned away. gRPC and the Connection Manager each put this in their own terms.

use swml_wire::PayloadSize;

/// A stock worker prints the text and exits, so it says what to change.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub kind: RefusalKind,
    /// The Connection Manager has room for the first 147 bytes.
    pub text: String,
}

impl Refusal {
    pub fn new(kind: RefusalKind, text: impl Into<String>) -> Self {
        Self { kind, text: text.into() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RefusalKind {
    /// The peer is not allowed in.
    Forbidden,
    /// The request is wrong in itself, or disagrees with the job.
    Invalid,
    /// The request asks for more than any job can have.
    OverLimit,
    /// The request could be right for a switch that is set up otherwise, or at another time.
    Unsuitable,
    /// Somebody else has the rank or the address.
    Taken,
    /// The switch has no room for it now.
    Full,
    /// Packets may be this large at most.
    PacketSize(PayloadSize),
    NoSuchJob,
    /// The queue pair is not of the kind that the switch serves.
    Transport,
    /// The request belongs to a connection that has ended.
    Stale,
    /// The request is in another version of the Connection Manager's protocol.
    ClassVersion,
}

/// Makes a [`Refusal`] from the name of a [`RefusalKind`] and the arguments of `format!`.
#[macro_export]
macro_rules! refusal {
    ($kind:ident $(($value:expr))?, $($text:tt)+) => {
        $crate::Refusal::new($crate::RefusalKind::$kind $(($value))?, format!($($text)+))
    };
}

/// Returns a [`refusal!`] unless the condition holds.
#[macro_export]
macro_rules! require {
    ($condition:expr, $($refusal:tt)+) => {
        if !$condition {
            return Err($crate::refusal!($($refusal)+));
        }
    };
}
