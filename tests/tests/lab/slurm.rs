//! `config/swml.sbatch` on real Slurm, submitted by a user without privileges.

use swml_tests::{Netns, Process, has_program, has_root, prepared};

use crate::{
    sandbox::{CONFIG, Sandbox},
    shares::{assert_daemon_reduced, assert_ranks_used},
};

const AS_USER: &str = "TMPDIR=$PWD/tmp setpriv --reuid=nobody --regid=nogroup --clear-groups";
const SBATCH: &str = "sbatch --chdir=job --output=../log/job-%j";
const DAEMONS: [&str; 2] = ["198.18.0.3", "198.18.0.4"];

/// It keeps the daemons' metrics, which end with the job.
const JOB: &str = r#"set -e
srun hostname >hosts
srun --output=rank-%t.json --error=../log/rank-%t swml allreduce --json
for daemon in $(echo $SWML_CONTROLLER | tr , " "); do
    busybox wget -q -O $daemon.txt http://$daemon:9464/metrics
done"#;

fn start_slurm() -> Option<Sandbox> {
    let programs = ["slurmctld", "slurmd", "sbatch", "munged", "busybox"];
    if !(has_root() && programs.into_iter().all(has_program)) {
        return None;
    }
    let slurm = Sandbox::start("slurm", &[]);
    slurm.sh(&format!(
        "mkdir job tmp; chmod 777 job tmp log; cp '{CONFIG}/swml.sbatch' .
         echo '{JOB}' >job/run; echo 'metrics = \"0.0.0.0:9464\"' >job/swml.toml"
    ));
    Some(slurm)
}

/// A daemon removes its socket only if it stops in good order.
#[track_caller]
fn assert_cleaned_up(slurm: &Sandbox) {
    slurm.wait_until("queue=$(squeue --noheader) && test -z \"$queue\"");
    assert_eq!(slurm.sh("pgrep --list-full --exact --runstates D,R,S swml || true; ls tmp"), "");
}

#[test]
fn a_job_is_spread_over_daemons_on_the_spare_nodes() {
    let Some(slurm) = start_slurm() else { return };
    for allocation in [
        "--nodes=4 --ntasks-per-node=2 swml.sbatch --spare 2",
        "--nodelist=node[1-2] --nodes=2 --ntasks-per-node=2 : --nodelist=node[3-4] --nodes=2 swml.sbatch",
    ] {
        slurm.sh(&format!("{AS_USER} {SBATCH} {allocation} --config swml.toml sh run"));
        assert_cleaned_up(&slurm);
        assert_eq!(slurm.sh("sort job/hosts"), "node1\nnode1\nnode2\nnode2\n");
        for daemon in DAEMONS {
            assert_daemon_reduced(&slurm.sh(&format!("cat job/{daemon}.txt")));
        }
        assert_ranks_used(&slurm.sh("cat job/*.json; rm job/*.json job/*.txt"), 4, &DAEMONS);
    }
    // Rank 0 says what it waits for, and so under which name.
    slurm.sh("echo 'test $SLURM_PROCID = 1 || swml allreduce --timeout 3' >job/lonely");
    let arguments = "--nodes=3 --ntasks-per-node=1 swml.sbatch --spare 1 srun sh lonely";
    let output = outcome(&slurm, arguments);
    assert!(output.contains("\"slurm-"), "{output}");
}

/// Runs the script to its end, and returns the job's output and its exit status.
fn outcome(slurm: &Sandbox, arguments: &str) -> String {
    let id = slurm.sh(&format!("{AS_USER} {SBATCH} --parsable {arguments}"));
    assert_cleaned_up(slurm);
    slurm.sh(&format!("scontrol show job {0}; cat log/job-{0}", id.trim()))
}

