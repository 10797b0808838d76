use std::{io, net::SocketAddr, time::Duration};

/// Why a worker could not join, or could not finish a call. Each message names a fix.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The options, or the slice, cannot work with this host and switch.
    #[error("{0}")]
    Invalid(String),

    #[error(
        "no answer from the controller at {address} ({reason}): check the address, and that \
         `swml serve` is running"
    )]
    Unreachable { address: SocketAddr, reason: String },

    /// The controller's own words.
    #[error("the controller refused this worker: {0}")]
    Refused(String),

    #[error(
        "not all {workers} ranks joined within {waited:?}: start every rank with the same \
         controller and worker count, or ask `swml show waiting` which are missing"
    )]
    RanksMissing { workers: usize, waited: Duration },

    #[error(
        "no result from the switch for {waited:?}: a rank has stopped or is in another call, \
         frames are being dropped, or the job was reset; `swml show waiting` says which"
    )]
    Stalled { waited: Duration },

    #[error(
        "the switch has stopped, as nothing listens at {address} any more: start `swml serve` \
         and join again"
    )]
    SwitchStopped { address: SocketAddr },

    #[error(
        "the ranks are not in the same call: all must make the same calls in the same order, \
         with slices of the same type and length"
    )]
    Mismatch,

    #[error("an earlier call failed, so this worker is out of step: join again on every rank")]
    Poisoned,

    #[error("cannot {action}: {cause}")]
    Io { action: String, cause: io::Error },
}

/// For `map_err`: says what was being done when a system call failed.
pub(crate) fn failed_to<E: Into<io::Error>>(action: &str) -> impl FnOnce(E) -> Error {
    move |cause| Error::Io { action: action.into(), cause: cause.into() }
}
