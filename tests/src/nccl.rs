//! The NCCL plugin, and the drivers in `tests/nccl` that call it as NCCL does.

use std::{
    env,
    path::{Path, PathBuf},
    process::Command,
};

use crate::{Netns, Process, TIMEOUT, swml_binary};

/// The plugin that `cargo build` put beside the daemon.
pub fn plugin() -> PathBuf {
    let path = swml_binary().with_file_name("libnccl_net_swml.so");
    assert!(path.is_file(), "no {}: run `cargo build --workspace`", path.display());
    path
}

/// A program whose first argument is the plugin.
pub struct Driver(PathBuf);

impl Driver {
    /// Compiles `tests/nccl/NAME.cc` to a file beside the plugin, which then takes its place at once.
    pub fn compile(name: &str) -> Self {
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("nccl/{name}.cc"));
        let program = plugin().with_file_name(format!("nccl-{name}"));
        let unfinished = program.with_extension(std::process::id().to_string());
        let mut command = Netns::machine().command("c++");
        command.args(["-std=c++17", "-O2", "-Wall", "-Wextra", "-Werror", "-pthread"]);
        command.arg(source).arg("-o").arg(&unfinished).arg("-ldl");
        Process::spawn(command).wait_within(10 * TIMEOUT).success();
        std::fs::rename(unfinished, &program).unwrap();
        Self(program)
    }

    /// It gets none of this process's settings for NCCL or swml.
    pub fn command(&self, host: &Netns) -> Command {
        let mut command = host.command(&self.0);
        for (name, _) in env::vars_os() {
            if ["NCCL_", "SWML_"].iter().any(|it| name.to_string_lossy().starts_with(it)) {
                command.env_remove(name);
            }
        }
        // The machine's own RDMA devices would make the plugin step aside.
        command.env("NCCL_IB_DISABLE", "1").arg(plugin());
        command
    }
}
