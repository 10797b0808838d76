//! The findings, for a terminal.

use std::fmt;

use swml_wire::Transport;

use crate::baseline::JOB_FIGURES;
use crate::summary::{Job, Summary};
use crate::units::{count, rate, size, time};

pub const NO_JOBS: &str = "No job sent anything during the recording.";

impl Job {
    /// What to say when no rank is slow.
    pub(crate) fn no_slow_rank_text(&self) -> &'static str {
        match self.call_count {
            0 => "No slot completed, so the ranks cannot be compared.",
            _ => "No rank stands out.",
        }
    }

    pub(crate) fn outline(&self) -> String {
        let plural = |number: u64| if number == 1 { "" } else { "s" };
        let transport = match self.transport {
            Transport::Udp => "UDP",
            Transport::Roce => "RoCE",
        };
        format!(
            "{} worker{} over {transport}, {} call{} in {}, {} within calls",
            self.workers,
            plural(self.workers as u64),
            count(self.call_count),
            plural(self.call_count),
            time(self.duration_s),
            rate(self.bits_per_s)
        )
    }

    /// Lists the kinds of call, if packets tell them.
    pub(crate) fn kinds_text(&self) -> Option<String> {
        let each = self.kinds.iter().filter(|total| total.kind.r#type.is_some()).map(|total| {
            format!("{} × {} ({})", count(total.count), total.kind, size(total.bytes as f64))
        });
        each.reduce(|list, next| format!("{list}, {next}"))
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.jobs.is_empty() {
            writeln!(out, "{NO_JOBS}")?;
        }
        for job in &self.jobs {
            writeln!(out, "Job {}: {}", printable(&job.name), job.outline())?;
            job.kinds_text().iter().try_for_each(|kinds| writeln!(out, "  {kinds}"))?;
            if job.slow_ranks.is_empty() {
                writeln!(out, "\n  {}", job.no_slow_rank_text())?;
            }
            for finding in &job.findings {
                writeln!(out, "\n  {}", printable(&finding.headline))?;
                writeln!(out, "    {}\n    {}", printable(&finding.evidence), finding.advice)?;
            }
            write_comparison(job, out)?;
            writeln!(out)?;
        }
        self.notes.iter().try_for_each(|note| writeln!(out, "Note: {}", printable(note)))
    }
}

fn write_comparison(job: &Job, out: &mut fmt::Formatter<'_>) -> fmt::Result {
    if !job.comparison.is_empty() {
        writeln!(out, "\n  {:24}{:>14}{:>14}{:>15}", "", "baseline", "current", "difference")?;
    }
    for (figure, change) in JOB_FIGURES.iter().zip(&job.comparison) {
        let (before, now) = (figure.unit.show(change.baseline), figure.unit.show(change.current));
        let difference = figure.unit.show_difference(change.difference);
        writeln!(out, "  {:24}{before:>14}{now:>14}{difference:>15}", figure.label)?;
    }
    Ok(())
}

/// Spells out control characters, so that a name cannot steer the terminal.
pub fn printable(text: &str) -> String {
    let spell = |c: char| if c.is_control() { c.escape_default().collect() } else { c.to_string() };
    text.chars().map(spell).collect()
}
