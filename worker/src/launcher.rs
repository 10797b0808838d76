//! What a launcher's environment variables say: the rank, the worker count and a name for the job.
//!
//! Launchers nest, and an outer one's variables are inherited. They are looked for from the inside
//! out: torchrun, then an MPI launcher, then Slurm's `srun`.

#[cfg(test)]
mod tests;

use swml_limits::MAX_JOB_NAME_LEN;
use swml_wire::native::DEFAULT_JOB;

use crate::Error;

/// Looks up an environment variable.
pub type Env<'a> = &'a dyn Fn(&str) -> Option<String>;

/// Slurm numbers batch scripts and `salloc`'s shells from here up.
const FIRST_SPECIAL_STEP: u32 = 0xffff_fff0;
/// The defaults of `--master-port` and of the c10d rendezvous, which tell no launches apart.
const DEFAULT_TORCHRUN_PORTS: [&str; 2] = ["29500", "29400"];

/// This process's rank, if a launcher started it.
pub fn rank(env: Env) -> Result<Option<usize>, Error> {
    number(env, Launcher::innermost(env).map(Launcher::rank_variable))
}

/// The host of rank 0, and perhaps a port, if the user or the launcher has said.
pub fn rendezvous(env: Env) -> Option<String> {
    let given = text(env, "SWML_RENDEZVOUS").or_else(|| text(env, "MASTER_ADDR"));
    given.or_else(|| text(env, "SLURM_STEP_NODELIST").map(|list| first_node(&list)))
}

/// The first host of a Slurm list, such as `gpu03` of `gpu[03-05,08],cpu1`.
fn first_node(list: &str) -> String {
    let first_of_range = |part: &str| match part.split_once(']') {
        Some((range, rest)) => [range.split([',', '-']).next().unwrap_or(range), rest].concat(),
        None => part.into(),
    };
    let hosts: String = list.split('[').map(first_of_range).collect();
    hosts.split(',').next().unwrap_or(&hosts).into()
}

/// The number of ranks, if the launcher that gives the [`rank`] tells it.
pub fn workers(env: Env) -> Result<Option<usize>, Error> {
    number(env, Launcher::innermost(env).and_then(Launcher::size_variable))
}

/// How many ranks the launcher has started on this host. Slurm tells that only of the first host.
pub fn ranks_on_host(env: Env) -> Option<usize> {
    let told = text(env, Launcher::innermost(env)?.local_size_variable()?)?;
    told.split(['(', ',']).next()?.parse().ok().filter(|&count| count > 0)
}

/// A name that is the same on all `workers` ranks of a launch, and if possible on no others.
///
/// A launch of another size is only a part of the job, so its identity is left out.
pub fn job_name(env: Env, workers: usize) -> String {
    if let Some(name) = text(env, "SWML_JOB") {
        return name;
    }
    let name = if Launcher::Torchrun.is_present(env) && Launcher::Torchrun.spans(env, workers) {
        torchrun_name(env)
    } else {
        cluster_name(env, workers)
    };
    name.map_or(DEFAULT_JOB.into(), |name| fit(&name))
}

#[derive(Clone, Copy)]
enum Launcher {
    Torchrun,
    OpenMpi,
    /// MPICH's Hydra and its descendants.
    Pmi,
    Pmix,
    Srun,
}

impl Launcher {
    fn innermost(env: Env) -> Option<Self> {
        let all = [Self::Torchrun, Self::OpenMpi, Self::Pmi, Self::Pmix, Self::Srun];
        all.into_iter().find(|launcher| launcher.is_present(env))
    }

