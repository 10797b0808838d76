//! `swml check-config`: read a file, and start nothing.

use std::path::PathBuf;

use anyhow::Result;
use swml_admin::text::table;
use swml_config::{PortsFile, ServeArgs, Source};
use swml_io::{Backend, OpenError};

use crate::admin_client::print_line;

#[derive(clap::Args)]
pub struct Args {
    /// A TOML file for `swml serve --config`, or a .yaml file for `--ports`
    file: PathBuf,
}

/// Prints what was understood, since a valid file can still be misread.
pub fn run(Args { file }: Args) -> Result<()> {
    let source = Source::read(&file)?;
    let extension = file.extension().unwrap_or_default().to_ascii_lowercase();
    if extension == "yaml" || extension == "yml" {
        let rows = (PortsFile::from_yaml(&source)?.ports.into_iter())
            .map(|(name, mac)| [("PORT", name), ("MAC", mac.map_or("-".into(), String::from))]);
        let table = table(rows, "The file lists no ports.");
        return print_line(format!("{table}\nThe file is valid."));
    }

    let mut settings =
        ServeArgs::from_toml(&source)?.into_settings().map_err(|e| e.within(&file))?;
    if settings.interfaces.is_empty() {
        settings.notes.push("no interface is set, so `swml serve` needs --interface".into());
    }
    if settings.backend == Backend::Dpdk && !cfg!(feature = "dpdk") {
        settings.notes.push(OpenError::NoDpdk.to_string());
    }
    let row = |(key, value): (&str, String)| [("KEY", key.into()), ("VALUE", value)];
    let table = table(settings.summary().into_iter().map(row), "");
    let notes: String = settings.notes.iter().map(|note| format!("Note: {note}\n")).collect();
    print_line(format!("{table}\n{notes}The file is valid."))
}
