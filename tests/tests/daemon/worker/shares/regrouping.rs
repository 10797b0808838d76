//! Jobs that try other counts of threads while they run, and the CPUs that they may take for that.

use std::{
    fs,
    process::Command,
    time::{Duration, Instant},
};

use swml_tests::{Lan, Netns, Process, require_root, swml_binary};
use swml_worker::{Op, Worker};

use super::{SWITCH, in_parallel, options, serve};

const PATIENCE: Duration = Duration::from_secs(120);

/// Makes long calls, blocking and overlapping, until the count has changed twice. Whether a thread
/// pays depends on the machine, but either way the job goes on to try another count.
fn sum_until_regrouped(workers: Vec<Worker>) {
    let (ranks, began) = (workers.len(), Instant::now());
    let values = |round: usize, factor: usize| -> Vec<i32> {
        ((0..251).map(|at| ((at + round) * factor) as i32).collect::<Vec<_>>()).repeat(2000)
    };
    in_parallel(workers, |rank, mut worker| {
        let mut counts = vec![worker.threads()];
        for round in 0.. {
            let (mut own, sums) = (values(round, rank + 1), values(round, ranks * (ranks + 1) / 2));
            let calls = [(); 2].map(|()| worker.start_in_place(own.clone(), Op::Sum));
            worker.allreduce(&mut own).unwrap();
            assert!(own == sums && calls.into_iter().all(|call| call.wait().unwrap() == sums));
            let mut is_done = [i32::from(counts.len() > 2)];
            worker.allreduce(&mut is_done).unwrap();
            if is_done == [ranks as i32] {
                break;
            }
            counts.push(worker.threads());
            counts.dedup();
            assert!(began.elapsed() < PATIENCE, "rank {rank} has had {counts:?} threads");
        }
        assert!(counts[0] == 1 && counts.iter().all(|&count| count <= 4), "{counts:?}");
    });
}

#[test]
fn sums_are_right_while_the_count_of_threads_changes() {
    require_root!();
    let lan = Lan::new(2);
    let _daemon = serve(&lan.switch, "");
    for (places, controllers) in [(&[0][..], ""), (&[0, 0], ""), (&[0, 1, 0], SWITCH)] {
        sum_until_regrouped(in_parallel(places, |rank, &host| {
            lan.workers[host].enter();
            let mut options = options(controllers, rank, places.len(), true);
            // Short packets keep a thread busy on any machine.
            options.payload = Some(256);
            options.cpus_of_host = Some(8 * places.iter().filter(|&&it| it == host).count());
            Worker::join(&options).unwrap()
        }));
    }
}

#[test]
fn a_count_that_any_rank_has_chosen_stays_fixed() {
    require_root!();
    let lan = Lan::new(2);
    let workers = in_parallel(0..2, |rank, host| {
        lan.workers[host].enter();
        let mut options = options("", rank, 2, true);
        (options.cpus_of_host, options.threads) = (Some(16), [None, Some(3)][rank]);
        Worker::join(&options).unwrap()
    });
    assert!(workers.iter().all(|it| it.to_string().ends_with("daemons, 3 threads")));
    in_parallel(workers, |_, worker| drop(worker));
}

/// It gives every process 32 CPUs.
const MANY_CPUS: &str = "int sched_getaffinity(int process, unsigned long len, char *mask) {
    while (len--) mask[len] = len < 4 ? -1 : 0;
    return 0;
}";

#[test]
fn the_ranks_of_a_host_share_half_of_their_cgroups_quota() {
    require_root!();
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("cpus.c"), MANY_CPUS).unwrap();
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", "-o", "cpus.so", "cpus.c"]).current_dir(&directory);
    Process::run(compiler).success();

    // The rank has mounts of its own, in which these files stand for the kernel's.
    let most_threads = |cgroup: &str, files: &str, ranks: &str| {
        let script = format!(
            r#"mount -t tmpfs tmpfs /sys/fs/cgroup; cd /sys/fs/cgroup; {files}
            echo {cgroup} > own; mount --bind own /proc/$$/cgroup
            LD_PRELOAD=$1/cpus.so exec "$0" allreduce --embed --rendezvous 127.0.0.1 \
                --rank 0 --workers 1 --iterations 1 --elements 1"#
        );
        let host = Netns::private();
        let mut command = host.command("unshare");
        command.args(["--mount", "sh", "-ec", &script]).arg(swml_binary()).arg(directory.path());
        command.envs([("RANK", "0"), ("WORLD_SIZE", "1"), ("LOCAL_WORLD_SIZE", ranks)]);
        let output = Process::run(command).success();
        let (_, rest) = output.split_once("from up to ").unwrap_or(("", "1"));
        rest[..1].parse::<usize>().unwrap()
    };
    let v2 = "touch cgroup.controllers; echo 1200000 100000 > cpu.max";
    let v1 = "mkdir cpu; echo 600000 > cpu/cpu.cfs_quota_us; echo 100000 > cpu/cpu.cfs_period_us";
    assert_eq!(["1", "4"].map(|ranks| most_threads("0::/", "true", ranks)), [8, 4]);
    assert_eq!(["1", "2", "8"].map(|ranks| most_threads("0::/", v2, ranks)), [6, 3, 1]);
    assert_eq!(most_threads("1:cpu:/", v1, "1"), 3);
}
