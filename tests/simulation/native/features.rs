//! Names what a process went through, so that a test can insist that some seed leads to it.

use swml_wire::native::Block;
use swml_worker_core::{
    Error,
    membership::{Agreement, Destination},
    native::{Failure, Thread},
};

use super::{
    rank::{Ending, Process, Resumption},
    scenario::{SECOND, Trouble},
    splits, switch,
    workload::{LARGE_BLOCKS, Workload},
};

pub fn of(process: &Process<'_>, workload: &Workload) -> Vec<String> {
    let Process { spec, program, ending, agreement, machine, .. } = process;
    let is_large = |block: Block| block.operation.blocks(spec.payload) >= LARGE_BLOCKS.start as u64;
    let has_large_mismatch = process.failures.iter().any(|failure| {
        matches!(*failure, Failure::Mismatch { ours, theirs, .. }
            if is_large(ours) && is_large(theirs) && ours.operation.len != theirs.operation.len)
    });
    let has_two_patterns = process.failures.iter().any(|failure| {
        matches!(*failure, Failure::Mismatch { ours, theirs, .. }
            if ours.operation.pattern != theirs.operation.pattern)
    });
    let has_tracks = process.epochs.iter().any(|it| it.agreement.tracks() > 1);
    let job = agreement.as_deref().cloned().unwrap_or_default();
    let has_gap = job.shares.first().is_some_and(|first| first.route.to != switch::ip_of(0));
    let (has_finished, is_killed) =
        (matches!(ending, Some(Ending::Finished)), matches!(ending, Some(Ending::Killed)));
    let has_mismatch = matches!(ending, Some(Ending::Failed(Error::Mismatch)));
    let is_abandoned = matches!(ending, Some(Ending::Failed(Error::RankLeft { .. })));
    let (is_follower, is_victim) = (process.is_follower(), process.suffers().is_some());
    let is_leader = !is_follower && job.local_ranks.len() > 1;
    let has_waited = has_finished
        && !is_victim
        && process.departure.is_some_and(|time| program.finishes.last() > Some(&(time + SECOND)));
    let has_rejoined = has_finished && machine.rejoins > 0;
    let finished =
        || workload.inputs[process.rank][..program.finishes.len()].iter().map(|it| it.operation);
    let thread = Thread { index: 0, count: job.threads.max(1) };
    let has_used_threads =
        job.threads > 1 && finished().any(|call| thread.helpers(call) + 1 == job.threads);
    let has_dependent_call = workload.chain.as_ref().is_some_and(|chain| {
        let mut pairs = chain.calls.windows(2).map(|pair| (pair[0].0[1], pair[1].0[0]));
        program.most_in_flight == spec.calls && pairs.any(|(output, input)| output == input)
    });
    let has_late_refusal = matches!(process.suffers(), Some(Trouble::IsRefusedIn(1..)))
        && program.most_in_flight == spec.calls;
    let counts = Vec::from_iter(process.regroupings.iter().map(|&(threads, _)| threads));
    let has_all_slots = process.epochs.iter().any(|it| it.agreement.has_all_slots);
    let features = [
        ("a split that moved", splits::has_moved(process)),
        ("large calls of two lengths", has_large_mismatch),
        ("calls of two patterns", has_two_patterns),
        ("a second track", has_tracks),
        ("a leader with a second track", has_tracks && is_leader),
        ("a daemon that was left out", has_gap),
        ("a death in set-up", is_killed && program.began().is_none()),
        ("a host of four", job.local_ranks.len() == 4),
        ("a job on one host", is_follower && job.senders == 1),
        ("a job in parts", is_follower && job.senders > 1),
        ("a leader whose split moved", is_leader && splits::has_moved(process)),
        ("a follower that disagreed", is_follower && is_victim && has_mismatch),
        (
            "a leader that was told of a mismatch",
            is_leader && has_mismatch && process.failures.is_empty(),
        ),
        ("a follower that died", is_follower && is_killed),
        ("a leader that died", is_leader && is_killed),
        ("a follower as the victim", is_follower && is_victim),
        ("a leader as the victim", is_leader && is_victim),
        ("an abandoned follower", is_follower && is_abandoned),
        ("an abandoned leader", is_leader && process.failures.contains(&Failure::Abandoned)),
        ("a call on four threads", has_used_threads && job.threads == 4),
        (
            "a call on some of the threads",
            finished().any(|call| (1..thread.count - 1).contains(&thread.helpers(call))),
        ),
        ("a call on a follower's threads", has_used_threads && is_follower),
        ("a follower that waited after a departure", is_follower && has_waited),
        ("a sender that waited after a departure", !is_follower && has_waited),
        ("a sender that regrouped", !is_follower && !counts.is_empty()),
        ("a follower that regrouped", is_follower && !counts.is_empty()),
        ("a regrouping to four threads", counts.contains(&4)),
        ("a regrouping to fewer threads", !counts.is_sorted()),
        ("a regrouping among overlapping calls", !counts.is_empty() && program.most_in_flight > 1),
        ("a regrouping after a rank had given up", process.has_dealt_again),
        (
            "a halt that changed nothing",
            process.epochs.len() > counts.len() + usize::from(has_all_slots),
        ),
        ("several threads that took all slots", has_all_slots && job.threads > 1),
        ("a second attempt", has_rejoined),
        ("over 256 calls in flight", program.most_in_flight > 256),
        ("a call that read an unfinished output", has_dependent_call),
        ("a refusal behind unfinished calls", has_late_refusal),
    ];
    // A ring has four cells for each slot.
    let cells = job.shares.iter().map(|share| 4 * share.room.buffer as u64).sum::<u64>();
    let long_calls = finished().filter(|call| is_follower && call.blocks(job.payload) > 3 * cells);
    let types =
        long_calls.map(|it| format!("a follower whose {:?} went round its rings", it.value_type));
    let names = features.into_iter().filter(|(_, holds)| *holds).map(|(name, _)| name.into());
    names.chain(types).chain(of_epochs(process, &job).map(String::from)).collect()
}

