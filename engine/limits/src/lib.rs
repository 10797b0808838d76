//! What the daemon can be set to.
//!
//! The settings are checked against these, and the engine is built to them. They are a crate of
//! their own so that neither depends on the other, and `swml check-config` and `swml serve` cannot
//! disagree.

pub const MAX_JOBS: usize = 16;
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
