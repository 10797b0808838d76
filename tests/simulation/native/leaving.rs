//! The end of a job, when some ranks have finished and others still need them.

use super::{
    scenario::{Scenario, Trouble},
    simulate,
};

/// Loss spreads the ends of the ranks' last calls apart.
fn with(trouble: Trouble) -> impl Fn(u64) -> Scenario {
    move |seed| {
        let mut scenario = Scenario::with_followers(seed).with_trouble(trouble);
        (scenario.launches[0].calls, scenario.launches[0].large_calls) = (2, 0.0);
        scenario.faults.loss = 0.2;
        scenario
    }
}

#[test]
fn a_leader_or_its_share_may_pause_for_seconds_once_another_rank_has_finished() {
    let expected =
        ["a follower that waited after a departure", "a sender that waited after a departure"];
    simulate(60, with(Trouble::IsPausedAtTheEnd), &expected);
}

#[test]
fn ranks_that_need_the_share_of_one_that_dies_while_it_lingers_fail() {
    simulate(60, with(Trouble::DiesLingering), &["RankLeft"]);
}

#[test]
fn calls_that_a_rank_made_before_it_left_end_well_on_all_daemons() {
    let scenario = |seed, trouble| {
        let mut scenario = Scenario::with_shares(seed).with(|launch| {
            (launch.embeds, launch.large_calls, launch.compute) = (false, 0.0, 0);
            (launch.calls, launch.depth) = (4, 4);
        });
        (scenario.daemons, scenario.unreached, scenario.faults.loss) = (4, None, 0.2);
        scenario.with_trouble(trouble)
    };
    simulate(30, |seed| scenario(seed, Trouble::FinishesEarly), &["RankLeft"]);
    simulate(10, |seed| scenario(seed, Trouble::Cancels), &["Abandoned"]);
}
