//! Jobs that have met elsewhere, are guests, or go away, and the messages that they pass.

use swml_limits::{MAX_GUESTS, MAX_NAMED_JOBS, RefusalKind};
use swml_membership::Loss;
use swml_proto::{Claim, Leave, Met, Order, Plan, Standing, job_news::News, join_step::Step};

use crate::rig::*;

fn met(ranks: u64) -> Met {
    Met { nonces: (0..ranks).collect(), agreed: None }
}

/// The claim of a rank that knows that its job has met.
fn late_claim(rank: u32, ranks: u32) -> Claim {
    Claim { met: Some(met(ranks.into())), ..claim("job", rank, ranks) }
}

fn order(serial: u64, shares: &[u64]) -> Order {
    let plan = Plan { epoch: serial, shares: shares.into(), ..Plan::default() };
    Order { serial, plan: Some(plan), ..Order::default() }
}

fn standing(heard: u64) -> Standing {
    Standing { heard, ..Standing::default() }
}

fn fill(rig: &mut Rig) -> Vec<Rank> {
    (0..MAX_NAMED_JOBS).map(|job| rig.join(&job.to_string(), 0, 2)).collect()
}

#[test]
fn a_job_that_met_elsewhere_is_adopted_whichever_rank_knows_that() {
    for knower in 0..3 {
        let mut rig = Rig::new();
        let mut ranks = [0, 1, 2].map(|rank| {
            rig.admit(&if rank == knower { late_claim(rank, 3) } else { claim("job", rank, 3) })
        });
        // Such a job has no other launch to wait for.
        ranks.iter().for_each(|rank| rig.offer(rank, SMALL));
        for news in ranks.iter_mut().map(Rank::all_news) {
            assert!(matches!(&news[..], [_, News::Met(it), News::Formed(_)] if *it == met(3)));
        }
    }
}

#[test]
fn a_process_that_the_job_has_not_met_is_sent_away_and_starts_another_job() {
    let mut rig = Rig::new();
    let stranger = Claim { nonce: 7, ..claim("job", 1, 2) };
    let (first, sent_away) = (rig.join("job", 0, 2), rig.admit(&stranger));
    rig.step(&first, Step::Met(met(2)));
    assert!(sent_away.channel.is_closed());
    assert_ne!(rig.admit(&stranger).ticket.job, first.ticket.job);
    assert_eq!(rig.join("job", 1, 2).ticket.job, first.ticket.job);
}

#[test]
fn a_running_job_does_not_disturb_a_new_launch_with_its_name() {
    let mut rig = Rig::new();
    let new = rig.admit(&Claim { nonce: 7, ..claim("job", 0, 2) });
    assert_ne!(rig.admit(&late_claim(0, 2)).ticket.job, new.ticket.job);
    assert!(!new.channel.is_closed());
}

#[test]
fn standings_go_to_rank_0_and_its_orders_to_the_others_and_the_latest_are_repeated() {
    let (mut rig, mut ranks) = Rig::running(3);
    let of_rank_2 = |heard| News::Standing(Standing { rank: 2, ..standing(heard) });
    for serial in [1, 2] {
        rig.step(&ranks[0], Step::Order(order(serial, &[])));
        rig.step(&ranks[2], Step::Standing(standing(serial)));
    }
    rig.step(&ranks[1], Step::Order(order(3, &[])));
    let orders = [1, 2].map(|serial| News::Order(order(serial, &[])));
    assert_eq!(ranks[0].all_news(), [1, 2].map(of_rank_2));
    ranks[1..].iter_mut().for_each(|rank| assert_eq!(rank.all_news(), orders));

    assert_eq!(rig.join("job", 0, 3).all_news()[3..], [orders[1].clone(), of_rank_2(2)]);
    assert_eq!(rig.join("job", 1, 3).all_news()[3..], orders[1..]);
}

