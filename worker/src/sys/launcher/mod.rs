//! What a launcher tells a process: its rank, the number of ranks, and a name for their job.
//!
//! Launchers nest, and an outer one's variables are inherited. The [`Lineage`] shows which
//! variables came last, and so which launcher is the innermost.

mod lineage;
mod store;
#[cfg(test)]
mod tests;
mod torchrun;

use std::time::{Duration, Instant};

use lineage::{Lineage, Variables};
use swml_worker_core::Error;

/// Slurm numbers batch scripts and `salloc`'s shells from here up.
const FIRST_SPECIAL_STEP: u32 = 0xffff_fff0;

/// The launchers that have set this process's variables.
pub struct Launch {
    variables: Variables,
    lineage: Lineage,
}

/// A rank that asks for its job's name.
pub struct Joiner<'a> {
    pub rank: usize,
    pub workers: usize,
    pub began: Instant,
    pub timeout: Duration,
    pub is_cancelled: &'a dyn Fn() -> bool,
}

/// Where the lineage shows no order, an earlier one counts as being inside a later one.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Launcher {
    Torchrun,
    OpenMpi,
    /// MPICH's Hydra and its descendants.
    Pmi,
    Pmix,
    Srun,
    /// Whatever sets only `RANK` and `WORLD_SIZE`: a pod's operator, or a script.
    Unknown,
}

use Launcher::*;

/// A rank, and the number of ranks if the launcher tells it.
type Place = (usize, Option<usize>);

impl Launcher {
    const ALL: [Self; 6] = [Torchrun, OpenMpi, Pmi, Pmix, Srun, Unknown];

    /// The variables with the rank and the number of ranks, and any more that every launch sets.
    fn variables(self) -> &'static [&'static str] {
        match self {
            Torchrun => &["RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID"],
            OpenMpi => &["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"],
            Pmi => &["PMI_RANK", "PMI_SIZE"],
            Pmix => &["PMIX_RANK"],
            Srun => &["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_ID"],
            Unknown => &["RANK", "WORLD_SIZE"],
        }
    }

    fn local_size_variable(self) -> Option<&'static str> {
        match self {
            Torchrun | Unknown => Some("LOCAL_WORLD_SIZE"),
            OpenMpi => Some("OMPI_COMM_WORLD_LOCAL_SIZE"),
            Pmi => Some("MPI_LOCALNRANKS"),
            Pmix => None,
            Srun => Some("SLURM_STEP_TASKS_PER_NODE"),
        }
    }
}

impl Launch {
    pub fn of_this_process() -> Self {
        Self { variables: Variables::of_this_process(), lineage: Lineage::of_this_process() }
    }

    /// The place that the innermost launcher has given this process, if there is a launcher.
    pub fn place(&self) -> Result<Option<Place>, Error> {
        let nesting = self.nesting();
        let Some(&innermost) = nesting.first() else { return Ok(None) };
        let (rank, workers) = self.place_from(innermost)?;
        // The lineage misses a shell that sets variables and then becomes the program, and all that
        // is outside a container. The usual order then decides, unless a mistake would go unnoticed.
        let tied =
            nesting.iter().filter(|&&it| self.generations(it) == self.generations(innermost));
        for &other in tied.filter(|&&it| it == Unknown || workers == Some(1)) {
            let (other_rank, count) = self.place_from(other)?;
            if other_rank != rank || count.zip(workers).is_some_and(|(its, own)| its != own) {
                return Err(Error::Invalid(format!(
                    "this process has both {} and {}, and nothing shows which launcher is the \
                     inner one: unset the outer one's variables, or give the rank and the worker \
                     count yourself",
                    self.describe(innermost),
                    self.describe(other)
                )));
            }
        }
        Ok(Some((rank, workers)))
    }

    /// How many ranks the launcher has started on this host. Slurm tells that only of the first host.
    pub fn ranks_on_host(&self) -> Option<usize> {
        let told = self.variables.get(self.nesting().first()?.local_size_variable()?)?;
        told.split(['(', ',']).next()?.parse().ok().filter(|&count| count > 0)
    }

    /// A name that the ranks of this launch and attempt have, and no others, if there is one.
    /// `label` is what the user has called the job, whose ranks may then be in any order.
    pub fn name(&self, label: Option<&str>, joiner: &Joiner<'_>) -> Result<Option<String>, Error> {
        // A launcher that started other ranks than the job's says nothing of who belongs to it.
        let has_started_job = |launcher: &Launcher| {
            *launcher != Unknown
                && self.place_from(*launcher).is_ok_and(|(rank, workers)| {
                    (rank == joiner.rank || label.is_some())
                        && workers.is_none_or(|count| count == joiner.workers)
                })
        };
        match self.nesting().into_iter().find(has_started_job) {
            Some(Torchrun) => torchrun::agree_on_name(self, label.unwrap_or_default(), joiner),
            Some(OpenMpi) => Ok(self.open_mpi_name()),
            Some(Srun) => Ok(self.slurm_name()),
            // MPICH's variables have no identity, and a PMIx namespace repeats in containers.
            _ => Ok(None),
        }
    }

