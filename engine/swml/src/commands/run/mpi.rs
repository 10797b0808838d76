//! Finds and preloads `libswml-mpi.so`.

use std::{
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};

use super::{
    libraries,
    variables::{Changes, list},
};

const LIBRARY: &str = "libswml-mpi.so";
/// The dynamic loader splits `LD_PRELOAD` at these, and has no way to escape them.
const SEPARATORS: &str = ": ";

/// Returns the library that was given, or is preloaded already, or is installed.
pub fn choose(given: Option<&Path>) -> Result<Option<PathBuf>> {
    let given = given.map(|it| libraries::given("--mpi-library", it)).transpose()?;
    let preloaded = || preloads().into_iter().find(|it| it.ends_with(LIBRARY));
    let installed = || libraries::installed(LIBRARY);
    let Some(library) = given.or_else(preloaded).or_else(installed) else { return Ok(None) };
    ensure!(
        !library.as_os_str().as_bytes().iter().any(|it| SEPARATORS.as_bytes().contains(it)),
        "{} cannot be preloaded, as its path has a space or a colon: move it, or give --no-mpi",
        library.display()
    );
    Ok(Some(library))
}

fn preloads() -> Vec<PathBuf> {
    list("LD_PRELOAD", SEPARATORS).into_iter().map(PathBuf::from).collect()
}

/// Puts `library` in place of any other copy. It goes last, since sanitizers must come first.
pub fn preload(changes: &mut Changes, library: Option<&Path>) {
    let before = preloads();
    let mut after: Vec<_> = before.iter().map(PathBuf::as_path).collect();
    if library.is_none_or(|it| !after.contains(&it)) {
        after.retain(|it| !it.ends_with(LIBRARY));
        after.extend(library);
    }
    if library.is_some() || after != before {
        let after: Vec<_> = after.into_iter().map(Path::as_os_str).collect();
        changes.set("LD_PRELOAD", after.join(OsStr::new(":")));
    }
}
