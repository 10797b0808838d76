//! How each process may end, given what befell its launch.

use swml_wire::native::Block;
use swml_worker::protocol::native::Failure;

use super::{
    calls::Calls,
    process::{Ending, Process},
    scenario::{Scenario, Start, Trouble},
    switch::peer_of,
};

/// Panics unless every process has finished, or failed for the reason that it should give.
pub fn check(scenario: &Scenario, processes: &[Process<'_>], calls: &[Calls]) {
    // Launches of one name that start together claim each rank twice.
    let has_collision = matches!(
        &scenario.launches[..],
        [first, second] if second.start == Start::Together && second.name == first.name
    );
    for (id, process) in processes.iter().enumerate() {
        let (launch, calls) = (process.spec(), &calls[process.launch]);
        let trouble = if has_collision { Some(Trouble::IsClaimedTwice) } else { launch.trouble };
        let ending = process.ending.as_ref().expect("a process waits for ever");
        // A share that has gone with its host says nothing, and so only the grace ends the call.
        let has_lost_peer = *ending == Ending::Failed(Failure::Abandoned)
            || (launch.embeds && *ending == Ending::OutOfGrace);
        let is_expected = match (trouble, ending) {
            (Some(Trouble::IsClaimedTwice), Ending::Dismissed(why)) => {
                let claimants =
                    (0..processes.len()).filter(|&id| why.contains(&peer_of(id).to_string()));
                let ranks: Vec<_> = claimants.map(|id| processes[id].rank).collect();
                matches!(ranks[..], [one, other] if one == other)
            }
            (Some(Trouble::IsClaimedTwice), ending) => *ending == Ending::RanksMissing,
            (_, Ending::Finished) => true,
            (Some(Trouble::Crashes | Trouble::RestartsInSetUp), Ending::Killed) => true,
            (Some(Trouble::Crashes | Trouble::LosesDaemon), Ending::RanksMissing) => true,
            (Some(Trouble::LosesDaemon), Ending::DaemonStopped) => true,
            // A rank may never have reached that daemon, or hear sooner from another.
            (Some(Trouble::LosesDaemon), _) => has_lost_peer && scenario.daemons > 1,
            (Some(Trouble::Crashes), Ending::MixedLaunches) => true,
            (Some(Trouble::Crashes), _) => has_lost_peer && process.departed == Some(launch.victim),
            (Some(Trouble::Disagrees), Ending::Failed(Failure::LengthsDiffer)) => {
                launch.large_calls > 0.0
            }
            (Some(Trouble::Disagrees), _) if has_lost_peer => true,
            (
                Some(Trouble::Disagrees),
                &Ending::Failed(Failure::Mismatch { ours, rank, theirs }),
            ) => {
                let is_made_by = |rank: usize, block: Block| {
                    let call = calls.inputs[rank].get(block.call as usize);
                    // A report has the top bit set, and may meet any call when calls overlap.
                    block.call >> 31 == 1
                        || call.is_some_and(|call| call.operation == block.operation)
                };
                ours != theirs && is_made_by(process.rank, ours) && is_made_by(rank.into(), theirs)
            }
            _ => false,
        };
        assert!(is_expected, "process {id} ended wrongly:\n{}", describe(processes));
    }
}

fn describe(processes: &[Process<'_>]) -> String {
    let line = |(id, Process { launch, rank, finishes, departed, ending, .. }): (_, &Process)| {
        let calls = finishes.len();
        format!(
            "{id}: launch {launch}, rank {rank}, {calls} calls, left {departed:?}, {ending:?}\n"
        )
    };
    processes.iter().enumerate().map(line).collect()
}
