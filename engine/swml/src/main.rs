//! The `swml` command.

mod commands;
mod logging;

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
}

fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Serve(args) => commands::serve::run(&args),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("swml: {error:#}");
            ExitCode::FAILURE
        }
    }
}
