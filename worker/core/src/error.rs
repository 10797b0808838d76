use std::{io, net::SocketAddr, sync::Arc, time::Duration};

/// Why a worker could not join, or could not finish a call. Each message names a fix.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The options, or the buffers, cannot work with this host and daemon.
    #[error("{0}")]
    Invalid(String),

    /// No controller answered, or the connection to it broke.
    #[error(
        "no answer from the controller at {address} ({reason}): check the address, and that \
         `swml serve` is running there, or rank 0 if no daemon is named"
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

    /// The job is larger than any can be. All of its ranks get this error.
    #[error("the job cannot form: {0}")]
    OverLimit(String),

    /// Not every rank joined in time.
    #[error(
        "not all {workers} ranks joined within {waited:?}: start every rank with the same \
         controller, job name, worker count and version; with a daemon, `swml show waiting` says \
         which are missing{}",
        after_full_stop(diagnosis)
    )]
    RanksMissing {
        /// The number of ranks in the job.
        workers: usize,
        /// How long this rank waited for the others.
        waited: Duration,
        /// What this rank and its daemons know of the cause. It may be empty.
        diagnosis: String,
    },

    /// A call made no progress in time.
    #[error(
        "no result for {waited:?}: a rank has stopped or is in another call, frames are being \
         dropped, or the job was reset; with a daemon, `swml show waiting` says which{}",
        after_full_stop(diagnosis)
    )]
    Stalled {
        /// How long the call went without a result.
        waited: Duration,
        /// What this rank and its daemons know of the cause. It may be empty.
        diagnosis: String,
    },

    /// A daemon of the job has ended.
    #[error(
        "the daemon has stopped, as nothing listens at {address} any more: start `swml serve` \
         and join again"
    )]
    SwitchStopped {
        /// Where its controller listened.
        address: SocketAddr,
    },

    /// The ranks differ in the call, type, operator or length, or have made different numbers of calls.
    #[error(
        "the ranks are not in the same call: all must make the same calls in the same order, \
         with the same operator, type, length and wire format"
    )]
    Mismatch,

    /// Another rank left the job before it had made this call.
    #[error("rank {rank} at {address} has left the job, as {}; start all ranks again", reason.trim_end_matches('.'))]
    #[non_exhaustive]
    RankLeft {
        /// The first rank to leave.
        rank: usize,
        /// Its IP address, as the daemon saw it.
        address: String,
        /// Whether it finished, failed or died.
        reason: String,
        /// Whether it failed with [`Error::Mismatch`].
        is_mismatch: bool,
    },

    /// The daemon or the launcher ended the job for all of its ranks, for the reason given here.
    #[error("{0}")]
    JobEnded(String),

    /// The controller answers, but packets do not get to the daemon or do not come back.
    #[error("the data path is blocked: {0}")]
    PathBlocked(String),

    /// The worker was cancelled, or has left its job.
    #[error("the worker's calls were cancelled")]
    Cancelled,

    /// An earlier call of this worker failed.
    #[error("an earlier call failed, so this worker is out of step: join again on every rank")]
    Poisoned,

    /// The library has panicked.
    #[error("swml has a bug: please report the panic that it printed on standard error")]
    Bug,

    /// A system call failed.
    #[error("cannot {action}: {cause}")]
    Io {
        /// What the worker was trying to do.
        action: String,
        /// The system's error.
        cause: Arc<io::Error>,
    },
}

impl Error {
    pub(crate) fn stalled(waited: Duration) -> Self {
        Self::Stalled { waited, diagnosis: String::new() }
    }

    /// Only a timeout does not explain itself.
    pub(crate) fn diagnosis(&mut self) -> Option<&mut String> {
        match self {
            Self::Stalled { diagnosis, .. } | Self::RanksMissing { diagnosis, .. } => {
                Some(diagnosis)
            }
            _ => None,
        }
    }
}

fn after_full_stop(text: &str) -> String {
    if text.is_empty() { String::new() } else { format!(". {}", text.trim_start()) }
}

/// Returns a function for `map_err` that says what was being done when a system call failed.
pub fn failed_to<E: Into<io::Error>>(action: &str) -> impl FnOnce(E) -> Error {
    move |cause| Error::Io { action: action.into(), cause: Arc::new(cause.into()) }
}

/// Makes a peer's text safe for a terminal.
pub fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}
