//! A rank that has died is told from one that has finished, or has only lost a connection.

use std::{sync::mpsc, thread};

use nix::sys::signal::Signal;
use swml_tests::{Job, Lan, Rule, TIMEOUT, require_root};

use super::super::{in_parallel, join};

#[test]
fn a_killed_rank_is_named_after_the_job_has_lost_its_daemon() {
    require_root!();
    let lan = Lan::new(3);
    let mut daemon = lan.serve_on(2);
    let mut jobs = [0, 1, 2].map(|victim| {
        let settings = "SWML_EMBED=1 --introduced --no-timeout --delay 50";
        (victim, Job::start(&lan, &[0, 1, 1], &[2], settings))
    });
    jobs.iter_mut().for_each(|(_, job)| job.wait_until_on(&[0, 1, 2]));
    daemon.stop(Signal::SIGKILL);
    for (victim, mut job) in jobs {
        job.wait_until_on(&[0, 1]);
        job.ranks.remove(victim).stop(Signal::SIGKILL);
        for rank in &mut job.ranks {
            rank.wait().failure(&[&format!("rank {victim} at "), "has left the job"]);
        }
    }
}

#[test]
fn a_reset_connection_is_no_death() {
    require_root!();
    let lan = Lan::new(3);
    let _daemon = lan.serve_on(2);
    let mut jobs = [("", &[2][..]), ("SWML_EMBED=1 --introduced", &[0, 1, 2])]
        .map(|(settings, shares)| (Job::start(&lan, &[0, 1], &[2], settings), shares));
    for host in [1, 0, 2] {
        jobs.iter_mut().for_each(|(job, shares)| job.wait_until_on(shares));
        let killed = lan.workers[host].sh("ss --no-header --kill --tcp state established");
        assert_ne!(killed, "", "the kernel has reset no connection");
    }
    for (mut job, shares) in jobs {
        job.wait_until_on(shares);
        job.finish();
    }
}

#[test]
fn a_rank_that_has_finished_helps_to_redo_the_last_call_of_another() {
    require_root!();
    let lan = Lan::new(3);
    let mut daemon = lan.serve_on(2);
    let workers = join(&lan.workers[..2], "198.18.0.3:50099".parse().unwrap(), |_| {});
    let lost_results = Rule::add(&lan, "worker2", "ip daddr 198.18.0.2 drop");
    let (finish, finished) = mpsc::channel();
    thread::scope(|scope| {
        scope.spawn(|| {
            in_parallel(workers, |rank, mut worker| {
                lan.workers[rank].enter();
                let mut values = [rank as i32 + 1; 500];
                worker.allreduce(&mut values).unwrap();
                finish.send((rank, values == [3; 500])).unwrap();
            })
        });
        assert_eq!(finished.recv_timeout(TIMEOUT), Ok((0, true)));
        daemon.stop(Signal::SIGKILL);
        drop(lost_results);
        daemon = lan.serve_on(2);
        assert_eq!(finished.recv_timeout(TIMEOUT), Ok((1, true)));
    });
}
