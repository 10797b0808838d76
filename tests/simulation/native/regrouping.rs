//! Jobs that find out by measurement how many threads help them.

use swml_switch::Nanos;

use super::{
    costs::{KIB, job},
    scenario::{Cpus, Scenario, Trouble},
    simulate, threads,
    world::World,
};
use crate::{links::Shaping, scenario::US};

/// What a full packet takes on the links of [`measured`].
const ON_THE_LINK: Nanos = 240 * US;

fn any(seed: u64) -> Scenario {
    threads::any(seed).with_regroupings()
}

/// Two ranks that may have four threads. The second is the victim.
fn measured(cpus: Cpus, call_len: usize, calls: usize) -> Scenario {
    let shaping = Some(Shaping { worker: 50, port: 200, queue: 1 << 20, burst: 0 });
    Scenario { shaping, ..job(2, 4, 0, call_len, calls) }.with(|launch| {
        (launch.more_threads, launch.cpus, launch.window, launch.victim) = (3, Some(cpus), 64, 1);
        // CPUs this slow would pass for a long path.
        launch.slots = launch.window;
    })
}

fn taking(per_datagram: Nanos) -> Cpus {
    Cpus { per_datagram, on_victim: per_datagram, ..Cpus::default() }
}

/// Returns the counts that the job has gone through after its first, and the time for its calls.
fn play(scenario: &Scenario) -> (Vec<usize>, Vec<Nanos>) {
    let ranks = World::play(scenario).processes;
    assert!(ranks.iter().all(|rank| rank.regroupings == ranks[0].regroupings));
    let program = &ranks[0].program;
    let times = program.starts.iter().zip(&program.finishes).map(|(start, end)| end - start);
    (ranks[0].regroupings.iter().map(|&(threads, _)| threads).collect(), times.collect())
}

#[test]
fn results_are_right_while_the_count_changes_under_any_fault() {
    let expected = [
        "a follower that regrouped",
        "a regrouping to four threads",
        "a regrouping to fewer threads",
        "a regrouping among overlapping calls",
    ];
    simulate(12, any, &expected);
}

#[test]
fn ranks_may_give_up_waiting_at_any_step_of_a_regrouping() {
    let scenario = |seed| {
        let cpus = Cpus { stalling: 0.3, ..taking(8 * ON_THE_LINK) };
        let scenario = Scenario { seed, shaping: None, ..measured(cpus, 128 * KIB, 12) };
        scenario
            .with(|launch| (launch.embeds, launch.depth) = (seed % 2 == 1, 1 + seed as usize % 3))
    };
    simulate(
        40,
        scenario,
        &["a halt that changed nothing", "a regrouping after a rank had given up"],
    );
}

#[test]
fn ranks_that_differ_die_or_leave_get_their_errors_while_the_count_changes() {
    for trouble in [Trouble::Disagrees, Trouble::Crashes, Trouble::FinishesEarly] {
        simulate(4, |seed| any(seed).with_trouble(trouble), &["a sender that regrouped"]);
    }
}

#[test]
fn one_busy_rank_gets_the_job_all_threads_that_help() {
    let cpus = Cpus { on_victim: 8 * ON_THE_LINK, ..taking(ON_THE_LINK / 4) };
    let (counts, times) = play(&measured(cpus, 512 * KIB, 20));
    assert_eq!(counts, [2, 3, 4]);
    assert!(3 * times[19] < times[1], "{times:?}");
}

#[test]
fn threads_are_added_until_the_link_is_full() {
    let (counts, _) = play(&measured(taking(ON_THE_LINK * 19 / 10), 512 * KIB, 24));
    assert_eq!(counts, [2, 3, 2]);
}

#[test]
fn a_slow_link_or_short_calls_go_exactly_as_with_one_fixed_thread() {
    for (cost, call_len) in [(ON_THE_LINK / 2, 512 * KIB), (8 * ON_THE_LINK, 120 * KIB)] {
        let scenario = measured(taking(cost), call_len, 12);
        let fixed = scenario.clone().with(|launch| launch.more_threads = 0);
        let ((counts, times), (_, of_fixed)) = (play(&scenario), play(&fixed));
        assert_eq!((counts, times), (vec![], of_fixed));
    }
}

#[test]
fn threads_that_share_a_cpu_are_given_up() {
    let crowded_from = |call, calls| {
        let cpus = Cpus { crowded_from: Some(call), ..taking(8 * ON_THE_LINK) };
        play(&measured(cpus, 128 * KIB, calls).with(|launch| launch.more_threads = 1)).0
    };
    assert_eq!(crowded_from(0, 30), [2, 1]);
    assert_eq!(crowded_from(20, 40), [2]);
    assert_eq!(crowded_from(20, 70), [2, 1]);
}

#[test]
fn a_rank_that_cannot_afford_more_threads_costs_the_job_little() {
    let cpus = Cpus { declining: 1.0, ..taking(8 * ON_THE_LINK) };
    let (counts, times) = play(&measured(cpus, 256 * KIB, 10));
    assert!(
        counts.is_empty() && times[1..].iter().all(|time| time.abs_diff(times[1]) < times[1] / 10)
    );
}
