//! More ranks than a switch has room for, behind few hosts.

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use swml_tests::{Lan, Loopback, require_root};
use swml_worker::Worker;

use super::{super::assert_says, SWITCH, check_sums, join, options, serve};

#[test]
fn hundreds_of_ranks_share_three_hosts() {
    require_root!();
    // Here all ranks' descriptors count against one process.
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    let lan = Lan::new(3);
    let _daemon = serve(&lan.switch, "");
    let ranks = std::env::var("RANKS_BY_HAND").map_or(300, |it| it.parse().unwrap());
    let places: Vec<_> = (0..ranks).map(|rank| rank / 130 % 3).collect();
    for controllers in [SWITCH, ""] {
        check_sums(&mut join(&lan, &places, controllers, true), &[0, 1, 3000]);
    }
}

#[test]
fn more_than_1024_ranks_are_refused() {
    let loopback = Loopback::claim();
    let error = Worker::join(&options(&loopback.controller_address().to_string(), 0, 1025, true))
        .unwrap_err();
    assert_says(&error, &["1024 with embedded shares, not 1025"]);
}
