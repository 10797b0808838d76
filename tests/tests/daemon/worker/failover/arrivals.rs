//! Jobs that start without their daemons, and daemons that join running jobs.

use std::fs;

use swml_tests::{Job, Lan, Launch, require_root, side_by_side};

use super::super::finding::etc_with;

fn check_start_without_daemons(settings: &str) {
    let lan = Lan::new(4);
    let mut job = Job::start(&lan, &[0, 1, 1], &[2, 3], &format!("SWML_EMBED=1 {settings}"));
    job.wait_until_on(&[0, 1]);
    job.wait_for_warning(&["a daemon is left out", "198.18.0.3:50099"]);
    job.wait_for_warning(&["a daemon is left out", "198.18.0.4:50099"]);
    let _late = lan.serve_on(3);
    job.wait_until_on(&[0, 1, 3]);
    job.finish();
}

#[test]
fn a_job_whose_daemons_are_all_down_starts_on_embedded_shares_and_keeps_looking() {
    require_root!();
    side_by_side!(
        check_start_without_daemons("--introduced"),
        check_start_without_daemons("SWML_RENDEZVOUS=198.18.0.1"),
    );
}

#[test]
fn a_name_that_does_not_resolve_is_an_error_even_with_embedded_shares() {
    require_root!();
    let (lan, etc) = (Lan::new(2), etc_with(""));
    let jobs = ["--introduced", "SWML_RENDEZVOUS=198.18.0.1"].map(|way| {
        let settings = &format!("SWML_CONTROLLER=typo.test SWML_EMBED=1 SWML_TIMEOUT=2 {way}");
        Launch { places: &[0, 1], daemons: &[], settings, etc: Some(etc.path()) }.on(&lan)
    });
    for mut job in jobs {
        job.ranks.iter_mut().for_each(|rank| _ = rank.wait().failure(&["\"typo.test\""]));
    }
}

#[test]
fn a_job_follows_a_name_to_its_new_address() {
    require_root!();
    let (lan, etc) = (Lan::new(4), etc_with("198.18.0.3 all.test\n"));
    let [old, _new] = [2, 3].map(|host| lan.serve_on(host));
    let settings = "SWML_CONTROLLER=all.test";
    let mut job =
        Launch { places: &[0, 1], daemons: &[], settings, etc: Some(etc.path()) }.on(&lan);
    job.wait_until_on(&[2]);
    fs::write(etc.path().join("hosts"), "198.18.0.3 all.test\n198.18.0.4 all.test\n").unwrap();
    job.wait_until_on(&[2, 3]);
    drop(old);
    job.wait_until_on(&[3]);
    job.finish();
}
