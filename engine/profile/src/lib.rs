//! The communication profiler: which rank holds a job up, and why.
//!
//! A source ([`capture`] or [`live`]) feeds packets to one streaming analysis, which yields a
//! [`Profile`]. An [`Output`] writes that as a summary, a trace and a report.
//! `docs/guides/profiling.md` gives the rules and the formats.

mod analysis;
mod baseline;
pub mod capture;
mod kind;
pub mod live;
mod output;
mod report;
mod sample;
mod spread;
pub mod summary;
mod text;
mod trace;
mod units;

pub use analysis::Profile;
pub use baseline::BaselineError;
pub use output::{Output, OutputError};
pub use sample::{Format, JobInfo, seconds};
pub use summary::Summary;
pub use text::printable;
