use std::{io, net::SocketAddr, time::Duration};

/// Why a worker could not join, or could not finish a call. Each message names a fix.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The options, or the slice, cannot work with this host and switch.
    #[error("{0}")]
    Invalid(String),

    /// No controller answered, or the connection to it broke.
    #[error(
        "no answer from the controller at {address} ({reason}): check the address, and that \
         `swml serve` is running"
    )]
    Unreachable {
        /// Where the controller was expected.
        address: SocketAddr,
        /// What happened to the connection.
        reason: String,
    },

    /// The controller refused this rank, for the reason that it gives here.
    #[error("the controller refused this worker: {0}")]
    Refused(String),

    /// Not every rank joined within [`Options::timeout`](crate::Options::timeout).
    #[error(
        "not all {workers} ranks joined within {waited:?}: start every rank with the same \
         controller and worker count, or ask `swml show waiting` which are missing"
    )]
    RanksMissing {
        /// The number of ranks in the job.
        workers: usize,
        /// How long this rank waited for the others.
        waited: Duration,
    },

    /// A call got no result within [`Options::timeout`](crate::Options::timeout).
    #[error(
        "no result from the switch for {waited:?}: a rank has stopped or is in another call, \
         frames are being dropped, or the job was reset; `swml show waiting` says which"
    )]
    Stalled {
        /// How long the call went without a result.
        waited: Duration,
    },

    /// The daemon ended during a call.
    #[error(
        "the switch has stopped, as nothing listens at {address} any more: start `swml serve` \
         and join again"
    )]
    SwitchStopped {
        /// Where its controller listened.
        address: SocketAddr,
    },

    /// The ranks passed different types or lengths, or have made different numbers of calls.
    #[error(
        "the ranks are not in the same call: all must make the same calls in the same order, \
         with slices of the same type and length"
    )]
    Mismatch,

    /// An earlier call of this worker failed.
    #[error("an earlier call failed, so this worker is out of step: join again on every rank")]
    Poisoned,

    /// A system call failed.
    #[error("cannot {action}: {cause}")]
    Io {
        /// What the worker was trying to do.
        action: String,
        /// The system's error.
        cause: io::Error,
    },
}

/// Returns a function for `map_err` that says what was being done when a system call failed.
pub(crate) fn failed_to<E: Into<io::Error>>(action: &str) -> impl FnOnce(E) -> Error {
    move |cause| Error::Io { action: action.into(), cause: cause.into() }
}
