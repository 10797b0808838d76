//! `swml check-config`: read a file, and start nothing.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use swml_admin::text::{printable, table};
use swml_config::{Advice, PortsFile, ServeArgs, Source, StockConfig};
use swml_io::{Backend, OpenError};

use crate::output::print_line;

#[derive(clap::Args)]
pub struct Args {
    /// A TOML file for `swml serve --config`, a .yaml file for `--ports`, or a stock worker's
    /// switchml.cfg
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
    if StockConfig::recognises(&source) {
        return check_stock(&StockConfig::parse(&source)?);
    }

    let mut settings =
        ServeArgs::from_toml(&source)?.into_settings().map_err(|e| e.within(&file))?;
    if settings.interfaces.is_empty() {
        settings.notes.push("no interface is set, so `swml serve` needs --interface".into());
    }
    if settings.backend == Backend::Dpdk && !cfg!(feature = "dpdk") {
        settings.notes.push(OpenError::NoDpdk.to_string());
    }
    let (table, notes) = (key_table(settings.summary()), lines("Note", &settings.notes));
    print_line(format!("{table}\n{notes}The file is valid."))
}

fn check_stock(config: &StockConfig) -> Result<()> {
    let (table, Advice { dangers, notes }) = (key_table(config.summary()), config.advice());
    print_line(format_args!(
        "{table}\n{}{}A program that is built against swml's own switchml/context.h has none of the \
         stock worker's faults.",
        lines("Note", &notes),
        lines("Unsafe", &dangers)
    ))?;
    ensure!(dangers.is_empty(), "the file is unsafe for the stock worker");
    print_line("The file is valid.")
}

fn key_table(summary: Vec<(&str, String)>) -> String {
    table(summary.into_iter().map(|(key, value)| [("KEY", key.into()), ("VALUE", value)]), "")
}

fn lines(label: &str, texts: &[String]) -> String {
    texts.iter().map(|text| format!("{label}: {}\n", printable(text))).collect()
}