#[test]
fn each_workers_node_keeps_the_tasks_and_gpus_that_it_was_allocated() {
    let Some(slurm) = start_slurm().filter(|_| has_program("mpirun")) else { return };
    // On the first node, mpirun's ranks are in no step, and see the batch script's GPUs.
    slurm.sh("echo 'echo task $(hostname) ${SLURM_STEP_ID:+$CUDA_VISIBLE_DEVICES}' >job/task");
    // Each string is one task on each node, and has the GPUs that it sees.
    let cases: &[(&str, &str, &[&str])] = &[
        ("--ntasks=4", "srun", &[""]),
        ("--ntasks=8 --exclusive --distribution=plane=2 --mem=100", "srun", &["", ""]),
        ("--ntasks=8 --ntasks-per-node=2 --cpus-per-task=2 --mem-per-cpu=100", "srun", &["", ""]),
        ("--ntasks=8 --overcommit", "srun", &["", ""]),
        ("--ntasks=8 --exclusive", "mpirun", &["", ""]),
        ("--exclusive", "mpirun", &["", "", "", ""]),
        ("--gpus=8", "srun", &["0,1"]),
        ("--gpus=4 --ntasks-per-node=2", "srun", &["0", "0"]),
        ("--gpus=8 --ntasks-per-gpu=1", "srun", &["0", "1"]),
        ("--gpus-per-task=1 --ntasks-per-node=2", "srun", &["0", "1"]),
        ("--gpus-per-node=2 --ntasks-per-gpu=1", "srun", &["0", "1"]),
        ("--gres=gpu:2 --cpus-per-gpu=2 --mem-per-gpu=100", "srun", &["0,1"]),
    ];
    let check = |arguments: &str, nodes: usize, tasks: &[&str]| {
        let output = outcome(&slurm, &format!("{arguments} sh task"));
        let mut started: Vec<_> = output.lines().filter(|it| it.starts_with("task ")).collect();
        started.sort_unstable();
        let on = |node| tasks.iter().map(move |gpus| format!("task node{node} {gpus}"));
        let expected: Vec<_> = (1..=nodes).flat_map(on).collect();
        assert!(started.into_iter().eq(expected.iter().map(|it| it.trim_end())), "{output}");
    };
    for (options, launcher, tasks) in cases {
        check(&format!("--nodes=4 {options} swml.sbatch --spare 1 {launcher}"), 3, tasks);
    }
    let workers = "--nodelist=node[1-2] --nodes=2 --gpus=4 --ntasks-per-gpu=1 --mem=3000";
    check(&format!("{workers} : --nodes=2 --mem=100 swml.sbatch srun"), 2, &["0", "1"]);
}

#[test]
fn a_total_that_cannot_be_divided_is_refused_before_anything_starts() {
    let Some(slurm) = start_slurm() else { return };
    for (options, fix) in [
        ("--nodes=4 --ntasks=6", "--ntasks-per-node instead"),
        ("--nodes=4 --ntasks=6 --ntasks-per-node=2", "drop --ntasks"),
        ("--nodes=4 --gpus=5", "--gpus-per-node instead"),
        ("--distribution=arbitrary --nodelist=node4,node1", "give it to srun"),
    ] {
        let output = outcome(&slurm, &format!("{options} swml.sbatch --spare 1 true"));
        assert!(output.contains("ExitCode=2:0") && output.contains(fix), "{output}");
        assert!(!output.contains("have started"), "{output}");
    }
}

#[test]
fn a_job_without_spare_nodes_runs_on_embedded_shares() {
    let Some(slurm) = start_slurm() else { return };
    let job = "srun --output=rank-%t.json --error=../log/rank-%t swml allreduce --embed --json";
    slurm.sh(&format!("{AS_USER} {SBATCH} --wait --nodes=2 --ntasks-per-node=2 swml.sbatch {job}"));
    assert_ranks_used(&slurm.sh("cat job/*.json"), 4, &[]);
}

