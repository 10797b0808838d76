//! Has every Python load the start-up hook, whether or not it has swml's wheel.

use std::ffi::OsStr;

use anyhow::Result;

use super::{
    cache,
    variables::{Changes, list},
};

const FILES: [(&str, &str); 2] = [
    ("sitecustomize.py", include_str!("../../../../../worker/python/startup/sitecustomize.py")),
    ("_swml_run.py", include_str!("../../../../../worker/python/startup/_swml_run.py")),
];

pub fn hook(changes: &mut Changes) -> Result<()> {
    let directory = cache::store(&FILES)?.into_os_string();
    let mut path = list("PYTHONPATH", ":");
    path.retain(|entry| *entry != directory);
    // Python imports only the first `sitecustomize`, and ours then imports the next.
    path.insert(0, directory);
    changes.set("PYTHONPATH", path.join(OsStr::new(":")));
    Ok(())
}
