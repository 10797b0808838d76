//! The `swml` command.
//!
//! Each subcommand is a module of [`commands`]. `serve` is the daemon, and most of the others talk
//! to it through [`admin_client`].

mod admin_client;
mod commands;
mod logging;
mod output;
mod timings;
mod workload;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

/// SwitchML's in-network allreduce, as a daemon on an ordinary server.
#[derive(Parser)]
#[command(name = "swml", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the daemon: a switch and its controller
    Serve(Box<swml_config::ServeArgs>),
    /// Run a daemon and some workers on this machine, and check their sums
    Demo(commands::demo::Args),
    #[command(hide = true)]
    DemoDaemon(Box<commands::demo::daemon::Args>),
    /// Run an unedited PyTorch, NCCL or MPI program, or its launcher, so that it uses swml
    Run(commands::run::Args),
    /// Run one rank of a job, check its sums and time them
    Allreduce(commands::allreduce::Args),
    /// Show what jobs wait for, why frames are dropped, or another of the daemon's tables
    Show(commands::show::Args),
    /// Watch jobs, workers, cores and drops
    Top(admin_client::Daemon),
    /// Print the next frames, decoded, with their verdicts
    Trace(commands::trace::Args),
    /// Write the frames that the daemon receives and sends to a pcap file
    Capture(commands::capture::Args),
    /// Find the slow rank, in the running daemon or in a capture
    Profile(commands::profile::Args),
    /// Change the daemon's address, or simulate loss
    Set(commands::set::Args),
    /// End a job, and forget its workers and slots
    Reset(commands::reset::Args),
    /// Type the commands of the Tofino's controller
    Shell(admin_client::Daemon),
    /// Check a settings file, and start nothing
    CheckConfig(commands::check_config::Args),
    /// Print a completion script for a shell
    Completions(commands::completions::Args),
    /// Print the manual page
    Man,
    /// Check a host and an interface, and print the commands that fix them
    Doctor(commands::doctor::DoctorArgs),
}

fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Doctor(args) => commands::doctor::run(args),
        Command::Serve(args) => commands::serve::run(&args),
        Command::Demo(args) => commands::demo::run(&args),
        Command::DemoDaemon(args) => commands::demo::daemon::run(&args),
        Command::Run(args) => commands::run::run(args),
        Command::Allreduce(args) => commands::allreduce::run(args),
        Command::Show(args) => commands::show::run(args),
        Command::Top(daemon) => commands::top::run(daemon),
        Command::Trace(args) => commands::trace::run(args),
        Command::Capture(args) => commands::capture::run(args),
        Command::Profile(args) => commands::profile::run(args),
        Command::Set(args) => commands::set::run(args),
        Command::Reset(args) => commands::reset::run(args),
        Command::Shell(daemon) => commands::shell::run(daemon),
        Command::CheckConfig(args) => commands::check_config::run(args),
        Command::Completions(args) => commands::completions::run(args, Cli::command()),
        Command::Man => commands::man::run(Cli::command()),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            output::remark_line(format_args!("swml: {error:#}"));
            ExitCode::FAILURE
        }
    }
}
