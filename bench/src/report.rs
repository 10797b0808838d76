use std::{collections::BTreeMap, fmt, fs};

use serde::Serialize;
use swml_switch::sum;

use crate::{load::Measurement, turns::Comparison};

#[derive(Serialize)]
pub struct Row {
    pub name: &'static str,
    pub target: f64,
    /// What the rates count, each second.
    pub unit: &'static str,
    #[serde(flatten)]
    pub comparison: Comparison,
}

/// What a figure is meant to be.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
}

/// One measurement that is not a comparison.
#[derive(Serialize)]
pub struct Figure {
    pub name: String,
    pub value: f64,
    pub target: Option<Target>,
    /// What the value counts.
    pub unit: &'static str,
}

impl fmt::Display for Figure {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, value, unit, .. } = self;
        let (target, is_met) = match self.target {
            Some(Target::AtLeast(least)) => (format!("≥ {least}"), *value >= least),
            Some(Target::AtMost(most)) => (format!("≤ {most}"), *value <= most),
            None => (String::new(), true),
        };
        let verdict = if is_met { "" } else { " (short)" };
        write!(out, "| {name:36} | {value:7.2} | {target:6}{verdict} | {unit} |")
    }
}

#[derive(Default, Serialize)]
pub struct Report {
    cpu: String,
    sum: &'static str,
    /// Whether the build has left its AVX-512 kernels out.
    no_avx512: bool,
    /// The median of each row, or null if it could not run.
    ratios: BTreeMap<&'static str, Option<f64>>,
    pub rows: Vec<Row>,
    /// What each row that could not run needs.
    pub skipped: BTreeMap<&'static str, &'static str>,
    pub loads: Vec<Measurement>,
    pub cluster: Vec<Figure>,
    /// The native protocol through each real back end.
    pub native: Vec<Figure>,
    /// How long reading the status keeps a poll core busy at a time.
    pub visits: Vec<Figure>,
    pub codec: Vec<Figure>,
    /// The daemon's resident memory, after a job of 8 workers on one AF_XDP queue.
    pub resident_mib: Option<f64>,
}

impl Report {
    pub fn new() -> Self {
        let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let model =
            cpuinfo.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
        let cpu = model.map_or(std::env::consts::ARCH, |(_, name)| name).into();
        Self { cpu, sum: sum::instruction_set(), no_avx512: cfg!(no_avx512), ..Self::default() }
    }

    pub fn add(&mut self, row: Row) {
        self.ratios.insert(row.name, Some(row.comparison.ratio.median));
        self.rows.push(row);
    }

    pub fn skip(&mut self, name: &'static str, needs: &'static str) {
        self.ratios.insert(name, None);
        self.skipped.insert(name, needs);
    }

    fn write_rows(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(out, "\n| Row | Ratio | Quartiles | Target | Ours | Baseline | Unit |")?;
        writeln!(out, "|---|--:|--:|--:|--:|--:|---|")?;
        for Row { name, target, unit, comparison } in &self.rows {
            let Comparison { ratio, ours, baseline, .. } = comparison;
            writeln!(
                out,
                "| {name:18} | {:5.2} | {:.2} to {:.2} | {target:4.2}{} | {:6.2} | {:6.2} | M {unit}/s |",
                ratio.median,
                ratio.lower_quartile,
                ratio.upper_quartile,
                if ratio.median < *target { " (short)" } else { "" },
                ours.median / 1e6,
                baseline.median / 1e6,
            )?;
        }
        writeln!(out)?;
        let mut notes =
            self.rows.iter().filter_map(|row| Some((row.name, row.comparison.note.as_ref()?)));
        notes.try_for_each(|(name, note)| writeln!(out, "{name}: {note}"))
    }

    fn write_loads(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            out,
            "\n| Back end | Transport | Payload | Workers | In flight | Loss | Mpps | Gbit/s | M elements/s | \
             ns/packet | p50 µs | p99 µs | p99.9 µs | Generator idle |"
        )?;
        writeln!(out, "|---|---|{}", "--:|".repeat(12))?;
        for load in &self.loads {
            writeln!(
                out,
                "| {:6} | {:4} | {:4} | {:3} | {:4} | {:3}% | {:5.2} | {:5.1} | {:6.1} | {:5.0} | {:5.0} | {:5.0} | {:5.0} | {:2.0}% |",
                load.backend,
                format!("{:?}", load.transport).to_lowercase(),
                load.payload,
                load.workers,
                load.in_flight,
                load.loss * 100.0,
                load.mpps,
                load.gbit_per_second,
                load.elements_per_second / 1e6,
                load.ns_per_packet,
                load.latency_us.p50,
                load.latency_us.p99,
                load.latency_us.p99_9,
                load.generator_idle * 100.0,
            )?;
        }
        Ok(())
    }
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let build = if self.no_avx512 { ", built without AVX-512" } else { "" };
        writeln!(out, "{}, {} sums{build}", self.cpu, self.sum)?;
        if !self.rows.is_empty() {
            self.write_rows(out)?;
        }
        self.skipped
            .iter()
            .try_for_each(|(name, needs)| writeln!(out, "{name}: skipped, needs {needs}"))?;
        let figures = [&self.cluster, &self.native, &self.visits, &self.codec];
        let figures = Vec::from_iter(figures.into_iter().flatten());
        if !figures.is_empty() {
            writeln!(out, "\n| Figure | Value | Target | Unit |\n|---|--:|--:|---|")?;
            figures.iter().try_for_each(|figure| writeln!(out, "{figure}"))?;
        }
        if !self.loads.is_empty() {
            self.write_loads(out)?;
        }
        self.resident_mib.map_or(Ok(()), |mib| {
            writeln!(out, "\nResident with 8 workers on AF_XDP: {mib:.0} MiB")
        })
    }
}
