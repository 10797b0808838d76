//! A worker's error says what the daemon knows.

use std::{thread, time::Duration};

use swml_tests::{Loopback, Netns, wait_for, wait_until};
use swml_worker::Error;

use super::{assert_says, join, try_join};

const TIMEOUT: Duration = Duration::from_millis(700);

/// Repeats `attempt` if it ends before the daemon has had a look, as on a loaded machine.
fn diagnosed(mut attempt: impl FnMut() -> Error) -> Error {
    wait_for("a diagnosis", || Some(attempt()).filter(|it| it.to_string().contains("daemon says")))
}

#[test]
fn a_timeout_names_the_rank_that_the_daemon_waits_for() {
    let loopback = Loopback::claim();
    let _daemon = loopback.serve("--stall-after 0.1 --idle-sleep 1");
    let (controller, host) = (loopback.controller_address(), Netns::machine());
    let absent = diagnosed(|| {
        let joined = try_join(&host, controller, (0, 2), |options| {
            options.timeout = TIMEOUT;
        });
        joined.unwrap_err()
    });
    assert_says(&absent, &["not all 2 ranks joined", "Rank 1, awaited", "never registered"]);

    let stall = || {
        let mut workers = join(&[host.clone(), host.clone()], controller, |options| {
            options.call_timeout = Some(TIMEOUT);
        });
        workers[0].allreduce(&mut [1; 10]).unwrap_err()
    };
    assert_says(&diagnosed(stall), &["no result", "1 unfinished slot", "Rank 1 (127."]);
    assert!(matches!(stall(), Error::Stalled { waited: TIMEOUT, .. }));
}

#[test]
fn a_refusal_is_forgotten_once_its_rank_has_joined() {
    let loopback = Loopback::claim();
    let daemon = loopback.serve("--stall-after 0.1 --idle-sleep 1");
    let (controller, host) = (loopback.controller_address(), Netns::machine());
    let attempt = |rank, workers| {
        try_join(&host, controller, (rank, workers), |options| {
            options.timeout = TIMEOUT;
        })
    };
    thread::scope(|scope| {
        scope.spawn(|| try_join(&host, controller, (0, 2), |_| ()).unwrap());
        wait_until("rank 0's claim", || daemon.admin("show jobs").to_string().contains("default"));
        assert!(matches!(attempt(1, 3), Err(Error::Refused(_))));
        try_join(&host, controller, (1, 2), |_| ()).unwrap();
    });
    assert_says(&diagnosed(|| attempt(0, 2).unwrap_err()), &["never registered"]);
}
