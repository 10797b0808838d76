//! What the daemon can be set to, and what a worker may ask of it.
//!
//! Each limit here is checked from two sides that must not depend on each other: the settings and
//! the engine, or gRPC and the Connection Manager. With one definition they cannot disagree.

mod refusal;
mod registration;

use std::net::IpAddr;

pub use refusal::{Refusal, RefusalKind};
pub use registration::{
    check_job_name, check_native_version, check_payload, check_queues, check_rank, check_workers,
};

/// Each controller port has one job without a name, for workers that set up as the Tofino's do.
pub const MAX_CONTROLLER_PORTS: usize = 16;
pub const MAX_NAMED_JOBS: usize = 256;
/// A daemon that is full still lets the ranks of this many more jobs meet.
pub const MAX_GUESTS: usize = 1024;
pub const MAX_JOBS: usize = MAX_CONTROLLER_PORTS + MAX_NAMED_JOBS;
/// The most memory that a named job's slots take. Its window is cut to fit.
pub const MAX_JOB_MEMORY: usize = 16 << 20;
/// A job that embeds shares can have this many ranks, since only one on each host sends packets.
pub const MAX_RANKS: usize = 1024;
/// The daemons that one job can use.
pub const MAX_DAEMONS: usize = 64;
/// The threads that one rank can send with.
pub const MAX_THREADS: usize = 16;
pub const MAX_JOB_NAME_LEN: usize = 128;
pub const MAX_INTERFACES: usize = 64;
/// The most frames that a receive ring can be asked to hold.
pub const MAX_RING_SIZE: usize = 1 << 18;

/// A way to move frames between an interface and the poll cores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    AfXdp,
    AfPacket,
    Dpdk,
    /// UDP sockets. Datagrams get made-up headers on the way in and lose them on the way out, so
    /// that everything above a port sees frames.
    Udp,
}

impl Backend {
    pub const ALL: [Self; 4] = [Self::AfXdp, Self::AfPacket, Self::Dpdk, Self::Udp];

    /// The name as `--backend` spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::AfXdp => "af-xdp",
            Self::AfPacket => "af-packet",
            Self::Dpdk => "dpdk",
            Self::Udp => "udp",
        }
    }
}

impl std::fmt::Display for Backend {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str(self.name())
    }
}

impl std::str::FromStr for Backend {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let spelling = text.to_lowercase().replace('_', "-");
        let found = Self::ALL.into_iter().find(|backend| backend.name() == spelling);
        found.ok_or_else(|| {
            format!("{text:?} is not a back end: use af-xdp, af-packet, dpdk or udp")
        })
    }
}

/// Linux allows 15 bytes. It also reads `%` as a pattern, and tools misread other punctuation.
pub fn check_host_port_name(name: &str) -> Result<(), String> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    if is_plain && (1..=15).contains(&name.len()) && !matches!(name, "." | ".." | "all" | "default")
    {
        return Ok(());
    }
    Err(format!(
        "{name:?} cannot name an interface: give --host-port 1 to 15 letters, digits, '-', '_' or '.'"
    ))
}

/// A token counts without what surrounds it, since `SWML_TOKEN=$(cat FILE)` keeps a file's
/// byte-order mark and its CR.
pub fn trim_token(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}')
}

/// Reads an address of either version of IP. One of IPv6 may be in brackets.
pub fn parse_ip(text: &str) -> Result<IpAddr, String> {
    let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
    match bare.split('%').next().unwrap_or(bare).parse::<IpAddr>() {
        Ok(ip) if !bare.contains('%') => Ok(ip.to_canonical()),
        Ok(_) => Err(format!("{text:?} is link-local: use an address that has a route")),
        Err(_) => Err(format!("{text:?} is not an IP address: write 10.0.0.254 or [fd00::fe]")),
    }
}
