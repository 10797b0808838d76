//! How operators know a job.

use std::fmt;

use swml_membership::NamedJob;
use swml_switch::JobId;

/// A controller port has one job without a name, and any number with one. A name can be in use
/// several times at once, since it is free again as soon as its job has formed.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct JobName {
    pub port: u16,
    pub name: Option<String>,
    /// No two jobs have the same id at one time.
    pub id: JobId,
}

impl From<&NamedJob> for JobName {
    fn from(job: &NamedJob) -> Self {
        Self { port: job.port, name: Some(job.name.clone()), id: job.id }
    }
}

impl fmt::Display for JobName {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.name {
            Some(name) => write!(out, "{name:?}"),
            None => self.port.fmt(out),
        }
    }
}
