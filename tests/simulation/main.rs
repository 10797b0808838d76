//! Real workers and real pipelines on a faulty network, in virtual time.
//!
//! A `Scenario` describes the job, its hosts and the faults, and a `World` plays it: ranks and
//! cores take turns at the events that the `Network` queues. The tests here draw scenarios from
//! seeds and check the sums. Those in `profiled` plant causes of slowness for the profiler to find,
//! and those in `window` measure what congestion, loss and late peers cost. All of that is in the
//! Tofino's format. `native` has a world of its own, for our protocol and named jobs.
//!
//! A seed decides everything that happens. `SWML_SEEDS=17` or `SWML_SEEDS=0..100000` picks others.

mod call;
mod links;
mod native;
mod network;
#[path = "../../engine/switch/tests/pipeline/outbox.rs"]
mod outbox;
mod profiled;
mod rank;
mod scenario;
mod switch;
mod window;
mod world;

use std::{env, ops::Range, panic};

use scenario::{Scenario, Trouble};
use swml_switch::{Verdict, Verdicts};
use world::World;

fn chosen_seeds() -> Option<Range<u64>> {
    let text = env::var("SWML_SEEDS").ok()?;
    let number = |text: &str| text.parse::<u64>().expect("SWML_SEEDS is N or N..M");
    Some(match text.split_once("..") {
        Some((start, end)) => number(start)..number(end),
        None => number(&text)..number(&text) + 1,
    })
}

/// Runs `seeds` scenarios, which together must have led the switch to each of `expected`.
fn simulate(seeds: u64, scenario: fn(u64) -> Scenario, expected: &[Verdict]) {
    let test = std::thread::current().name().unwrap_or_default().to_owned();
    let mut verdicts = Verdicts::default();
    for seed in chosen_seeds().unwrap_or(0..seeds) {
        match panic::catch_unwind(|| World::play(&scenario(seed)).verdicts()) {
            Ok(counted) => verdicts += &counted,
            Err(_) => panic!(
                "seed {seed} failed: {:#?}\nRun it again with:\n  \
                 SWML_SEEDS={seed} cargo test -p swml-simulation {test}",
                scenario(seed)
            ),
        }
    }
    for &verdict in expected.iter().filter(|_| chosen_seeds().is_none()) {
        assert!(verdicts[verdict] > 0, "no seed led to {verdict:?}");
    }
}

#[test]
fn a_switch_like_the_tofino_sums_rightly_while_the_network_keeps_order() {
    use Verdict::*;
    simulate(800, Scenario::in_order, &[Resent, Repeated, HandedOff, SequenceViolation, BadIcrc]);
}

#[test]
fn a_reorder_safe_switch_sums_rightly_under_any_fault() {
    use Verdict::*;
    simulate(1200, Scenario::reordering, &[Resent, Repeated, HandedOff, LateDuplicate]);
}

#[test]
fn a_switch_that_goes_by_the_numbering_sums_rightly_under_any_fault() {
    use Verdict::*;
    simulate(600, |seed| Scenario::any(seed).unasked(), &[Resent, HandedOff, LateDuplicate]);
    simulate(20, |seed| Scenario::any(seed).unasked().with_short_calls(), &[LateDuplicate]);
}

#[test]
fn job_numbers_wrap_over_many_short_calls() {
    simulate(40, |seed| Scenario::any(seed).with_short_calls(), &[Verdict::LateDuplicate]);
}

#[test]
fn a_crash_ends_in_errors_and_never_in_a_wrong_sum() {
    simulate(
        250,
        |seed| Scenario::any(seed).with_trouble(Trouble::RankCrashes),
        &[Verdict::Repeated],
    );
    simulate(
        250,
        |seed| Scenario::any(seed).with_trouble(Trouble::SwitchCrashes),
        &[Verdict::Completed],
    );
}

#[test]
fn ranks_that_disagree_on_a_call_get_errors() {
    simulate(
        600,
        |seed| Scenario::any(seed).with_trouble(Trouble::RankDisagrees),
        &[Verdict::Completed],
    );
}
