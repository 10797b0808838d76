//! Finds the libraries that `make -C worker install` and the wheel install.

use std::{
    env, fs,
    path::{self, Path, PathBuf},
};

use anyhow::{Result, ensure};

use super::variables::list;

/// The file that `option` names, by a path that holds in any directory.
pub fn given(option: &str, file: &Path) -> Result<PathBuf> {
    ensure!(file.is_file(), "{option}: {} is not a file", file.display());
    Ok(path::absolute(file)?)
}

pub fn installed(name: &str) -> Option<PathBuf> {
    let searched = list("LD_LIBRARY_PATH", ":").into_iter().map(PathBuf::from);
    let own = env::home_dir().map(|home| home.join(".local/lib"));
    let system = ["/usr/local/lib", "/usr/lib"].map(PathBuf::from);
    first_in(beside().into_iter().chain(searched).chain(own).chain(system), name)
}

/// Looks in the Python package of the environment whose `bin` holds this program.
pub fn in_wheel(name: &str) -> Option<PathBuf> {
    let mut pythons: Vec<_> = fs::read_dir(beside()?).ok()?.flatten().map(|it| it.path()).collect();
    pythons.sort();
    let packages = ["site-packages/swml", "dist-packages/swml"];
    first_in(pythons.iter().flat_map(|python| packages.map(|it| python.join(it))), name)
}

/// The `lib` beside this program's `bin`.
fn beside() -> Option<PathBuf> {
    Some(env::current_exe().ok()?.parent()?.parent()?.join("lib"))
}

fn first_in(directories: impl Iterator<Item = PathBuf>, name: &str) -> Option<PathBuf> {
    directories.map(|it| it.join(name)).find(|it| it.is_absolute() && it.is_file())
}
