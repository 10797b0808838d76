//! One module for each subcommand.

pub mod allreduce;
pub mod capture;
pub mod check_config;
pub mod completions;
pub mod demo;
pub mod doctor;
pub mod man;
pub mod profile;
pub mod reset;
pub mod serve;
pub mod set;
pub mod shell;
pub mod show;
pub mod top;
pub mod trace;
