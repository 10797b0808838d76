//! How each process may end, given what befell its launch.

use swml_membership::BROKEN_STREAM;
use swml_switch::Nanos;
use swml_wire::native::Block;
use swml_worker_core::{Error, native::Failure};

use super::{
    rank::{CALL_TIMEOUT, Ending, Process},
    scenario::{Scenario, Start, Trouble},
    switch::peer_of,
    workload::{Workload, as_sent},
};

/// Panics unless every process has finished, or failed for the reason that it should give.
pub fn check(scenario: &Scenario, processes: &[Process<'_>], workloads: &[Workload]) {
    // Launches of one name that start together claim each rank twice.
    let has_collision = matches!(
        &scenario.launches[..],
        [first, second] if second.start == Start::Together && second.name == first.name
    );
    for (id, process) in processes.iter().enumerate() {
        let is_prompt = |time| time - process.started < CALL_TIMEOUT.as_nanos() as Nanos;
        assert!(
            process.exited.is_some_and(is_prompt),
            "process {id} hung:\n{}",
            describe(processes)
        );
        let trouble =
            if has_collision { Some(Trouble::IsClaimedTwice) } else { process.spec.trouble };
        let is_expected = match (trouble, process.ending.as_ref().expect("it has exited")) {
            (Some(Trouble::IsClaimedTwice), Ending::Failed(error)) => names_twins(error, processes),
            (Some(Trouble::IsClaimedTwice | Trouble::IsRefusedIn(_)), Ending::Finished) => false,
            // Each result has been checked, so a process that lacks another's call cannot finish.
            (_, Ending::Finished | Ending::Killed) => true,
            (None, Ending::Failed(_)) => false,
            (Some(trouble), Ending::Failed(error)) => {
                is_explained(error, trouble, process, scenario, &workloads[process.launch])
            }
        };
        assert!(is_expected, "process {id} ended wrongly:\n{}", describe(processes));
    }
}

fn names_twins(error: &Error, processes: &[Process<'_>]) -> bool {
    let (Error::Refused(why) | Error::JobEnded(why)) = error else {
        return matches!(error, Error::RanksMissing { .. });
    };
    let claimants = (0..processes.len()).filter(|&id| why.contains(&peer_of(id).to_string()));
    let ranks: Vec<_> = claimants.map(|id| processes[id].rank).collect();
    matches!(ranks[..], [one, other] if one == other)
}

fn is_explained(
    error: &Error,
    trouble: Trouble,
    process: &Process<'_>,
    scenario: &Scenario,
    workload: &Workload,
) -> bool {
    let (launch, finished) = (process.spec, process.program.finishes.len());
    let lost_peer = if let Error::RankLeft { rank, .. } = *error { Some(rank) } else { None };
    let has_lost_victim = lost_peer == Some(launch.victim);
    // A rank that fails takes its share with it, and so the last results of the others.
    let has_got_to = |call| finished == call || (launch.embeds && finished < call);
    let has_only_rank_0 =
        (scenario.daemons == 0 || scenario.has_rendezvous) && process.agreement.is_none();
    match (trouble, error) {
        // Rank 0 closes the meeting point when it gives up.
        (Trouble::Crashes, Error::Unreachable { .. } | Error::RankLeft { rank: 0, .. })
            if has_only_rank_0 =>
        {
            true
        }
        (Trouble::Crashes, Error::RanksMissing { .. }) => true,
        (Trouble::Crashes, Error::Refused(why)) => why.contains("formed another job"),
        (Trouble::Crashes | Trouble::Cancels, _) => has_lost_victim,
        (Trouble::DiesLingering, Error::RankLeft { reason, .. }) => {
            has_lost_victim && reason == BROKEN_STREAM
        }
        (Trouble::FinishesEarly, _) => {
            has_lost_victim && has_got_to(workload.inputs[launch.victim].len())
        }
        (Trouble::IsRefusedIn(call), _) if process.suffers().is_some() => {
            matches!(error, Error::Invalid(_)) && finished == call
        }
        (Trouble::IsRefusedIn(call), _) => has_lost_victim && has_got_to(call),
        (Trouble::Disagrees, Error::Mismatch) => is_true_mismatch(process, workload),
        (Trouble::Disagrees, _) => lost_peer.is_some(),
        _ => false,
    }
}

fn is_true_mismatch(process: &Process<'_>, workload: &Workload) -> bool {
    let agreement = process.agreement.as_ref().expect("it has made calls");
    let is_made_by = |rank: usize, block: Block| {
        let call = workload.inputs[rank].get(block.call as usize);
        // A report has the top bit set, and may meet any call when calls overlap.
        block.call >> 31 == 1 || call.is_some_and(|call| as_sent(call.operation) == block.operation)
    };
    let is_true = |failure: &Failure| match *failure {
        Failure::Mismatch { ours, rank, theirs } => {
            let rank = *agreement.leaders.get(usize::from(rank)).unwrap_or(&rank.into());
            ours != theirs && is_made_by(process.rank, ours) && is_made_by(rank as usize, theirs)
        }
        Failure::Diverged => true,
        Failure::Abandoned => false,
    };
    let mut found = process.failures.iter().filter(|it| **it != Failure::Abandoned).peekable();
    // Within a host, a mismatch is found or passed on with no exchange.
    (found.peek().is_some() || agreement.local_ranks.len() > 1) && found.all(is_true)
}

fn describe(processes: &[Process<'_>]) -> String {
    let line = |(id, process): (_, &Process)| {
        let Process { launch, rank, program, ending, failures, exited, .. } = process;
        let calls = program.finishes.len();
        format!(
            "{id}: launch {launch}, rank {rank}, {calls} calls, {ending:?}, {failures:?}, exited at {exited:?}\n"
        )
    };
    processes.iter().enumerate().map(line).collect()
}
