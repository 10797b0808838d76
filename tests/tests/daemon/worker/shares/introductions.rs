//! Ranks that meet through their program's own all-gather.

use std::{
    io,
    sync::{Barrier, Mutex},
    time::Duration,
};

use swml_tests::{Lan, TIMEOUT, require_root};
use swml_worker::{Error, Introduction, Options, Worker};

use super::{super::assert_says, FIRST_HOST, SWITCH, check_sums, in_parallel, serve, share_ips};

/// `places` has the host of each rank. The options have no name and no rendezvous.
fn join_through(
    lan: &Lan,
    places: &[usize],
    adjust: impl Fn(&mut Options) + Sync,
) -> Vec<Result<Worker, Error>> {
    let (cards, barrier) = (Mutex::new(vec![Vec::new(); places.len()]), Barrier::new(places.len()));
    in_parallel(places, |rank, &host| {
        lan.workers[host].enter();
        let mut options = Options::new("", rank, places.len());
        (options.timeout, options.embed) = (TIMEOUT, true);
        adjust(&mut options);
        Worker::join_through(&options, "trial", |own| {
            cards.lock().unwrap()[rank] = own.into();
            barrier.wait();
            Ok(cards.lock().unwrap().concat())
        })
    })
}

#[test]
fn they_need_no_name_and_no_address() {
    require_root!();
    let lan = Lan::new(2);
    // The other host has no route to this one.
    lan.workers[1].sh("ip address add 198.18.9.1/24 dev eth0");
    let joined = join_through(&lan, &[1, 0, 0, 1], |_| {});
    let mut workers: Vec<_> = joined.into_iter().map(Result::unwrap).collect();
    assert_eq!(share_ips(&workers[1]), ["198.18.0.1", "198.18.0.2"]);
    check_sums(&mut workers, &[0, 1, 30_000]);
}

#[test]
fn a_subgroup_meets_at_its_own_rank_0_whatever_the_rendezvous() {
    require_root!();
    let lan = Lan::new(3);
    let joined = join_through(&lan, &[1, 2], |options| {
        (options.rendezvous, options.timeout) = (Some(FIRST_HOST.into()), Duration::from_secs(20));
    });
    check_sums(&mut Vec::from_iter(joined.into_iter().map(Result::unwrap)), &[30_000]);
}

#[test]
fn jobs_of_one_label_that_start_together_stay_apart() {
    require_root!();
    let lan = Lan::new(2);
    let daemon = serve(&lan.switch, "");
    let jobs = in_parallel(0..4, |_, _| {
        let joined = join_through(&lan, &[0, 1, 1], |options| options.controller = SWITCH.into());
        let mut workers: Vec<_> = joined.into_iter().map(Result::unwrap).collect();
        check_sums(&mut workers, &[30_000]);
        workers
    });
    assert_eq!(daemon.admin("show jobs").to_string().matches("trial-").count(), jobs.len());
}

#[test]
fn a_rank_that_cannot_join_or_differs_fails_all_at_once() {
    require_root!();
    let lan = Lan::new(2);
    let errors = |adjust: fn(&mut Options)| {
        let joined = join_through(&lan, &[0, 1], |options| {
            if options.rank == 1 {
                adjust(options)
            }
        });
        joined.into_iter().map(Result::unwrap_err).collect::<Vec<_>>()
    };
    for (invalid, cause) in [
        (errors(|options| options.payload = Some(7)), "a payload has"),
        (errors(|options| options.interface = Some("eth7".into())), "no interface \"eth7\""),
        (errors(|options| options.controller = "switch:x".into()), "is no address"),
        (errors(|options| options.rendezvous = Some("first:x".into())), "SWML_RENDEZVOUS"),
    ] {
        assert_says(&invalid[0], &["rank 1 cannot join"]);
        assert_says(&invalid[1], &[cause]);
    }
    for error in errors(|options| options.controller = SWITCH.into()) {
        assert_says(&error, &["SWML_CONTROLLER differs"]);
    }
}

#[test]
fn an_all_gather_that_fails_or_garbles_the_cards_is_an_error() {
    let options = |rank| Options::new("127.0.0.1", rank, 2);
    let failed = Worker::join_through(&options(0), "", |_| Err(io::Error::other("no peers")));
    assert_says(&failed.unwrap_err(), &["all-gather", "no peers"]);

    let join = |arrange: fn(&[u8], &[u8]) -> Vec<u8>| {
        let [first, second] = [0, 1].map(|rank| Introduction::new(&options(rank), ""));
        let cards = arrange(first.card(), second.card());
        first.join(&cards).unwrap_err()
    };
    assert_says(&join(|first, second| [second, first].concat()), &["in rank order"]);
    assert_says(&join(|first, _| first.into()), &["each of the 2 ranks"]);
    assert_says(&join(|first, _| vec![0; 2 * first.len()]), &["each of the 2 ranks"]);
    let ours = format!("version {}", swml_wire::native::VERSION);
    assert_says(
        &join(|first, second| [first, &[99], &second[1..]].concat()),
        &[&ours, "rank 1 version 99"],
    );
}