#[test]
fn a_job_runs_elsewhere_if_its_plan_lacks_this_share_or_rank_0_is_cut_off() {
    let (mut rig, ranks) = Rig::running(2);
    let key = rig.only_job().spec.key.unwrap();
    for (rank, step, runs_elsewhere) in [
        (0, Step::Order(order(1, &[0, key])), false),
        (1, Step::Standing(standing(1)), false),
        (0, Step::Order(order(2, &[0])), true),
        (0, Step::Order(Order { is_stranded: true, ..order(3, &[0]) }), false),
        (0, Step::Order(order(4, &[key])), false),
        (1, Step::Standing(standing(5)), true),
    ] {
        rig.step(&ranks[rank], step.clone());
        assert_eq!(rig.only_job().runs_elsewhere(), runs_elsewhere, "after {step:?}");
    }
}

#[test]
fn a_full_daemon_lets_a_guest_form_and_gives_it_a_place_that_comes_free() {
    let mut rig = Rig::new();
    let others = fill(&mut rig);
    rig.cores.log.clear();
    let mut ranks = rig.form(false, &[SMALL; 2]);
    let _second_guest = rig.join("second", 0, 2);
    let [News::Withdrawn(withdrawn), News::Met(met), News::Formed(_)] = &ranks[0].all_news()[..]
    else {
        panic!("it is no guest")
    };
    assert!(withdrawn.reason.contains("its limit") && !withdrawn.is_draining);
    rig.step(&ranks[0], Step::Order(order(1, &[0])));
    rig.wait(SETTLE);
    assert_eq!(ranks[1].news(), Some(News::Order(order(1, &[0]))));
    assert_eq!(
        (rig.cores.jobs.len(), &rig.cores.log[..]),
        (MAX_NAMED_JOBS, &["no place".into()][..])
    );

    rig.lose(&others[9], Loss::Closed);
    rig.wait(SETTLE);
    assert!(ranks.iter().all(|rank| rank.channel.is_closed()));
    let mut again = rig.admit(&Claim { met: Some(met.clone()), ..claim("job", 0, 2) });
    assert!(matches!(again.all_news()[..], [News::Admitted(_), News::Met(_)]));
    assert_eq!(again.ticket.job, others[9].ticket.job);
}

#[test]
fn guests_have_a_limit_too() {
    let mut rig = Rig::new();
    let _others = fill(&mut rig);
    let _guests: Vec<_> = (0..MAX_GUESTS).map(|it| rig.join(&format!("g{it}"), 0, 2)).collect();
    assert_eq!(rig.refusal(&claim("more", 0, 2)).kind, RefusalKind::Full);
}

#[test]
fn a_drain_asks_a_job_to_move_and_keeps_its_slots_until_it_has() {
    let (mut rig, mut ranks) = Rig::running(2);
    rig.jobs.drain("it drains", &mut rig.cores);
    assert!(rig.only_job().may_move());
    for rank in &mut ranks {
        assert!(matches!(&rank.all_news()[..], [News::Withdrawn(it)] if it.is_draining));
        assert_eq!(rig.cores.jobs.len(), 1);
        rig.step(rank, Step::Leave(Leave { moves: true, ..Leave::default() }));
        rig.lose(rank, Loss::Closed);
        rig.wait(SECOND);
    }
    assert!(rig.cores.jobs.is_empty());
    assert_eq!(rig.cores.log.last().unwrap(), "ended: it goes on without this daemon");
}

#[test]
fn a_drain_does_not_wait_for_a_silent_job_or_expect_others_to_do_what_they_cannot() {
    let (mut rig, ranks) = Rig::running(1);
    rig.lose(&ranks[0], Loss::Silent);
    rig.jobs.drain("it drains", &mut rig.cores);
    assert!(rig.cores.jobs.is_empty());

    let (mut rig, ranks) = Rig::running(1);
    rig.step(&ranks[0], Step::Order(Order { is_stranded: true, ..order(1, &[]) }));
    assert!(!rig.only_job().may_move());

    let mut rig = Rig::new();
    let mut roce = rig.form(true, &[SMALL]);
    rig.jobs.drain("it drains", &mut rig.cores);
    assert_eq!(roce[0].terms(), SMALL);
    assert!(!rig.only_job().may_move());
}
