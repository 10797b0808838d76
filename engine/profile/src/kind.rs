//! What a call does, in the words of the summary and the reports.

use std::fmt;

use serde::{Deserialize, Serialize};
use swml_wire::native::{Operation, Pattern};

use crate::sample::Format;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Collective {
    #[default]
    Allreduce,
    ReduceScatter,
    AllGather,
}

/// The default is what a summary from before these keys means.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct Kind {
    pub collective: Collective,
    /// Packets in the Tofino's format do not tell it.
    pub r#type: Option<String>,
}

impl Kind {
    pub(crate) fn of(operation: Operation, format: Format) -> Self {
        let collective = match operation.pattern {
            Pattern::Allreduce => Collective::Allreduce,
            Pattern::ReduceScatter(_) => Collective::ReduceScatter,
            Pattern::AllGather(_) => Collective::AllGather,
        };
        let r#type = (format == Format::Native).then(|| operation.value_type.to_string());
        Self { collective, r#type }
    }
}

impl fmt::Display for Collective {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(out)
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}", self.collective)?;
        self.r#type.iter().try_for_each(|name| write!(out, " of {name}"))
    }
}