fn of_epochs(process: &Process<'_>, first: &Agreement) -> impl Iterator<Item = &'static str> {
    let Process { epochs, spec, .. } = process;
    let oldest_gap =
        |it: &Resumption| it.agreement.gaps[0].earlier.first().map(|gap| gap.call as usize);
    let agreements: Vec<_> =
        [first].into_iter().chain(epochs.iter().map(|it| &it.agreement)).collect();
    let has_gained = |pair: &[&Agreement]| {
        let is_new = |share: &Destination| pair[0].shares.iter().all(|it| it.id != share.id);
        pair[1].shares.iter().any(|share| !share.is_embedded() && is_new(share))
    };
    let has_redone = |pair: &[Resumption]| {
        oldest_gap(&pair[0]).is_some() && oldest_gap(&pair[0]) == oldest_gap(&pair[1])
    };
    let regroups_after_redo = |pair: &[Resumption]| {
        oldest_gap(&pair[0]).is_some() && pair[0].agreement.threads != pair[1].agreement.threads
    };
    let any = |holds: &dyn Fn(&Resumption) -> bool| epochs.iter().any(holds);
    let features = [
        (
            "a leader that redid blocks",
            first.local_ranks.len() > 1 && any(&|it| oldest_gap(it).is_some()),
        ),
        (
            "a redo of a call that had ended",
            any(&|it| oldest_gap(it).is_some_and(|call| call < it.finished)),
        ),
        ("a redo after the end", any(&|it| oldest_gap(it).is_some() && it.finished == spec.calls)),
        (
            "a redo of a host's own blocks",
            any(&|it| it.agreement.gaps[0].earlier.iter().any(|gap| gap.host.is_some())),
        ),
        (
            "a redo after a second track",
            epochs
                .windows(2)
                .any(|it| it[0].agreement.tracks() > 1 && oldest_gap(&it[1]).is_some()),
        ),
        ("a redo after a redo", epochs.windows(2).any(has_redone)),
        (
            "a redo on several threads",
            any(&|it| it.agreement.gaps.iter().filter(|it| !it.earlier.is_empty()).count() > 1),
        ),
        (
            "a redo after a regrouping",
            first.threads == 1 && any(&|it| it.agreement.threads > 1 && oldest_gap(it).is_some()),
        ),
        ("a regrouping after a redo", epochs.windows(2).any(regroups_after_redo)),
        ("a start without daemons", first.senders > 1 && first.daemons() == 0),
        ("an epoch without daemons", any(&|it| it.agreement.daemons() == 0)),
        ("a daemon that joined", agreements.windows(2).any(has_gained)),
        (
            "an embedded share that was left out",
            any(&|it| it.agreement.shares.len() < it.agreement.daemons() + first.leaders.len()),
        ),
    ];
    features.into_iter().filter_map(|(name, holds)| holds.then_some(name))
}