    /// Open MPI 4 draws a key from `/dev/urandom` for each `mpirun`, which the jobs that it spawns
    /// inherit. Open MPI 5, which launches through PRRTE, has none but what a user exports.
    fn open_mpi_name(&self) -> Option<String> {
        let key = self.variables.get("OMPI_MCA_orte_precondition_transports");
        let key = key.filter(|_| self.variables.get("PRTE_LAUNCHED").is_none())?;
        let namespace = self.variables.get("PMIX_NAMESPACE").unwrap_or_default();
        Some(format!("mpi-{namespace}-{}", key.split('-').next()?))
    }

    /// A job that is requeued numbers its steps from 0 again, and clusters number their own jobs.
    fn slurm_name(&self) -> Option<String> {
        let get = |name| self.variables.get(name);
        let (job, step) = (get("SLURM_JOB_ID")?, get("SLURM_STEP_ID")?);
        let restarts = get("SLURM_RESTART_COUNT").filter(|&count| count != "0");
        let restarts = restarts.map(|count| format!("-restart{count}")).unwrap_or_default();
        let cluster = get("SLURM_CLUSTER_NAME").map(|name| format!("@{name}")).unwrap_or_default();
        Some(format!("slurm-{job}.{step}{restarts}{cluster}"))
    }

    /// The launchers, from the inside out.
    fn nesting(&self) -> Vec<Launcher> {
        let mut present: Vec<_> =
            Launcher::ALL.into_iter().filter(|&it| self.is_present(it)).collect();
        // Slurm says which process it started, and no other launcher becomes its own child.
        let task = self.variables.get("SLURM_TASK_PID").and_then(|pid| pid.parse().ok());
        let is_task = |count| self.lineage.oldest(count).is_some_and(|it| Some(it.pid) == task);
        present.sort_by_key(|&launcher| {
            let count = self.generations(launcher);
            (count, !(launcher == Srun && is_task(count)))
        });
        present
    }

    /// How many processes, from this one up, were started with the launcher's variables.
    fn generations(&self, launcher: Launcher) -> usize {
        self.lineage.generations_with(&self.variables, launcher.variables())
    }

    fn is_present(&self, launcher: Launcher) -> bool {
        let get = |name| self.variables.get(name);
        let step = get("SLURM_STEP_ID").and_then(|step| step.parse::<u32>().ok());
        launcher.variables().iter().all(|name| get(name).is_some())
            && match launcher {
                Torchrun | OpenMpi => true,
                // Slurm's MPI plugins and Open MPI set these too, and only repeat themselves.
                Pmi => get("PMI_JOBID").is_none() || get("MPI_LOCALNRANKS").is_some(),
                Pmix => {
                    !get("PMIX_NAMESPACE").is_some_and(|name| name.starts_with("slurm."))
                        && get("PMIX_RANK") != get("OMPI_COMM_WORLD_RANK")
                }
                // A batch script has a rank and a task count too, but is a single process.
                Srun => step.is_some_and(|step| step < FIRST_SPECIAL_STEP),
                Unknown => !self.is_present(Torchrun),
            }
    }

    fn describe(&self, launcher: Launcher) -> String {
        let assignment = |name| format!("{name}={}", self.variables.get(name).unwrap_or_default());
        launcher.variables().iter().copied().take(2).map(assignment).collect::<Vec<_>>().join(" ")
    }

    fn place_from(&self, launcher: Launcher) -> Result<Place, Error> {
        let number = |name: &&str| {
            let value = self.variables.get(name).unwrap_or_default();
            value.parse().map_err(|_| {
                Error::Invalid(format!(
                    "{name} is {value:?} in the environment, which is not a whole number: correct \
                     it, or give the rank and the worker count yourself"
                ))
            })
        };
        let names = launcher.variables();
        Ok((number(&names[0])?, names.get(1).map(number).transpose()?))
    }
}

/// The host of rank 0, if the launcher has said.
pub fn first_host() -> Option<String> {
    let variables = Variables::of_this_process();
    let given = variables.get("MASTER_ADDR");
    given.map(String::from).or_else(|| variables.get("SLURM_STEP_NODELIST").map(first_node))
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
