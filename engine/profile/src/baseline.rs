//! Compares a profile with an earlier one.

use std::path::{Path, PathBuf};
use std::{fs::File, io, io::Read};

use crate::summary::{Change, FILE_NAME, FORMAT_VERSION, Job, Rank, Summary};
use crate::units::{Unit, ratio};

/// The summary of the most and largest jobs has less than half of this.
const MAX_BYTES: u64 = 128 << 20;

#[derive(Debug, thiserror::Error)]
pub enum BaselineError {
    #[error(
        "cannot read the baseline {path:?}: {cause}. Name the --out directory of an earlier run"
    )]
    Unreadable { path: PathBuf, cause: io::Error },
    #[error("the baseline {0:?} is over {mib} MiB, which no summary is. Name the --out directory of an earlier run", mib = MAX_BYTES >> 20)]
    TooLong(PathBuf),
    #[error("the baseline {path:?} is not a profile's summary: {cause}. Record the baseline again")]
    Invalid { path: PathBuf, cause: serde_json::Error },
    #[error(
        "the baseline {path:?} has format version {found}, and this swml reads version \
         {FORMAT_VERSION}. Record the baseline again with this swml"
    )]
    OtherVersion { path: PathBuf, found: serde_json::Value },
}

/// Reads the summary in `directory`.
pub fn load(directory: &Path) -> Result<Summary, BaselineError> {
    #[derive(serde::Deserialize)]
    struct Versioned {
        format_version: serde_json::Value,
    }

    let path = if directory.is_file() { directory.into() } else { directory.join(FILE_NAME) };
    let unreadable = |cause| BaselineError::Unreadable { path: path.clone(), cause };
    let mut bytes = Vec::new();
    let file = File::open(&path).map_err(unreadable)?;
    if file.take(MAX_BYTES + 1).read_to_end(&mut bytes).map_err(unreadable)? as u64 > MAX_BYTES {
        return Err(BaselineError::TooLong(path));
    }
    let json = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    let invalid = |cause| BaselineError::Invalid { path: path.clone(), cause };
    // The version goes first: another version's other keys may be anything.
    let found = serde_json::from_slice::<Versioned>(json).map_err(invalid)?.format_version;
    if found != FORMAT_VERSION {
        return Err(BaselineError::OtherVersion { path, found });
    }
    serde_json::from_slice(json).map_err(invalid)
}

/// A single number about a job or a rank.
pub struct Figure<T> {
    pub key: &'static str,
    pub label: &'static str,
    pub unit: Unit,
    pub value: fn(&T) -> f64,
}

const fn figure<T>(
    key: &'static str,
    label: &'static str,
    unit: Unit,
    value: fn(&T) -> f64,
) -> Figure<T> {
    Figure { key, label, unit, value }
}

#[rustfmt::skip]
pub const JOB_FIGURES: [Figure<Job>; 18] = [
    figure("bits_per_s", "Bandwidth in calls", Unit::BitsPerSecond, |job| job.bits_per_s),
    figure("workers", "Workers", Unit::Count, |job| job.workers as f64),
    figure("call_count", "Calls", Unit::Count, |job| job.call_count as f64),
    figure("call_bytes", "Mean call size", Unit::Bytes, |job| mean(job.calls.iter().map(|call| call.bytes as f64))),
    figure("duration_s", "Duration", Unit::Seconds, |job| job.duration_s),
    figure("busy_s", "Time in calls", Unit::Seconds, |job| job.busy_s),
    figure("call_duration.p50_s", "Call duration, median", Unit::Seconds, |job| job.call_duration.p50_s),
    figure("call_duration.p90_s", "Call duration, p90", Unit::Seconds, |job| job.call_duration.p90_s),
    figure("call_duration.p99_s", "Call duration, p99", Unit::Seconds, |job| job.call_duration.p99_s),
    figure("call_duration.max_s", "Call duration, longest", Unit::Seconds, |job| job.call_duration.max_s),
    figure("slot_latency.p50_s", "Slot latency, median", Unit::Seconds, |job| job.slot_latency.p50_s),
    figure("slot_latency.p90_s", "Slot latency, p90", Unit::Seconds, |job| job.slot_latency.p90_s),
    figure("slot_latency.p99_s", "Slot latency, p99", Unit::Seconds, |job| job.slot_latency.p99_s),
    figure("slot_latency.max_s", "Slot latency, longest", Unit::Seconds, |job| job.slot_latency.max_s),
    figure("payload_bytes", "Payload", Unit::Bytes, |job| job.payload() as f64),
    figure("window", "Window in packets", Unit::Count, |job| job.window as f64),
    figure("slots_in_use", "Slots in use", Unit::Count, |job| job.slots_in_use as f64),
    figure("slow_ranks", "Slow ranks", Unit::Count, |job| job.slow_ranks.len() as f64),
];

#[rustfmt::skip]
pub const RANK_FIGURES: [Figure<Rank>; 11] = [
    figure("others_waited_s", "Others waited", Unit::Seconds, |rank| rank.others_waited_s),
    figure("arrived_last_share", "Arrived last", Unit::Share, |rank| rank.arrived_last_share),
    figure("transfer_s", "Transfer", Unit::Seconds, |rank| rank.transfer_s),
    figure("waiting_s", "Waiting", Unit::Seconds, |rank| rank.waiting_s),
    figure("idle_s", "Idle", Unit::Seconds, |rank| rank.idle_s),
    figure("bits_per_s", "Mean rate", Unit::BitsPerSecond, |rank| mean(rank.bits_per_s.iter().copied())),
    figure("bytes", "Sent", Unit::Bytes, |rank| rank.counts.bytes as f64),
    figure("packets", "Packets", Unit::Count, |rank| rank.counts.packets as f64),
    figure("retransmissions", "Retransmissions", Unit::Count, |rank| rank.counts.retransmissions as f64),
    figure("losses", "Losses", Unit::Count, |rank| rank.losses as f64),
    figure("sequence_violations", "Sequence violations", Unit::Count, |rank| rank.counts.sequence_violations as f64),
];

fn mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len() as f64;
    ratio(values.sum(), count)
}

/// The baseline's job that `job` is compared with: its busiest of that name, or its only one.
pub fn counterpart<'a>(job: &Job, baseline: &'a Summary) -> Option<&'a Job> {
    let is_only = baseline.jobs.len() == 1;
    let namesakes = baseline.jobs.iter().filter(|other| is_only || other.name == job.name);
    namesakes.max_by(|a, b| a.busy_s.total_cmp(&b.busy_s))
}

pub fn compare(summary: &mut Summary, baseline: &Summary) {
    for job in &mut summary.jobs {
        let Some(before) = counterpart(job, baseline) else {
            summary.notes.push(format!("The baseline has no job {} to compare with.", job.name));
            continue;
        };
        let of_job = JOB_FIGURES.iter().map(|figure| figure.change(None, before, job));
        let of_ranks = before.ranks.iter().zip(&job.ranks).flat_map(|(before, now)| {
            RANK_FIGURES.iter().map(|figure| figure.change(Some(now.rank), before, now))
        });
        job.comparison = of_job.chain(of_ranks).collect();
    }
}

impl<T> Figure<T> {
    fn change(&self, rank: Option<usize>, before: &T, now: &T) -> Change {
        let (baseline, current) = ((self.value)(before), (self.value)(now));
        Change { figure: self.key.into(), rank, baseline, current, difference: current - baseline }
    }
}
