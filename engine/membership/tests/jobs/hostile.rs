//! Nothing that a peer sends may panic a controller, or make it keep much.

use fastrand::Rng;
use swml_limits::{MAX_RANKS, RefusalKind};
use swml_membership::Loss;
use swml_proto::{
    Claim, Embedding, Gap, Gaps, Halt, Leave, Left, Met, Offer, Order, Plan, Standing, Terms,
    Unanswered, Way, job_news::News, join_step::Step,
};

use crate::rig::*;

fn order_with(gaps: Vec<Gaps>) -> Step {
    Step::Order(Order { plan: Some(Plan { gaps, ..Plan::default() }), ..Order::default() })
}

#[test]
fn nonces_that_do_not_list_their_sender_count_for_nothing() {
    let mut rig = Rig::new();
    let mut rank = rig.join("job", 1, 2);
    for nonces in [vec![], vec![0], vec![0, 7], vec![0, 1, 2]] {
        let met = Met { nonces, agreed: None };
        rig.step(&rank, Step::Met(met.clone()));
        let claim = Claim { met: Some(met), ..claim("job", 1, 2) };
        assert_eq!(rig.refusal(&claim).kind, RefusalKind::Invalid);
    }
    assert!(matches!(rank.news(), Some(News::Admitted(_))));
}

#[test]
fn standings_and_orders_that_no_worker_would_send_are_not_passed_on() {
    let (mut rig, mut ranks) = Rig::running(2);
    let empty_gap = Gaps { from_call: 1, earlier: vec![Gap::default()] };
    for gaps in [vec![Gaps::default(); 17], vec![empty_gap]] {
        rig.step(&ranks[0], order_with(gaps.clone()));
        let halt = Some(Halt { gaps, ..Halt::default() });
        rig.step(&ranks[1], Step::Standing(Standing { halt, ..Standing::default() }));
    }
    rig.step(&ranks[0], Step::Order(Order { daemons: vec![0; 65], ..Order::default() }));
    let ways = vec![Way::default(); 193];
    rig.step(&ranks[1], Step::Standing(Standing { ways, ..Standing::default() }));
    ranks.iter_mut().for_each(|rank| assert_eq!(rank.news(), None));
}

#[test]
fn a_rank_that_does_not_read_loses_its_stream_before_much_has_piled_up() {
    for (gaps, most_orders) in [(1, 32), (30_000, 4)] {
        let (mut rig, mut ranks) = Rig::running(3);
        let earlier = vec![Gap { host: None, call: 1, start: 1, end: 2 }; gaps];
        for _ in 0..40 {
            rig.step(&ranks[0], order_with(vec![Gaps { from_call: 2, earlier: earlier.clone() }]));
            assert_eq!(ranks[2].all_news().len(), 1);
        }
        assert!(ranks[1].channel.is_closed());
        assert_eq!(ranks[1].all_news().len(), most_orders);
        assert!(matches!(rig.join("job", 1, 3).news(), Some(News::Order(_))));
    }
}

/// It is mostly `usual`, so that jobs get far.
fn number(rng: &mut Rng, usual: u32) -> u32 {
    let odd = [0, 1, 2, 3, 128, 129, 256, MAX_RANKS as u32, 65536, u32::MAX];
    if rng.u8(..12) == 0 { odd[rng.usize(..odd.len())] } else { usual }
}

fn random_met(rng: &mut Rng) -> Met {
    let ranks = number(rng, 2).min(2000);
    Met { nonces: (0..ranks).map(|rank| number(rng, rank).into()).collect(), agreed: None }
}

fn random_claim(rng: &mut Rng) -> Claim {
    let (kind, rank) = (rng.usize(..3), rng.u32(..2));
    Claim {
        roce: kind == 1,
        embed: kind == 2,
        nonce: number(rng, rank).into(),
        met: (rng.u8(..4) == 0).then(|| random_met(rng)),
        timeout_seconds: number(rng, 1),
        ..claim(["udp", "roce", "embeds"][kind], number(rng, rank), number(rng, 2))
    }
}

fn random_step(rng: &mut Rng) -> Step {
    match rng.u8(..12) {
        0 => Step::Met(random_met(rng)),
        1 => Step::Standing(Standing { rank: number(rng, 0), ..Standing::default() }),
        2 => order_with(Vec::new()),
        3 => Step::Unanswered(Unanswered { milliseconds: number(rng, 1), account: "\n".into() }),
        4 => {
            let first = Left { rank: number(rng, 0), cause: rng.i32(-1..7), ..Left::default() };
            let follows = rng.bool().then_some(first);
            Step::Leave(Leave {
                lingers: rng.bool(),
                moves: rng.bool(),
                follows,
                ..Leave::default()
            })
        }
        _ => {
            let [payload, window, packets_per_message, threads, first_qpn] =
                [128, 8, 1, 1, 0].map(|usual| number(rng, usual));
            let terms =
                Some(Terms { payload, window, packets_per_message, threads, ..Terms::default() });
            let share = Embedding { host_id: rng.u64(..2), location: None, ports: vec![1] };
            let embedding = (rng.u8(..4) > 0).then_some(share);
            Step::Offer(Offer { terms, first_qpn, embedding, ..Offer::default() })
        }
    }
}

#[test]
fn after_any_steps_in_any_order_nothing_is_left_once_the_streams_have_closed() {
    let mut formed = 0;
    for seed in 0..300 {
        let (mut rng, mut rig, mut ranks) = (Rng::with_seed(seed), Rig::new(), Vec::new());
        for _ in 0..200 {
            let recent = ranks.len().wrapping_sub(rng.usize(1..8));
            match (rng.u8(..100), ranks.get(recent)) {
                (0..25, _) | (_, None) => ranks.extend(rig.claim_on(PORT, &random_claim(&mut rng))),
                (25..40, _) => rig.wait(rng.u64(..SECOND / 2)),
                (40..43, Some(rank)) => rig.lose(rank, Loss::Closed),
                (43..46, Some(rank)) => rig.lose(rank, Loss::Silent),
                (46, _) => rig.jobs.drain("it drains", &mut rig.cores),
                (_, Some(rank)) => rig.step(rank, random_step(&mut rng)),
            }
        }
        formed += rig.jobs.iter().filter(|job| job.has_formed()).count();
        ranks.iter().for_each(|rank| rig.lose(rank, Loss::Closed));
        rig.wait(3600 * SECOND);
        assert!(rig.cores.jobs.is_empty() && !rig.jobs.needs_ticks(), "seed {seed}");
    }
    assert!(formed > 100, "only {formed} jobs have formed");
}
