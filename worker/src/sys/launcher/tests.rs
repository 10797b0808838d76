use super::{lineage::Process, *};

const SBATCH: &str = "SLURM_JOB_ID=123 SLURM_PROCID=0 SLURM_NTASKS=16";
const POD: &str = "RANK=0 WORLD_SIZE=1 MASTER_ADDR=trainer-0 MASTER_PORT=23456";
const TORCHRUN: &str =
    "RANK=5 WORLD_SIZE=8 TORCHELASTIC_RUN_ID=bert MASTER_ADDR=node1 MASTER_PORT=1234";
const MPIRUN: &str = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=8 PMIX_RANK=3 \
                      PMIX_NAMESPACE=779485185 OMPI_MCA_orte_precondition_transports=07e3-e4d6";
const HYDRA: &str = "PMI_RANK=6 PMI_SIZE=8 MPI_LOCALNRANKS=4";
const PRRTE: &str = "PMIX_RANK=7 PMIX_NAMESPACE=prte@1 PRTE_LAUNCHED=1";

fn srun(rank: usize, tasks: usize) -> String {
    format!(
        "{SBATCH} SLURM_STEP_ID=4 SLURM_PROCID={rank} SLURM_STEP_NUM_TASKS={tasks} \
         PMIX_RANK={rank} PMIX_NAMESPACE=slurm.pmix.123.4"
    )
}

/// A process for each layer, with the layer's number as its id, which inherits from those before.
fn launch(layers: &[&str]) -> Launch {
    let variables = |count| Variables::parse(layers[..count].iter().flat_map(|it| it.split(' ')));
    let process =
        |count| Process { pid: count as u32, started: Duration::ZERO, variables: variables(count) };
    let lineage = Lineage((0..=layers.len()).rev().map(process).collect());
    Launch { variables: variables(layers.len()), lineage }
}

fn place(layers: &[&str]) -> Option<Place> {
    launch(layers).place().unwrap()
}

fn joiner(rank: usize, workers: usize) -> Joiner<'static> {
    Joiner {
        rank,
        workers,
        began: Instant::now(),
        timeout: Duration::ZERO,
        is_cancelled: &|| false,
    }
}

fn name(layers: &[&str], rank: usize) -> Option<String> {
    launch(layers).name(None, &joiner(rank, 8)).unwrap()
}

#[test]
fn the_innermost_launcher_gives_the_rank_and_the_count() {
    let step = srun(1, 2);
    let all = [(POD, 0, 1), (TORCHRUN, 5, 8), (MPIRUN, 3, 8), (HYDRA, 6, 8), (&step, 1, 2)];
    for (inner, rank, count) in all {
        for (outer, ..) in all {
            assert_eq!(place(&[outer, inner, ""]), Some((rank, Some(count))), "{inner} in {outer}");
        }
    }
    assert_eq!(place(&[&step, PRRTE]), Some((7, None)));
    assert_eq!(place(&[&step, "WORLD_SIZE=8 RANK="]), Some((1, Some(2))));
    for no_launch in ["", "RANK=gold", SBATCH, &format!("{step} SLURM_STEP_ID=4294967290")] {
        assert_eq!(place(&[no_launch]), None, "{no_launch}");
    }
}

#[test]
fn variables_that_came_together_have_the_usual_order_or_are_refused() {
    let together = |layers: &[&str]| launch(&[&layers.join(" ")]).place();
    let step = srun(1, 2);
    assert_eq!(together(&[&step, MPIRUN, TORCHRUN]).unwrap(), Some((5, Some(8))));
    assert_eq!(together(&[&step, MPIRUN]).unwrap(), Some((3, Some(8))));
    assert_eq!(together(&[TORCHRUN, &step, "SLURM_TASK_PID=1"]).unwrap(), Some((1, Some(2))));
    assert_eq!(together(&[&step, "RANK=1 WORLD_SIZE=2"]).unwrap(), Some((1, Some(2))));
    let error = together(&[POD, &step]).unwrap_err().to_string();
    assert!(error.contains("RANK=0 WORLD_SIZE=1") && error.contains("SLURM_PROCID=1"), "{error}");
    assert!(together(&[TORCHRUN, POD, MPIRUN]).is_err(), "each rank would be a job by itself");
}

