//! Runs `torch_allreduce.py`, which times swml and Gloo in turns.

use std::{env, process::Command, time::Duration};

use anyhow::Result;
use swml_tests::{Netns, Process, Station};

const INTERPRETER: &str = "SWML_PYTHON";
pub const NEEDS: &str = "micromamba, or SWML_PYTHON";

pub fn is_installed() -> bool {
    env::var_os(INTERPRETER).is_some()
}

/// Returns our seconds and Gloo's for each turn. The first host is [`Station::worker`] 0.
pub fn time(hosts: &[Netns], controllers: &str, arguments: &str) -> Result<Vec<[f64; 2]>> {
    let mut command = Command::new(env::var(INTERPRETER)?);
    command
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/src/torch_allreduce.py"))
        .args(arguments.split(' '))
        .args(hosts.iter().map(Netns::path))
        .env("SWML_CONTROLLER", controllers)
        .env("MASTER_ADDR", Station::worker(0).ip.to_string());
    let output = Process::spawn(command).wait_within(Duration::from_secs(600)).success();
    Ok(serde_json::from_str(&output)?)
}
