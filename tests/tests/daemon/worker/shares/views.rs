//! What the daemons show of a job that they share.

use serde_json::json;
use swml_tests::{Lan, require_root, wait_until};
use swml_worker::{Op, Worker};

use super::{SWITCH, check_sums, in_parallel, join, options, serve};

#[test]
fn each_daemon_shows_its_share() {
    require_root!();
    let lan = Lan::new(2);
    let daemons = [(SWITCH, &lan.switch), ("198.18.0.2", &lan.workers[1])]
        .map(|(ip, host)| (ip, serve(host, "")));
    for embed in [false, true] {
        let mut workers = join(&lan, &[0, 0, 1], "198.18.0.254,198.18.0.2", embed);
        check_sums(&mut workers, &[50_000; 4]);
        let shares = workers[0].shares();
        assert!(
            (shares.iter().map(|it| it.fraction).sum::<f32>() - 1.0).abs() < 0.01,
            "{shares:?}"
        );
        assert_eq!(workers[1].shares(), shares);
        for (ip, daemon) in &daemons {
            let share = shares.iter().find(|it| it.address.to_string() == format!("{ip}:50099"));
            wait_until("the daemon to show its share", || {
                let shown = daemon.admin("show jobs")[0]["share"].as_f64();
                shown.is_some_and(|it| (it as f32 - share.unwrap().fraction).abs() < 0.001)
            });
        }
    }
}

#[test]
fn the_awaited_host_is_named_by_its_leader() {
    require_root!();
    let lan = Lan::new(3);
    let daemon = serve(&lan.switch, "");
    let mut workers = join(&lan, &[0, 0, 0, 1, 1, 2], SWITCH, true);
    check_sums(&mut workers, &[10]);
    let early = [0, 1, 2, 5].map(|rank| workers[rank].start_in_place([1; 10], Op::Sum));
    wait_until("the daemon to wait for rank 3", || {
        let job = &daemon.admin("show waiting")[0];
        job["missing_ranks"] == json!([3]) && job["ranks"][0]["ip"] == "198.18.0.2"
    });
    let late = [3, 4].map(|rank| workers[rank].start_in_place([1; 10], Op::Sum));
    early.into_iter().chain(late).for_each(|call| assert_eq!(call.wait().unwrap(), [6; 10]));
}

#[test]
fn a_job_that_runs_without_a_daemon_is_not_stalled_there() {
    require_root!();
    let lan = Lan::new(2);
    let [_used, unused] = [&lan.switch, &lan.workers[1]].map(|it| serve(it, "--stall-after 0.1"));
    // Rank 0's orders get there in one job, and only the other rank's standings in the other.
    let _jobs = [0, 1].map(|knower| {
        in_parallel(&lan.workers, |rank, host| {
            let controllers = if rank == knower { "198.18.0.254,198.18.0.2" } else { SWITCH };
            host.run(|| Worker::join(&options(controllers, rank, 2, false)).unwrap())
        })
    });
    wait_until("both jobs to be unused", || {
        let jobs = unused.admin("show jobs");
        (0..2).all(|job| jobs[job]["state"] == "unused" && jobs[job]["share"] == 0.0)
    });
    assert_eq!(unused.admin("show waiting"), json!([]));
}
