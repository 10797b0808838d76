//! Reading /proc and /sys, where a missing file only means that the host lacks something.

use std::{
    fs,
    path::{Path, PathBuf},
    str::FromStr,
};

use swml_config::CoreList;

pub fn read<T: FromStr>(path: impl AsRef<Path>) -> Option<T> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

/// The first word after `key:` in a file of such lines.
pub fn field<T: FromStr>(text: &str, key: &str) -> Option<T> {
    let value = text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':'))?;
    value.split_whitespace().next()?.parse().ok()
}

pub fn core_list(path: impl AsRef<Path>) -> Option<Vec<usize>> {
    read(path).map(|CoreList(cores)| cores)
}

pub fn entries(directory: impl AsRef<Path>) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

pub fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().display().to_string()
}
