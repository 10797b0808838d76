use serde::{Deserialize, Serialize};

use crate::{roce, switchml};

/// How a job's values travel between its workers and the switch.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    /// SwitchML's own header in UDP datagrams.
    #[default]
    Udp,
    /// RDMA writes in RoCEv2 frames.
    Roce,
}

impl Transport {
    /// The bytes of an IP packet that are not values, at most.
    #[doc(hidden)]
    pub fn overhead(self) -> usize {
        match self {
            Self::Udp => switchml::OVERHEAD,
            Self::Roce => roce::OVERHEAD,
        }
    }
}
