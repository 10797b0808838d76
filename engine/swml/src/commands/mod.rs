//! One module for each subcommand.

pub mod allreduce;
pub mod demo;
pub mod serve;
