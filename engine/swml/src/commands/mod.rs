//! One module for each subcommand.

// These macros panic if the output is closed, which `crate::output` does not.
#![deny(clippy::print_stdout, clippy::print_stderr)]

pub mod allreduce;
pub mod capture;
pub mod check_config;
pub mod completions;
pub mod demo;
pub mod doctor;
pub mod man;
pub mod profile;
pub mod reset;
pub mod run;
pub mod serve;
pub mod set;
pub mod shell;
pub mod show;
pub mod top;
pub mod trace;