#[test]
fn a_process_that_has_set_its_title_still_finds_its_launcher() {
    let mut launch = launch(&[TORCHRUN, MPIRUN]);
    launch.lineage.0[0].variables = Variables::default();
    assert_eq!(launch.place().unwrap(), Some((3, Some(8))));
}

#[test]
fn a_variable_that_is_no_number_is_named() {
    let error = |layer| launch(&[layer]).place().unwrap_err().to_string();
    assert!(error("RANK=-1 WORLD_SIZE=2").starts_with("RANK is \"-1\""));
    assert!(error("RANK=1 WORLD_SIZE=two").starts_with("WORLD_SIZE is \"two\""));
}

#[test]
fn a_slurm_step_and_open_mpis_key_name_a_job() {
    let step = srun(1, 8);
    for inside in ["", "RANK=1 WORLD_SIZE=8", "SLURM_RESTART_COUNT=0", TORCHRUN] {
        assert_eq!(name(&[&step, inside], 1).unwrap(), "slurm-123.4", "{inside}");
    }
    let with_pmi = format!("{step} PMI_RANK=1 PMI_SIZE=8 PMI_JOBID=123.4");
    assert_eq!(name(&[&with_pmi], 1).unwrap(), "slurm-123.4");
    let requeued = name(&["SLURM_RESTART_COUNT=2 SLURM_CLUSTER_NAME=lab", &step], 1);
    assert_eq!(requeued.unwrap(), "slurm-123.4-restart2@lab");
    for outside in [SBATCH, POD, &srun(3, 8)] {
        assert_eq!(name(&[outside, MPIRUN], 3).unwrap(), "mpi-779485185-07e3", "{outside}");
    }
}

#[test]
fn the_ranks_of_a_job_that_the_user_has_named_may_be_in_any_order() {
    let name = |workers| launch(&[&srun(1, 8)]).name(Some("mine"), &joiner(2, workers));
    assert_eq!([name(8).unwrap(), name(16).unwrap()], [Some("slurm-123.4".into()), None]);
}

#[test]
fn nothing_that_two_launches_can_have_in_common_names_a_job() {
    let guesses: [(&[&str], _); 11] = [
        (&[], 0),
        (&[SBATCH], 0),
        (&[&srun(0, 1)], 0),
        (&[&srun(1, 8)], 2),
        (&[POD, "WORLD_SIZE=8"], 0),
        (&[SBATCH, TORCHRUN], 5),
        (&[&srun(5, 8), TORCHRUN, "TORCHELASTIC_USE_AGENT_STORE=False"], 5),
        (&[&srun(6, 8), HYDRA], 6),
        (&[SBATCH, PRRTE], 7),
        (&[MPIRUN, "OMPI_MCA_orte_precondition_transports="], 3),
        (&[MPIRUN, "PRTE_LAUNCHED=1"], 3),
    ];
    for (layers, rank) in guesses {
        assert_eq!(name(layers, rank), None, "{layers:?}");
    }
}

#[test]
fn the_lineage_begins_with_this_process_and_its_parent() {
    let Lineage(processes) = Lineage::of_this_process();
    let ids = [std::process::id(), std::os::unix::process::parent_id()];
    assert_eq!([processes[0].pid, processes[1].pid], ids);
    assert_eq!(processes[0].variables.get("PATH"), std::env::var("PATH").ok().as_deref());
    assert!(processes[1].started <= processes[0].started && processes[0].age().is_some());
}

#[test]
fn rank_0_is_on_the_first_node_of_a_slurm_list() {
    let lists = ["gpu[03-05,08],cpu1", "a,b[1-2]", "r[2,4]n[7-9].lab", "solo"];
    assert_eq!(lists.map(first_node), ["gpu03", "a", "r2n7.lab", "solo"]);
}

#[test]
fn the_innermost_launcher_counts_the_ranks_on_a_host() {
    let step = srun(1, 20) + " SLURM_STEP_TASKS_PER_NODE=8(x2),4";
    let count = |layers: &[&str]| launch(layers).ranks_on_host();
    assert_eq!(
        [count(&[&step]), count(&[&step, TORCHRUN, "LOCAL_WORLD_SIZE=4"])],
        [Some(8), Some(4)]
    );
    assert_eq!([count(&[]), count(&[TORCHRUN, "LOCAL_WORLD_SIZE=0"])], [None; 2]);
}
