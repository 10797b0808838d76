//! Runs the scripts that need PyTorch. `torch_calls.py` times swml and Gloo in turns.

use std::{env, path::Path, process::Command, time::Duration};

use anyhow::Result;
use swml_tests::{Netns, Process, Station};

const INTERPRETER: &str = "SWML_PYTHON";
pub const NEEDS: &str = "micromamba, or SWML_PYTHON";

pub fn is_installed() -> bool {
    env::var_os(INTERPRETER).is_some()
}

/// A script in this directory, whose rank 0 is on [`Station::worker`] 0.
pub fn script(name: &str) -> Result<Command> {
    let mut command = Command::new(env::var(INTERPRETER)?);
    command
        .arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(name))
        .env("MASTER_ADDR", Station::worker(0).ip.to_string())
        .envs([("MASTER_PORT", "29500"), ("GLOO_SOCKET_IFNAME", "eth0")]);
    Ok(command)
}

/// Returns our seconds and Gloo's for each turn.
pub fn time(hosts: &[Netns], controllers: &str, arguments: &str) -> Result<Vec<[f64; 2]>> {
    let mut command = script("torch_calls.py")?;
    command
        .args(arguments.split(' '))
        .args(hosts.iter().map(Netns::path))
        .env("SWML_CONTROLLER", controllers);
    let output = Process::spawn(command).wait_within(Duration::from_secs(600)).success();
    Ok(serde_json::from_str(&output)?)
}
