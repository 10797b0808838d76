//! Changes this process's environment, which the command inherits, and remembers how.

use std::{
    collections::BTreeMap,
    env,
    ffi::{OsStr, OsString},
    os::unix::ffi::OsStrExt,
};

use anyhow::Result;

#[derive(Default)]
pub struct Changes(BTreeMap<String, OsString>);

impl Changes {
    /// The change takes effect at once, so that the worker's own parser can check it.
    #[allow(unsafe_code)]
    pub fn set(&mut self, name: &str, value: impl Into<OsString>) {
        let value = value.into();
        // SAFETY: `swml run` starts no thread that could read the environment meanwhile.
        unsafe { env::set_var(name, &value) };
        self.0.insert(name.into(), value);
    }

    /// Adds to a list those of `entries` that it lacks.
    pub fn extend(&mut self, name: &str, separator: &str, entries: &[impl AsRef<OsStr>]) {
        let mut list = list(name, separator);
        for entry in entries.iter().map(AsRef::as_ref) {
            if !list.iter().any(|it| it == entry) {
                list.push(entry.into());
            }
        }
        self.set(name, list.join(OsStr::new(separator)));
    }

    /// The commands that make the same changes in a POSIX shell.
    pub fn script(&self) -> Result<Vec<u8>> {
        let mut script = Vec::new();
        for (name, value) in &self.0 {
            let value = shlex::bytes::try_quote(value.as_bytes())?;
            script.extend([b"export ", name.as_bytes(), b"=", &value, b"\n"].concat());
        }
        Ok(script)
    }
}

/// The entries of a variable, with any character of `separators` between them.
pub fn list(name: &str, separators: &str) -> Vec<OsString> {
    let Some(value) = env::var_os(name).filter(|it| !it.is_empty()) else { return Vec::new() };
    let entries = value.as_bytes().split(|byte| separators.as_bytes().contains(byte));
    entries.map(|entry| OsStr::from_bytes(entry).into()).collect()
}

/// The names that start with `prefix`, in order. It leaves out those that no shell could export.
pub fn names(prefix: &str) -> Vec<String> {
    let is_plain = |name: &str| name.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'_');
    let names = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    let mut names: Vec<_> = names.filter(|it| it.starts_with(prefix) && is_plain(it)).collect();
    names.sort();
    names
}