#[test]
fn nothing_is_left_of_a_job_that_fails_or_is_cancelled() {
    let Some(slurm) = start_slurm() else { return };
    for (arguments, status, says) in [
        ("--spare 2 srun sh -c 'exit 7'", 7, "2 of 2 daemons have started"),
        ("--spare 2 --interface absent0 true", 2, "no daemon has started"),
        ("--spare 4 true", 2, "leaves none of the 4 nodes"),
    ] {
        let outcome = outcome(&slurm, &format!("--nodes=4 swml.sbatch {arguments}"));
        assert!(outcome.contains(&format!("ExitCode={status}:0")), "{outcome}");
        assert!(outcome.contains(says), "{outcome}");
    }

    let job = "--spare 2 srun swml allreduce --elements 1000 --delay 100 --iterations 3000";
    let id = slurm.sh(&format!("{AS_USER} {SBATCH} --parsable --nodes=4 swml.sbatch {job}"));
    let id = id.trim();
    slurm.wait_until(&format!("grep 'rank 1 of 2' log/job-{id}"));
    let jobs = slurm.sh(&format!(
        "{AS_USER} srun --jobid={id} --overlap --nodes=1 --ntasks=1 --nodelist=node3 \
         swml show jobs --admin-socket tmp/swml-{id}-node3.sock"
    ));
    assert!(jobs.contains("2/2"), "{jobs}");
    slurm.sh(&format!("scancel {id}"));
    assert_cleaned_up(&slurm);
}

#[test]
fn a_job_outlives_a_spare_node_and_is_requeued_without_a_workers_node() {
    let Some(slurm) = start_slurm() else { return };
    let job = "--spare 2 srun swml allreduce --elements 100000 --delay 100 --iterations 3000";
    let id = slurm.sh(&format!("{AS_USER} {SBATCH} --parsable --nodes=4 swml.sbatch {job}"));
    let id = id.trim();
    slurm.wait_until(&format!("grep 'rank 1 of 2' log/job-{id}"));

    // Slurm ends the job's processes on a node that it takes for dead, and can still reach.
    slurm.sh("scontrol update NodeName=node4 State=DOWN Reason=test");
    let jobs = format!("swml show jobs --json --admin-socket tmp/swml-{id}-node3.sock");
    slurm.wait_until(&format!("{jobs} | grep -E '\"share\": ?1'"));
    let state = format!("squeue --noheader --jobs={id} --format=%T");
    assert_eq!(slurm.sh(&state), "RUNNING\n");

    slurm.sh("scontrol update NodeName=node2 State=DOWN Reason=test");
    slurm.wait_until(&format!("{state} | grep PENDING"));
}

#[test]
fn a_job_runs_without_a_daemon_that_cannot_start() {
    let Some(slurm) = start_slurm() else { return };
    let other = "nsenter --net=/run/netns/node3 swml serve --backend udp --interface data0";
    let _other = Process::spawn(slurm.command(other));
    slurm.wait_until("swml show ports");
    slurm.sh(&format!(
        "{AS_USER} {SBATCH} --wait --nodes=4 swml.sbatch --spare 2 srun swml allreduce"
    ));
    let output = slurm.sh("cat log/job-*");
    assert!(output.contains("1 of 2 daemons have started: 198.18.0.4\n"), "{output}");
}

#[test]
fn swml_run_around_srun_reaches_every_nodes_pytorch() {
    let Some(slurm) = start_slurm().filter(|_| has_program("micromamba")) else { return };
    let tests = concat!(env!("CARGO_MANIFEST_DIR"), "/python");
    let (pytorch, site) = (prepared("pytorch"), Netns::machine().sh(&format!("{tests}/install")));
    // The sandbox's home is open to all users, and this cache may have the compiled back end.
    let cache = pytorch.ancestors().nth(2).unwrap();
    slurm.sh(&format!(
        "cat >job/train <<'END'
set -e
export XDG_CACHE_HOME={cache:?} PYTHONPATH={site:?} GLOO_SOCKET_IFNAME=data0
swml run --no-embed -- srun {pytorch:?}/bin/python -m torch.distributed.run --nnodes 2 \
    --rdzv-backend c10d --rdzv-endpoint node1 {tests}/unedited/sum.py gloo
busybox wget -q -O metrics.txt http://$SWML_CONTROLLER:9464/metrics
END
         for n in 1 2 3; do echo 198.18.0.$n node$n; done >>/etc/hosts
         {SBATCH} --wait --nodes=3 --ntasks-per-node=1 swml.sbatch --spare 1 --config swml.toml sh train",
        site = site.trim()
    ));
    assert_daemon_reduced(&slurm.sh("cat job/metrics.txt"));
    slurm.sh("grep 'swml: 2 ranks.* 1 daemon' log/job-*");
}
