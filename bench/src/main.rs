//! Measures the engine in turns with baselines. `docs/reference/performance.md` gives the method.
//!
//! `rows` has each comparison and its target, and `turns` runs its two sides alternately. `load` is
//! the generator that drives a running daemon. `cluster` has whole jobs on shaped links.
//! `report` and `plot` show the results.

mod cluster;
mod load;
mod plot;
mod pytorch;
mod report;
mod rows;
mod turns;

use std::{fs, path::PathBuf};

use anyhow::{Context, Result, ensure};
use clap::{Parser, Subcommand};

use crate::{report::Report, rows::Testbed};

/// Measures the engine in turns with baselines.
#[derive(Parser)]
#[command(name = "bench/run", args_conflicts_with_subcommands = true)]
struct Cli {
    /// Take fewer and shorter turns
    #[arg(long)]
    quick: bool,
    /// Measure whole jobs on hosts with shaped links, in place of the engine's rows; needs root
    #[arg(long)]
    cluster: bool,
    /// Build without the AVX-512 kernels, to get the rates of AVX2
    #[arg(long, global = true)]
    no_avx512: bool,
    /// Print one JSON object
    #[arg(long, global = true)]
    json: bool,
    /// Run only the rows whose name starts with this; the table of loads is named `loads`
    #[arg(long, value_name = "TEXT")]
    only: Vec<String>,
    /// Draw the ratios, or with --cluster the speed-up over a ring
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Load a running switch from this host, through a real NIC
    Load(load::remote::Args),
}

fn main() -> Result<()> {
    let cli = Cli::parse();
    ensure!(
        cfg!(no_avx512) || !cli.no_avx512,
        "this build has AVX-512: start it through bench/run"
    );
    let mut report = Report::new();
    if let Some(Command::Load(args)) = &cli.command {
        report.loads.push(load::remote::run(args)?);
    } else {
        let is_wanted =
            |name: &str| cli.only.is_empty() || cli.only.iter().any(|text| name.starts_with(text));
        if cli.cluster {
            cluster::run(cli.quick, &is_wanted, &mut report)?;
        } else {
            rows::run(&Testbed::new(cli.quick)?, is_wanted, &mut report)?;
        }
    }
    if cli.json {
        println!("{}", serde_json::to_string_pretty(&report)?);
    } else {
        print!("{report}");
    }
    if let Some(path) = cli.plot {
        let svg =
            if cli.cluster { plot::speed_up(&report.cluster) } else { plot::ratios(&report.rows) };
        fs::write(&path, svg).with_context(|| format!("cannot write {path:?}"))?;
    }
    Ok(())
}
