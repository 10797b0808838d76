//! What the ranks' splits must have in common, and whether they have moved.

use super::rank::{Ending, Process};

/// Panics unless the ranks of each launch went through the same splits in an epoch, as far as each got.
pub fn check(processes: &[Process<'_>]) {
    let senders = || processes.iter().filter(|process| !process.is_follower());
    for process @ Process { launch, spec, rank, splits, ending, .. } in senders() {
        let peers =
            senders().filter(|peer| (peer.launch, peer.epoch()) == (*launch, process.epoch()));
        let longest = &peers.max_by_key(|peer| peer.splits.len()).unwrap().splits;
        let may_be_behind = spec.trouble.is_some()
            || process.epoch() > 0
            || !matches!(ending, Some(Ending::Finished));
        let is_same = if may_be_behind { longest.starts_with(splits) } else { longest == splits };
        assert!(is_same, "rank {rank} held {splits:?}, and another {longest:?}");
    }
}

/// Whether a share has gained or lost a tenth of each call since the first measurement.
pub fn has_moved(process: &Process<'_>) -> bool {
    let [_, measured, later @ ..] = &process.splits[..] else { return false };
    later.iter().any(|split| split.iter().zip(measured).any(|(new, old)| (new - old).abs() > 0.1))
}
