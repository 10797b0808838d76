//! Many jobs on one port, where their names come from, and who may start one.

use std::{fs, process::Command, thread, time::Duration};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use swml_tests::{Lan, Loopback, Netns, Process, TIMEOUT, require_root};
use swml_worker::Error;
use tempfile::NamedTempFile;

use super::{TRANSPORTS, assert_says, check_sums, in_parallel, join, try_join};

#[test]
fn jobs_share_a_port_their_hosts_and_a_process() {
    require_root!();
    let lan = Lan::new(2);
    let _daemon = lan.serve("--idle-sleep 0");
    let hosts = [0, 1, 0].map(|host| lan.workers[host].clone());
    hosts[0].enter();
    for unnamed in TRANSPORTS {
        let jobs = in_parallel(0..9, |job, _| {
            join(&hosts[..2 + job / 5], lan.controller_address(), |options| {
                options.window = Some(32);
                if job == 0 {
                    (options.transport, options.tofino_format) = (unnamed, true);
                } else {
                    options.transport = TRANSPORTS[job % 2];
                    options.job = Some(format!("job {job}"));
                }
            })
        });
        // The jobs' calls look alike, so only their values could show a mixture.
        in_parallel(jobs, |job, workers| {
            let count = workers.len() as i32;
            in_parallel(workers, |_, mut worker| {
                for call in 0..5 {
                    let own = 1000 * job as i32 + call;
                    let mut values = vec![own; 20_000];
                    worker.allreduce(&mut values).unwrap();
                    assert!(values.iter().all(|&sum| sum == count * own), "job {job}, call {call}");
                }
            })
        });
    }
}

#[test]
fn the_job_after_the_256th_waits_until_one_ends() {
    // Each worker holds several descriptors.
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    let loopback = Loopback::claim();
    let daemon = loopback.serve("--idle-sleep 0");
    let start = |job: Option<usize>, timeout| {
        try_join(&Netns::machine(), loopback.controller_address(), (0, 1), |options| {
            (options.job, options.tofino_format) =
                (job.map(|it| format!("job {it}")), job.is_none());
            (options.window, options.timeout) = (Some(4), timeout);
        })
    };
    let mut jobs: Vec<_> = (0..256).map(|job| start(Some(job), TIMEOUT).unwrap()).collect();
    let error = start(Some(256), Duration::from_secs(2)).unwrap_err();
    assert!(matches!(error, Error::Refused(_)), "{error}");
    assert_says(&error, &["256 named jobs"]);
    jobs.push(start(None, TIMEOUT).unwrap());

    thread::scope(|scope| {
        let guest = scope.spawn(|| start(Some(257), TIMEOUT).unwrap());
        daemon.wait_for_log(r#"its limit: job "job 257" and later ones get no share"#);
        jobs.swap_remove(100);
        jobs.push(guest.join().unwrap());
    });
    jobs.chunks_mut(1).for_each(|job| _ = check_sums(job, &[10]));
}

/// `swml allreduce` with `variables`, which are written as in a shell.
fn with_variables(loopback: &Loopback, variables: &str, arguments: &str) -> Command {
    let controller = loopback.controller_address();
    let mut command = Netns::machine()
        .swml(&format!("allreduce --controller {controller} --elements 10 --json {arguments}"));
    command.envs(variables.split_whitespace().map(|variable| variable.split_once('=').unwrap()));
    command
}

#[test]
fn launchers_give_the_rank_the_worker_count_and_the_name() {
    let loopback = Loopback::claim();
    let daemon = loopback.serve("--idle-sleep 0");
    let torchrun = "RANK={} WORLD_SIZE=2 TORCHELASTIC_RUN_ID=x";
    let mpirun = "OMPI_COMM_WORLD_RANK={} OMPI_COMM_WORLD_SIZE=2 PMIX_NAMESPACE=a";
    let launches = [
        (format!("{torchrun} SWML_JOB=variable"), "", "variable"),
        (format!("{torchrun} SWML_JOB=variable"), "--job flag", "flag"),
        ("RANK={} WORLD_SIZE=2".into(), "", "default"),
        (
            "SLURM_PROCID={} SLURM_STEP_NUM_TASKS=2 SLURM_JOB_ID=7 SLURM_STEP_ID=3".into(),
            "",
            "slurm-7.3",
        ),
        (format!("{mpirun} OMPI_MCA_orte_precondition_transports=b-c"), "", "mpi-a-b"),
        ("PMIX_RANK={} PMIX_NAMESPACE=b".into(), "--workers 2 --job pmix", "pmix"),
    ];
    in_parallel(launches, |_, (variables, arguments, name): (String, _, _)| {
        in_parallel(0..2, |rank, _| {
            let variables = variables.replace("{}", &rank.to_string());
            let report = Process::run(with_variables(&loopback, &variables, arguments)).json();
            assert_eq!((&report["rank"], &report["workers"]), (&rank.into(), &2.into()));
        });
        daemon.wait_for_log(&format!("{name:?}"));
    });
    for (variables, phrase) in
        [("", "--rank or --workers"), ("RANK=x WORLD_SIZE=2", "RANK is \"x\"")]
    {
        Process::run(with_variables(&loopback, variables, "")).failure(&[phrase]);
    }
}

#[test]
fn a_job_of_several_ranks_is_refused_without_a_name() {
    let loopback = Loopback::claim();
    let _daemon = loopback.serve("--idle-sleep 0");
    let join = |workers| {
        let place = (0, workers);
        try_join(&Netns::machine(), loopback.controller_address(), place, |options| {
            options.fallback_job = None;
        })
    };
    let error = join(2).unwrap_err();
    assert!(matches!(error, Error::Invalid(_)), "{error}");
    assert_says(&error, &["no name", "SWML_JOB"]);
    in_parallel(0..3, |_, _| check_sums(&mut [join(1).unwrap()], &[10]));
}

#[test]
fn a_token_guards_named_jobs_and_is_never_shown() {
    let (loopback, file) = (Loopback::claim(), NamedTempFile::new().unwrap());
    fs::write(&file, "sesame\n").unwrap();
    let daemon =
        loopback.serve(&format!("--token-file {} --log-level debug", file.path().display()));
    let start = |variables, arguments: &str| {
        Process::spawn(with_variables(&loopback, variables, arguments))
    };
    let mut first = start("SWML_TOKEN=sesame", "--rank 0 --workers 2");
    daemon.wait_for_log("worker joined");
    // These claim the same rank, which must not fail the job.
    for (variables, phrase) in [("", "has none"), ("SWML_TOKEN=sesam", "is wrong")] {
        let error =
            start(variables, "--rank 0 --workers 2").wait().failure(&["SWML_TOKEN", phrase]);
        assert!(!error.contains("sesam"), "{error}");
    }
    start("SWML_TOKEN=sesame", "--rank 1 --workers 2").wait().success();
    first.wait().success();
    start("", "--rank 0 --workers 1 --tofino-format").wait().success();
    assert!(!daemon.log().contains("sesam"));
}