    fn rank_variable(self) -> &'static str {
        match self {
            Self::Torchrun => "RANK",
            Self::OpenMpi => "OMPI_COMM_WORLD_RANK",
            Self::Pmi => "PMI_RANK",
            Self::Pmix => "PMIX_RANK",
            Self::Srun => "SLURM_PROCID",
        }
    }

    fn size_variable(self) -> Option<&'static str> {
        match self {
            Self::Torchrun => Some("WORLD_SIZE"),
            Self::OpenMpi => Some("OMPI_COMM_WORLD_SIZE"),
            Self::Pmi => Some("PMI_SIZE"),
            Self::Pmix => None,
            Self::Srun => Some("SLURM_STEP_NUM_TASKS"),
        }
    }

    fn local_size_variable(self) -> Option<&'static str> {
        match self {
            Self::Torchrun => Some("LOCAL_WORLD_SIZE"),
            Self::OpenMpi => Some("OMPI_COMM_WORLD_LOCAL_SIZE"),
            Self::Pmi => Some("MPI_LOCALNRANKS"),
            Self::Pmix => None,
            Self::Srun => Some("SLURM_STEP_TASKS_PER_NODE"),
        }
    }

    fn is_present(self, env: Env) -> bool {
        let has_rank = text(env, self.rank_variable()).is_some();
        has_rank
            && match self {
                // `RANK` alone is too common a name to mean anything.
                Self::Torchrun => text(env, "WORLD_SIZE").is_some(),
                Self::OpenMpi | Self::Pmi => true,
                // Slurm's own variables say the same as its PMIx plugin's, and give the size too.
                Self::Pmix => !text(env, "PMIX_NAMESPACE").is_some_and(|n| n.starts_with("slurm.")),
                // A batch script has a rank and a task count too, but is a single process.
                Self::Srun => slurm_step(env).is_some(),
            }
    }

    /// Whether it started `size` processes, for all that it tells.
    fn spans(self, env: Env, size: usize) -> bool {
        number(env, self.size_variable()).is_ok_and(|told| told.is_none_or(|told| told == size))
    }
}

/// Neither `MASTER_ADDR` nor the restart count is used, since both can differ between nodes: each
/// may spell `--master-addr` in its own way, and only a node whose ranks failed counts a restart.
fn torchrun_name(env: Env) -> Option<String> {
    let port = text(env, "MASTER_PORT");
    let with_port = |name: String| match &port {
        Some(port) => format!("{name}:{port}"),
        None => name,
    };
    if let Some(id) = text(env, "TORCHELASTIC_RUN_ID").filter(|id| id != "none") {
        return Some(with_port(format!("torchrun-{id}")));
    }
    // An outer launcher started one torchrun for each node.
    let count = |name| text(env, name).and_then(|count| count.parse::<usize>().ok());
    let nodes = count("GROUP_WORLD_SIZE");
    let outer = cluster_name(env, nodes.or(count("WORLD_SIZE"))?);
    let host = text(env, "HOSTNAME").filter(|_| nodes == Some(1));
    match (outer, host) {
        (Some(outer), Some(host)) => Some(with_port(format!("{outer}-{host}"))),
        (Some(outer), None) => Some(with_port(outer)),
        (None, Some(host)) => Some(with_port(format!("torchrun-{host}"))),
        (None, None) => {
            let chosen = port.filter(|port| !DEFAULT_TORCHRUN_PORTS.contains(&port.as_str()));
            chosen.map(|port| format!("torchrun:{port}"))
        }
    }
}

/// The name of the MPI launch or Slurm step that started `size` processes, or else the Slurm job's.
fn cluster_name(env: Env, size: usize) -> Option<String> {
    let mpi = [Launcher::OpenMpi, Launcher::Pmix].into_iter().find(|mpi| mpi.is_present(env));
    if mpi.is_some_and(|mpi| mpi.spans(env, size))
        && let Some(namespace) = text(env, "PMIX_NAMESPACE")
    {
        return Some(format!("mpi-{namespace}"));
    }
    let job = text(env, "SLURM_JOB_ID")?;
    // Open MPI starts its daemons in a step, which the ranks on `mpirun`'s own node are not in.
    match slurm_step(env).filter(|_| mpi.is_none() && Launcher::Srun.spans(env, size)) {
        Some(step) => Some(format!("slurm-{job}.{step}")),
        None => Some(format!("slurm-{job}")),
    }
}

fn slurm_step(env: Env) -> Option<u32> {
    text(env, "SLURM_STEP_ID")?.parse().ok().filter(|&step| step < FIRST_SPECIAL_STEP)
}

/// Makes any text a valid name. A checksum stands for what is cut off, so names stay distinct.
fn fit(name: &str) -> String {
    if name.len() <= MAX_JOB_NAME_LEN && !name.contains(char::is_control) {
        return name.into();
    }
    let checksum = format!("-{:08x}", crc32fast::hash(name.as_bytes()));
    let start = &name[..name.floor_char_boundary(MAX_JOB_NAME_LEN - checksum.len())];
    start.replace(char::is_control, "") + &checksum
}

/// A blank variable counts as unset.
fn text(env: Env, name: &str) -> Option<String> {
    env(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

fn number(env: Env, name: Option<&str>) -> Result<Option<usize>, Error> {
    let Some((name, value)) = name.and_then(|name| Some((name, text(env, name)?))) else {
        return Ok(None);
    };
    value.parse().map(Some).map_err(|_| {
        Error::Invalid(format!(
            "{name} is {value:?} in the environment, which is not a whole number: correct it, or \
             give the rank and the worker count yourself"
        ))
    })
}
