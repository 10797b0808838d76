//! The `swml` command.

mod commands;
mod logging;
mod workload;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// SwitchML's in-network allreduce, as a daemon on an ordinary server.
#[derive(Parser)]
#[command(name = "swml", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the switch and its controller
    Serve(Box<swml_config::ServeArgs>),
    /// Run a switch and some workers on this machine, and check their sums
    Demo(commands::demo::Args),
    #[command(hide = true)]
    DemoDaemon(Box<commands::demo::daemon::Args>),
    /// Run one rank of a job, check its sums and time them
    Allreduce(commands::allreduce::Args),
}

fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Serve(args) => commands::serve::run(&args),
        Command::Demo(args) => commands::demo::run(&args),
        Command::DemoDaemon(args) => commands::demo::daemon::run(&args),
        Command::Allreduce(args) => commands::allreduce::run(args),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("swml: {error:#}");
            ExitCode::FAILURE
        }
    }
}
