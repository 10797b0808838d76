//! Has launchers bring the variables to other nodes. srun and MPICH do so unasked.

use std::env;

use anyhow::Result;

use super::{
    cache, nccl,
    variables::{Changes, names},
};

const OPEN_MPI_LIST: &str = "OMPI_MCA_mca_base_env_list";
const OPEN_MPI_PATTERNS: &str = "PMIX_MCA_pmdl_ompi_include_envars";

/// DeepSpeed exports whatever starts with `PYTHON`, and the start-up hook restores the names.
/// On GPUs it also exports what starts with `NCCL`.
pub fn through_deepspeed(changes: &mut Changes) {
    // An outer `swml run` may have copied a variable that has been unset since.
    for copy in names("PYTHON_SWML_") {
        changes.set(&copy, "");
    }
    // The values go into command lines, which every user can read.
    for name in names("SWML_").into_iter().filter(|name| name != "SWML_TOKEN") {
        changes.set(&format!("PYTHON_{name}"), env::var_os(name).unwrap_or_default());
    }
}

/// Over ssh, Open MPI brings only the variables that it is told to.
pub fn through_open_mpi(changes: &mut Changes) -> Result<()> {
    let paths = ["PYTHONPATH", "LD_PRELOAD", nccl::VARIABLE];
    let paths = paths.into_iter().filter(|it| env::var_os(it).is_some());
    let names: Vec<_> = names("SWML_").into_iter().chain(paths.map(String::from)).collect();

    // Open MPI 4 refuses to have both this list and any `-x`.
    if env::var_os(OPEN_MPI_LIST).is_some() {
        let separator = env::var(format!("{OPEN_MPI_LIST}_delimiter")).unwrap_or(";".into());
        changes.extend(OPEN_MPI_LIST, &separator, &names);
        return Ok(());
    }

    // This is for Open MPI 5, and replaces its default.
    if env::var_os(OPEN_MPI_PATTERNS).is_none() {
        changes.set(OPEN_MPI_PATTERNS, "OMPI_*");
    }
    changes.extend(OPEN_MPI_PATTERNS, ",", &names);

    // Open MPI 4 takes further options from a file.
    let options: String = names.iter().map(|name| format!("-x {name}\n")).collect();
    let file = cache::store(&[("open-mpi.conf", &options)])?.join("open-mpi.conf");
    changes.extend("OMPI_MCA_mca_base_envar_file_prefix", ",", &[file]);
    Ok(())
}
