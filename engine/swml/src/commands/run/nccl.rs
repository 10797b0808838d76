//! Names `libnccl-net-swml.so` to NCCL. The plugin supplies NCCL's other settings on each node.

use std::{
    env,
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};

use super::{libraries, variables::Changes};
use crate::output;

pub const VARIABLE: &str = "NCCL_ENV_PLUGIN";
const PLUGIN: &str = "libnccl-net-swml.so";
/// This is NCCL's word, which it reads in any case.
const OFF: &str = "none";

/// Names the plugin that was given, or is named already, or is installed.
pub fn turn_on(changes: &mut Changes, given: Option<&Path>) -> Result<()> {
    let plugin = match (given, named()) {
        (Some(given), _) => {
            let given = libraries::given("--nccl-plugin", given)?;
            // Python's hook and a nested run know the plugin by its name.
            ensure!(given.ends_with(PLUGIN), "--nccl-plugin: the file must be named {PLUGIN}");
            Some(given)
        }
        (None, Some(named)) if is_foreign(&named) => {
            output::remark_line(format_args!(
                "swml: NCCL runs without swml's plugin, as {VARIABLE} names {}. Unset that, or \
                 give --no-nccl to leave this line out.",
                named.display()
            ));
            None
        }
        (None, named) => {
            named.or_else(|| libraries::in_wheel(PLUGIN)).or_else(|| libraries::installed(PLUGIN))
        }
    };
    if let Some(plugin) = plugin {
        changes.set(VARIABLE, plugin);
    }
    Ok(())
}

/// Unsetting the variable would not do, since Python's hook then takes the package's plugin.
pub fn turn_off(changes: &mut Changes) {
    if !named().is_some_and(|it| is_foreign(&it)) {
        changes.set(VARIABLE, OFF);
    }
}

fn named() -> Option<PathBuf> {
    env::var_os(VARIABLE).filter(|it| !it.is_empty()).map(PathBuf::from)
}

fn is_foreign(named: &Path) -> bool {
    !named.ends_with(PLUGIN) && !named.as_os_str().eq_ignore_ascii_case(OFF)
}
