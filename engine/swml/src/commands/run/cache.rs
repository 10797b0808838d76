//! Files that the command reads, perhaps days later, and that no other user may change.

use std::{
    env,
    fs::{self, DirBuilder},
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    io::Write,
    os::unix::{
        ffi::OsStrExt,
        fs::{DirBuilderExt, MetadataExt},
    },
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use nix::unistd::{getegid, geteuid};
use tempfile::NamedTempFile;

/// What a user namespace or NFS shows in place of root.
const NOBODY: u32 = 65534;

/// Returns a directory with `files`, each a name and its text. Its own name follows from them, so
/// that runs of other versions and with other settings leave each other alone.
pub fn store(files: &[(&str, &str)]) -> Result<PathBuf> {
    let chosen = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|it| it.is_absolute());
    let cache = chosen.or_else(|| Some(env::home_dir()?.join(".cache")));
    let cache = cache.filter(|it| it.is_absolute()).context("there is no home directory")?;
    let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(files);
    let directory = cache.join(format!("swml/run/{hash:016x}"));
    fill(&directory, files).with_context(|| format!("cannot use {}", cache.display()))?;
    Ok(directory)
}

fn fill(directory: &Path, files: &[(&str, &str)]) -> Result<()> {
    let has_separator = directory.as_os_str().as_bytes().iter().any(|it| b":,".contains(it));
    ensure!(!has_separator, "a list of paths cannot hold one with a colon or a comma");
    // The first check keeps a refusal from leaving directories behind.
    check_private(directory)?;
    DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
    check_private(&directory.canonicalize()?)?;
    for (name, text) in files {
        let path = directory.join(name);
        if fs::read(&path).ok().as_deref() != Some(text.as_bytes()) {
            // Many ranks may do this at once, and none may see half a file.
            let mut file = NamedTempFile::new_in(directory)?;
            file.write_all(text.as_bytes())?;
            file.persist(path)?;
        }
    }
    Ok(())
}

/// Even a private directory in /tmp will not do, as anybody could make it on the other nodes.
fn check_private(directory: &Path) -> Result<()> {
    for path in directory.ancestors() {
        let Ok(status) = fs::metadata(path) else { continue };
        let others = if status.gid() == getegid().as_raw() { 0o002 } else { 0o022 };
        let is_trusted = [0, NOBODY, geteuid().as_raw()].contains(&status.uid());
        let is_private = is_trusted && status.mode() & others == 0;
        ensure!(is_private, "other users can write to {}", path.display());
    }
    Ok(())
}
