//! `swml run`: starts a command in an environment that makes PyTorch, NCCL and MPI use swml.

mod cache;
mod forwarding;
mod libraries;
mod mpi;
mod nccl;
mod python;
mod variables;

use std::{
    env,
    ffi::OsString,
    io::{self, ErrorKind, Write},
    os::unix::process::CommandExt,
    path::PathBuf,
    process::{self, Command},
};

use anyhow::{Context, Result, ensure};
use clap::ValueHint;
use swml_limits::check_job_name;
use swml_worker::Environment;
use swml_worker_core::membership::Name;

use self::variables::Changes;
use crate::output;

const WIRE_VARIABLE: &str = "SWML_RUN_WIRE";
const WIRES: [&str; 2] = ["bf16", "mxfp8"];

#[derive(clap::Args)]
pub struct Args {
    /// The daemons, separated by commas; the port defaults to 50099 [default: SWML_CONTROLLER]
    #[arg(long, value_name = "HOST[:PORT]")]
    controller: Option<String>,
    /// Send everything to the daemons, and have no host serve a share [default: SWML_EMBED]
    #[arg(long)]
    no_embed: bool,
    /// The name under which the ranks meet [default: SWML_JOB, or from the launcher]
    #[arg(long, value_name = "NAME")]
    job: Option<String>,
    /// The threads that send a long call [default: SWML_THREADS, or as many as help]
    #[arg(long, value_name = "N")]
    threads: Option<String>,
    /// Seconds to wait for the daemon, and for the other ranks to join [default: SWML_TIMEOUT]
    #[arg(long, value_name = "S")]
    timeout: Option<String>,
    /// What the workers print: off, error, warn or info [default: SWML_LOG]
    #[arg(long, value_name = "LEVEL")]
    log: Option<String>,
    /// Send a PyTorch program's gradients, and nothing else, in this lossy format [default: exact]
    #[arg(long, value_name = "FORMAT", value_parser = WIRES)]
    wire: Option<String>,
    /// The libswml-mpi.so to preload [default: the installed one, if any]
    #[arg(long, value_name = "FILE")]
    mpi_library: Option<PathBuf>,
    /// Preload no library, so that MPI's calls stay with MPI
    #[arg(long, conflicts_with = "mpi_library")]
    no_mpi: bool,
    /// The libnccl-net-swml.so for NCCL to load [default: the installed one, if any]
    #[arg(long, value_name = "FILE")]
    nccl_plugin: Option<PathBuf>,
    /// Give NCCL no plugin, so that only PyTorch's back end takes CUDA tensors
    #[arg(long, conflicts_with = "nccl_plugin")]
    no_nccl: bool,
    /// Print the variables as commands for a shell's `eval`, and run nothing
    #[arg(long)]
    print: bool,
    /// The program or its launcher, with its arguments
    #[arg(required_unless_present = "print", trailing_var_arg = true)]
    #[arg(value_hint = ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

pub fn run(args: Args) -> Result<()> {
    let changes = args.change_environment()?;
    if args.print {
        return io::stdout().write_all(&changes.script()?).context("cannot print the variables");
    }
    // The command takes over this process, and with it the signals and the exit status.
    let program = &args.command[0];
    let error = Command::new(program).args(&args.command[1..]).exec();
    output::remark_line(format_args!("swml: cannot run {}: {error}", program.display()));
    process::exit(if error.kind() == ErrorKind::NotFound { 127 } else { 126 })
}

impl Args {
    fn change_environment(&self) -> Result<Changes> {
        let mut changes = Changes::default();
        for (name, value) in [
            ("SWML_RUN", Some("1")),
            ("SWML_CONTROLLER", self.controller.as_deref()),
            ("SWML_EMBED", self.no_embed.then_some("0")),
            ("SWML_JOB", self.job.as_deref()),
            ("SWML_THREADS", self.threads.as_deref()),
            ("SWML_TIMEOUT", self.timeout.as_deref()),
            ("SWML_LOG", self.log.as_deref()),
            (WIRE_VARIABLE, self.wire.as_deref()),
        ] {
            if let Some(value) = value {
                changes.set(name, value);
            }
        }
        let environment = Environment::read();
        check(environment.clone())?;
        self.check_wire()?;

        let library = if self.no_mpi { None } else { mpi::choose(self.mpi_library.as_deref())? };
        mpi::preload(&mut changes, library.as_deref());
        // Unlike PyTorch, MPI does without a daemon only when it is told to.
        if library.is_some() && environment.controller.is_none() && environment.embed?.is_none() {
            changes.set("SWML_EMBED", "1");
        }

        if self.no_nccl {
            nccl::turn_off(&mut changes);
        } else {
            nccl::turn_on(&mut changes, self.nccl_plugin.as_deref())?;
        }

        let hooked = python::hook(&mut changes);
        forwarding::through_deepspeed(&mut changes);
        if let Err(error) = hooked.and(forwarding::through_open_mpi(&mut changes)) {
            output::remark_line(format_args!(
                "swml: {error:#}. Set XDG_CACHE_HOME to a directory of your own. Without one, only \
                 a Python that has swml's wheel uses swml, and Open MPI 4 brings no settings to \
                 other nodes."
            ));
        }
        Ok(changes)
    }

    /// The libraries refuse a wire too, but only once a program has come to use them.
    fn check_wire(&self) -> Result<()> {
        let wire = env::var_os(WIRE_VARIABLE).unwrap_or_default();
        let wire = wire.to_string_lossy();
        if wire.is_empty() {
            return Ok(());
        }
        ensure!(WIRES.contains(&&*wire), "{WIRE_VARIABLE} is {wire:?}: give --wire bf16 or mxfp8");
        for (option, library, is_given) in [
            ("--nccl-plugin", "NCCL", self.nccl_plugin.is_some()),
            ("--mpi-library", "MPI", self.mpi_library.is_some()),
        ] {
            ensure!(
                !is_given,
                "--wire cannot work with {option}, as {library} does not say which of its sums \
                 are gradients: leave one of the two out"
            );
        }
        Ok(())
    }
}

/// The ranks would find these mistakes only after their launch, and perhaps run on without swml.
fn check(environment: Environment) -> Result<()> {
    let Environment { controller, rendezvous, job, embed, threads, timeout, log, .. } = environment;
    embed.and(threads).and(timeout).and(log).and(environment.mpi_min_bytes)?;
    for (name, hosts) in [("SWML_CONTROLLER", controller), ("SWML_RENDEZVOUS", rendezvous)] {
        Name::parse_list(&hosts.unwrap_or_default(), 0).context(name)?;
    }
    match job.as_deref().map(check_job_name) {
        Some(Err(refusal)) => anyhow::bail!("SWML_JOB: {}", refusal.text),
        _ => Ok(()),
    }
}
