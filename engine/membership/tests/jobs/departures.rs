//! What the others hear of a rank that leaves, dies or falls silent, and when a job ends.

use swml_limits::MAX_NAMED_JOBS;
use swml_membership::Loss;
use swml_proto::{Cause, Claim, Leave, Left, Over, job_news::News, join_step::Step};
use swml_switch::Nanos;

use crate::rig::*;

const RETURN_TIME: Nanos = 500_000_000;

fn linger() -> Step {
    Step::Leave(Leave { lingers: true, calls: Some(5), ..Leave::default() })
}

#[test]
fn the_first_rank_to_leave_is_named_and_the_slots_last_until_the_last() {
    let (mut rig, mut ranks) = Rig::running(3);
    rig.leave(&ranks[2], &"a\n".repeat(1000));
    rig.leave(&ranks[1], "it follows");
    let [left] = &ranks[0].departures()[..] else { panic!("it was not told once") };
    assert_eq!((left.rank, &*left.address), (2, "198.18.0.1"));
    assert!(left.reason.starts_with("it failed: a a ") && left.reason.len() < 1100);
    assert_eq!(rig.cores.jobs.len(), 1);
    rig.leave(&ranks[0], "");
    assert!(rig.cores.jobs.is_empty() && rig.jobs.iter().next().is_none());
}

#[test]
fn the_first_failure_is_news_although_a_rank_has_finished_before() {
    let (mut rig, mut ranks) = Rig::running(5);
    rig.leave(&ranks[1], "");
    rig.leave(&ranks[2], "");
    let leave = Leave { error: "it differs".into(), is_mismatch: true, ..Leave::default() };
    rig.step(&ranks[3], Step::Leave(leave));
    rig.leave(&ranks[4], "it follows");
    let told = ranks[0].departures().into_iter().map(|it| (it.rank, it.cause()));
    assert_eq!(Vec::from_iter(told), [(1, Cause::Finished), (3, Cause::Mismatched)]);
}

#[test]
fn a_rank_that_follows_another_out_is_not_blamed() {
    let (mut rig, mut ranks) = Rig::running(3);
    let first = Left { rank: 2, cause: Cause::Died.into(), ..Left::default() };
    let leave = Leave { error: "2 died".into(), follows: Some(first.clone()), ..Leave::default() };
    rig.step(&ranks[1], Step::Leave(leave));
    assert_eq!(ranks[0].departures(), [first]);
}

#[test]
fn a_closed_stream_is_a_death_after_a_while_and_until_the_rank_is_back() {
    let (mut rig, mut ranks) = Rig::running(2);
    rig.lose(&ranks[1], Loss::Closed);
    rig.wait(RETURN_TIME - 1);
    assert_eq!(ranks[0].news(), None);
    rig.wait(1);
    assert_eq!(ranks[0].absent(), Some(vec![(1, Cause::Died)]));
    assert!(!rig.jobs.needs_ticks());

    assert_eq!(rig.join("job", 1, 2).terms(), SMALL);
    rig.wait(1);
    assert_eq!(ranks[0].absent(), Some(vec![]));
    assert_eq!(rig.cores.log, ["1 left: its process has ended", "1 joined"]);
    assert!(!rig.jobs.needs_ticks());
}

#[test]
fn nobody_hears_of_ranks_that_claim_again_at_once() {
    let (mut rig, ranks) = Rig::running(2);
    let key = rig.only_job().spec.key;
    ranks.iter().for_each(|rank| rig.lose(rank, Loss::Closed));
    rig.wait(RETURN_TIME - 1);
    let again = [0, 1].map(|rank| rig.join("job", rank, 2));
    rig.wait(SECOND);
    for mut rank in again {
        let [News::Admitted(admitted), News::Met(_), News::Formed(_)] = &rank.all_news()[..] else {
            panic!("it has not heard just what it had")
        };
        assert_eq!(Some(admitted.key), key);
    }
    assert_eq!(rig.cores.log, [""; 0]);
}

#[test]
fn a_closed_stream_of_a_rank_that_has_left_is_a_death_only_if_it_lingers() {
    let (mut rig, mut ranks) = Rig::running(3);
    rig.leave(&ranks[1], "");
    rig.step(&ranks[2], linger());
    assert!(ranks[1].channel.is_closed() && !ranks[2].channel.is_closed());
    rig.lose(&ranks[2], Loss::Closed);
    rig.wait(RETURN_TIME);
    assert_eq!(ranks[0].absent(), Some(vec![(2, Cause::Died)]));
}

#[test]
fn ranks_that_linger_are_told_when_all_have_left_or_died() {
    let (mut rig, mut ranks) = Rig::running(3);
    ranks[..2].iter().for_each(|rank| rig.step(rank, linger()));
    assert!(matches!(ranks[0].news(), Some(News::Left(it)) if it.calls == Some(5)));
    rig.lose(&ranks[2], Loss::Closed);
    assert_eq!(rig.cores.jobs.len(), 1);
    rig.wait(RETURN_TIME);
    ranks[..2].iter_mut().for_each(|rank| assert_eq!(rank.news(), Some(News::Over(Over {}))));
    assert!(rig.cores.jobs.is_empty());
}

#[test]
fn a_silent_job_keeps_its_slots_for_its_timeout_after_the_last_rank_was_lost() {
    let (mut rig, mut ranks) = Rig::running(2);
    rig.lose(&ranks[1], Loss::Silent);
    rig.wait(2 * TIMEOUT);
    assert_eq!(ranks[0].absent(), Some(vec![(1, Cause::Silent)]));
    rig.lose(&ranks[0], Loss::Silent);
    rig.wait(TIMEOUT - 1);
    assert_eq!(rig.cores.jobs.len(), 1);
    rig.wait(1);
    assert!(rig.cores.jobs.is_empty());
    assert_eq!(rig.cores.log.last().unwrap(), "ended: its ranks stayed silent");
}

#[test]
fn a_silent_rank_does_not_keep_the_slots_of_a_job_that_has_failed() {
    let (mut rig, ranks) = Rig::running(2);
    rig.lose(&ranks[1], Loss::Silent);
    rig.leave(&ranks[0], "it timed out");
    assert!(rig.cores.jobs.is_empty());
}

#[test]
fn many_ranks_come_back_from_an_outage_without_a_flood_of_news() {
    let (mut rig, ranks) = Rig::running(100);
    ranks.iter().for_each(|rank| rig.lose(rank, Loss::Silent));
    rig.wait(SECOND);
    let mut again: Vec<_> = (0..100).map(|rank| rig.join("job", rank, 100)).collect();
    let absent = again[0].absent().unwrap();
    assert_eq!((absent.len(), absent[0]), (99, (1, Cause::Silent)));
    rig.wait(1);
    again.iter_mut().for_each(|rank| assert_eq!(rank.absent(), Some(vec![])));
}

#[test]
fn a_silent_job_gives_way_to_a_new_one_only_when_the_daemon_is_full() {
    let (mut rig, ranks) = Rig::running(1);
    rig.lose(&ranks[0], Loss::Silent);
    let _others: Vec<_> = (1..MAX_NAMED_JOBS).map(|it| rig.join(&it.to_string(), 0, 2)).collect();
    assert_eq!(rig.cores.jobs.len(), MAX_NAMED_JOBS);
    let new = rig.admit(&Claim { roce: true, ..claim("new", 0, 2) });
    assert_eq!(new.ticket.job, ranks[0].ticket.job);
}
