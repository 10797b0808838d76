use super::*;

const SBATCH: &str = "SLURM_JOB_ID=123 SLURM_PROCID=0 SLURM_NTASKS=16";
const TORCHRUN: &str = "RANK=5 WORLD_SIZE=8 GROUP_WORLD_SIZE=2 TORCHELASTIC_RUN_ID=none \
                        MASTER_ADDR=node1 MASTER_PORT=29500 HOSTNAME=node2";
const MPIRUN: &str =
    "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=8 PMIX_RANK=3 PMIX_NAMESPACE=779485185";
const HYDRA: &str = "PMI_RANK=6 PMI_SIZE=8";

fn srun(tasks: usize) -> String {
    format!(
        "{SBATCH} SLURM_STEP_ID=4 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS={tasks} \
         PMIX_RANK=1 PMIX_NAMESPACE=slurm.pmix.123.4"
    )
}

/// Later assignments win, as an inner launcher's do.
fn env(layers: &[&str]) -> impl Fn(&str) -> Option<String> + use<> {
    let all = layers.join(" ");
    move |name| {
        all.rsplit(' ').find_map(|word| Some(word.strip_prefix(name)?.strip_prefix('=')?.into()))
    }
}

fn name(layers: &[&str]) -> String {
    job_name(&env(layers), 8)
}

#[test]
fn the_innermost_launcher_gives_the_rank_and_the_count() {
    let place = |layers: &[&str]| (rank(&env(layers)).unwrap(), workers(&env(layers)).unwrap());
    assert_eq!(place(&[&srun(2)]), (Some(1), Some(2)));
    assert_eq!(place(&[&srun(2), TORCHRUN]), (Some(5), Some(8)));
    assert_eq!(place(&[&srun(2), MPIRUN]), (Some(3), Some(8)));
    assert_eq!(place(&[&srun(2), HYDRA]), (Some(6), Some(8)));
    assert_eq!(place(&[MPIRUN, TORCHRUN]), (Some(5), Some(8)));
    assert_eq!(place(&[&srun(2), "PMIX_RANK=7 PMIX_NAMESPACE=prte@1"]), (Some(7), None));
    assert_eq!(place(&[&srun(2), "WORLD_SIZE=8 RANK="]), (Some(1), Some(2)));
    for no_launch in ["", "RANK=gold", SBATCH, &format!("{SBATCH} SLURM_STEP_ID=4294967290")] {
        assert_eq!(place(&[no_launch]), (None, None), "{no_launch}");
    }
}

#[test]
fn a_variable_that_is_no_number_is_named() {
    let env = env(&["RANK=-1 WORLD_SIZE=two"]);
    assert!(matches!(rank(&env), Err(Error::Invalid(why)) if why.starts_with("RANK is \"-1\"")));
    assert!(workers(&env).unwrap_err().to_string().starts_with("WORLD_SIZE is \"two\""));
}

#[test]
fn each_launch_has_its_name() {
    assert_eq!(name(&[]), "default");
    assert_eq!(name(&[&srun(8), "SWML_JOB=mine"]), "mine");
    assert_eq!(name(&[&srun(8), "SWML_JOB=\t"]), "slurm-123.4");
    assert_eq!(name(&[&srun(8), HYDRA]), "slurm-123.4");
    assert_eq!(name(&[SBATCH]), "slurm-123");
    assert_eq!(name(&[SBATCH, MPIRUN]), "mpi-779485185");
    assert_eq!(name(&["PMIX_RANK=7 PMIX_NAMESPACE=prte@1"]), "mpi-prte@1");
    assert_eq!(name(&[TORCHRUN]), "default");
    assert_eq!(name(&[TORCHRUN, "MASTER_PORT=1234"]), "torchrun:1234");
    assert_eq!(name(&[TORCHRUN, "GROUP_WORLD_SIZE=1"]), "torchrun-node2:29500");
    assert_eq!(name(&[SBATCH, TORCHRUN, "TORCHELASTIC_RUN_ID=bert"]), "torchrun-bert:29500");
    assert_eq!(name(&[&srun(2), TORCHRUN]), "slurm-123.4:29500");
    assert_eq!(name(&[&srun(2), TORCHRUN, "GROUP_WORLD_SIZE=1"]), "slurm-123-node2:29500");
}

#[test]
fn the_nodes_of_a_launch_agree() {
    let other_node = "MASTER_ADDR=localhost HOSTNAME=node1 TORCHELASTIC_RESTART_COUNT=1";
    for launch in ["MASTER_PORT=1234", "TORCHELASTIC_RUN_ID=bert", SBATCH, &srun(2)] {
        assert_eq!(name(&[TORCHRUN, launch]), name(&[TORCHRUN, launch, other_node]));
    }
    for size in ["OMPI_COMM_WORLD_SIZE=8", "OMPI_COMM_WORLD_SIZE=9"] {
        assert_eq!(name(&[SBATCH, MPIRUN, size]), name(&[&srun(8), MPIRUN, size]));
    }
}

#[test]
fn ranks_that_are_launched_one_by_one_meet() {
    let torchrun = "RANK=0 WORLD_SIZE=1 TORCHELASTIC_RUN_ID=4f1c MASTER_PORT=40001";
    assert_eq!(name(&[&srun(1)]), "slurm-123");
    assert_eq!(name(&[torchrun]), "default");
    assert_eq!(name(&[&srun(8), torchrun]), "slurm-123.4");
    assert_eq!(name(&[MPIRUN, "OMPI_COMM_WORLD_SIZE=1"]), "default");
    assert_eq!(name(&[&srun(1), TORCHRUN]), "slurm-123:29500");
}

#[test]
fn any_run_id_gives_a_valid_name_of_its_own() {
    let long = "é".repeat(100);
    let ids = [format!("{long}1"), format!("{long}2"), "a\nb".into(), "a\tb".into()];
    let names = ids.map(|id| name(&[TORCHRUN, &format!("TORCHELASTIC_RUN_ID={id}")]));
    for name in &names {
        assert!(name.len() <= MAX_JOB_NAME_LEN && !name.contains(char::is_control), "{name}");
    }
    assert!(names[0] != names[1] && names[2] != names[3]);
}

#[test]
fn rank_0_is_on_the_first_node_of_a_slurm_list() {
    let lists = ["gpu[03-05,08],cpu1", "a,b[1-2]", "r[2,4]n[7-9].lab", "solo"];
    assert_eq!(lists.map(first_node), ["gpu03", "a", "r2n7.lab", "solo"]);
}

#[test]
fn the_innermost_launcher_counts_the_ranks_on_a_host() {
    let step = srun(20) + " SLURM_STEP_TASKS_PER_NODE=8(x2),4";
    let count = |layers: &[&str]| ranks_on_host(&env(layers));
    assert_eq!(
        [count(&[&step]), count(&[&step, TORCHRUN, "LOCAL_WORLD_SIZE=4"])],
        [Some(8), Some(4)]
    );
    assert_eq!([count(&[]), count(&[TORCHRUN, "LOCAL_WORLD_SIZE=0"])], [None; 2]);
}
