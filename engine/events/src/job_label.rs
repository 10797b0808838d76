//! The keys that say which job an event or a report is about.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct JobLabel {
    /// The controller port. It alone stands for the port's job without a name.
    #[serde(rename = "job")]
    pub port: u16,
    #[serde(rename = "job_name", skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// Tells a named job from all others that exist with it, which may have the same name.
    #[serde(rename = "job_id", skip_serializing_if = "Option::is_none")]
    pub id: Option<u16>,
}

impl JobLabel {
    pub fn unnamed(port: u16) -> Self {
        Self { port, name: None, id: None }
    }
}

impl fmt::Display for JobLabel {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.name, self.id) {
            (Some(name), Some(id)) => write!(out, "{name:?}#{id}"),
            _ => self.port.fmt(out),
        }
    }
}
