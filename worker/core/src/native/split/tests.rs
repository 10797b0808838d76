use super::*;

fn rates(daemons: &[f32], calibrated: f32, carried: f32) -> Rates {
    Rates { daemons: daemons.into(), calibrated, carried, ..Rates::unknown(0, 8) }
}

#[test]
fn full_links_do_not_move_the_work_from_daemons_to_embedded_shares() {
    // The daemons could fill the links, but start with a tenth of the work taken from them.
    let mut split = Split::new(1, 8, 8);
    split.learn(&rates(&[900.0], 1000.0, 0.0));
    for _ in 0..100 {
        let daemon = split.fractions()[0];
        split.learn(&rates(&[1000.0 * daemon / (daemon + 1.75 * (1.0 - daemon))], 0.0, 1000.0));
    }
    assert_eq!(split.fractions()[0], 1.0);
}

#[test]
fn a_daemon_that_was_measured_badly_gets_its_work_back_although_the_links_seem_faster() {
    let mut split = Split::new(1, 8, 8);
    split.learn(&rates(&[400.0], 1030.0, 0.0));
    for _ in 0..24 {
        let daemon = split.fractions()[0];
        split.learn(&rates(&[1000.0 * daemon / (daemon + 1.75 * (1.0 - daemon))], 0.0, 1000.0));
    }
    assert_eq!(split.fractions()[0], 1.0);
}

#[test]
fn one_odd_call_takes_no_work_from_daemons_that_fill_the_links() {
    for odd in [[600.0, 0.0, 600.0], [1000.0, 0.0, 1500.0]] {
        let mut split = Split::new(1, 8, 8);
        for [daemon, calibrated, carried] in [[1000.0, 1000.0, 0.0], [1000.0, 0.0, 1000.0], odd] {
            split.learn(&rates(&[daemon], calibrated, carried));
        }
        assert_eq!(split.fractions()[0], 1.0, "after {odd:?}");
    }
}

#[test]
fn a_slow_daemon_that_seems_fast_while_it_gets_little_is_seldom_given_too_much() {
    let mut split = Split::new(2, 8, 8);
    [(8000.0, 0.0), (0.0, 8000.0)]
        .iter()
        .for_each(|it| split.learn(&rates(&[4000.0, 260.0], it.0, it.1)));
    // A report tells of the span before the last.
    let mut given = vec![0.0; 2];
    for span in 0..120 {
        let slow = if given[span] < 260.0 { 2400.0 } else { 260.0 };
        split.learn(&rates(&[4000.0, slow], 0.0, 8000.0));
        given.push(split.fractions()[1] * 6800.0);
    }
    assert!(given.iter().all(|&rate| rate < 520.0), "{given:.0?}");
    assert!(given.iter().filter(|&&rate| rate > 260.0).count() <= 10, "{given:.0?}");
    (0..100).for_each(|_| split.learn(&rates(&[4000.0, 2000.0], 0.0, 8000.0)));
    assert!(split.fractions()[1] > 0.2, "{:?}", split.fractions());
}

#[test]
fn a_job_that_recovers_from_a_stall_does_not_blame_a_host_for_that() {
    let mut split = Split::new(0, 4, 4);
    for (carried, last) in [(8000.0, 0.25), (8000.0, 0.25), (2000.0, 0.9), (2000.0, 0.9)]
        .into_iter()
        .chain([(8000.0, 0.25); 4])
    {
        let came_last = [vec![last], vec![(1.0 - last) / 3.0; 3]].concat();
        split.learn(&Rates { job: carried, came_last, ..rates(&[], 0.0, carried) });
        assert_eq!(split.laggards().count(), 0);
    }
}

#[test]
fn a_host_is_left_out_only_if_it_still_comes_last_without_its_share() {
    for (last_without, laggards) in [(0.8, 1), (0.1, 0)] {
        let mut split = Split::new(0, 4, 4);
        for _ in 0..8 {
            let has_share = split.fractions()[0] > 0.0;
            let (job, last) = if has_share { (3000.0, 0.7) } else { (4000.0, last_without) };
            let came_last = [vec![last], vec![(1.0 - last) / 3.0; 3]].concat();
            split.learn(&Rates { job, came_last, ..rates(&[], 0.0, 4200.0) });
        }
        assert_eq!(split.laggards().count(), laggards);
    }
}

#[test]
fn a_new_epoch_starts_from_the_rates_of_the_last() {
    let mut split = Split::new(3, 8, 8);
    split.inherit(Knowledge { rates: vec![1500.0, 0.0, 500.0], link: 8000.0, calibrations: 1 });
    // The new daemon gets little. The links have 5,757 to spare, and a block for an embedded
    // share costs them 1.75.
    let rates = split.fractions().iter().map(|it| (it * 5372.9).round());
    assert_eq!(Vec::from_iter(rates)[..4], [1500.0, 83.0, 500.0, 411.0]);
}

#[test]
fn a_new_epoch_needs_a_calibration_only_if_the_last_had_none() {
    for (calibrated, carried) in [(0.0, 8000.0), (8000.0, 0.0)] {
        let (mut last, mut new) = (Split::new(1, 8, 8), Split::new(1, 8, 8));
        last.learn(&rates(&[1000.0], calibrated, carried));
        new.inherit(last.knowledge().unwrap());
        assert_eq!(new.lacks_calibrations(1), calibrated == 0.0);
    }
}

#[test]
fn a_poor_first_calibration_does_not_hide_the_links_rate() {
    let mut split = Split::new(1, 8, 8);
    [500.0, 1000.0].iter().for_each(|&link| split.learn(&rates(&[600.0], link, 0.0)));
    assert!(split.fractions()[0] < 0.8, "{:?}", split.fractions());
}

#[test]
fn daemons_get_what_the_best_split_gives_them() {
    // With eight hosts and k daemons on equal links, that is 2k(n - 1) / (n² + kn - 2k).
    for (daemons, best) in [(1, 0.2), (4, 0.636), (8, 1.0)] {
        let mut split = Split::new(daemons, 8, 8);
        let report = rates(&vec![1000.0; daemons], 0.0, 8000.0);
        split.learn(&rates(&report.daemons, 8000.0, 0.0));
        (0..3).for_each(|_| split.learn(&report));
        let given: f32 = split.fractions()[..daemons].iter().sum();
        assert!((given - best).abs() < 0.015, "{given} for {daemons}");
    }
}
