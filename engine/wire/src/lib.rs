//! Frames as checked views. Each `parse` checks lengths once and copies no payload.
//!
//! `docs/tofino/protocol.md` and `docs/internals/native-protocol.md` describe every layout.

mod burst;
pub mod cm;
pub mod crc;
mod ethernet;
pub mod icrc;
mod ipv4;
mod ipv6;
mod mac;
pub mod native;
pub mod roce;
mod roce_lengths;
mod size;
pub mod switchml;
mod template;
mod transport;

pub use burst::Burst;
pub use ethernet::Ethernet;
pub use ipv4::{Datagram, Ipv4, UdpPorts};
pub use ipv6::extra_header_len;
pub use mac::{InvalidMac, MacAddr};
pub use size::PayloadSize;
pub use template::{Flow, HeaderTemplate, Route};
pub use transport::Transport;

/// Ranks that a job can have: the QPN has seven bits for one.
pub const MAX_WORKERS: usize = 128;
/// Slots that a job can have: the pool index has 14 bits for one.
pub const MAX_SLOTS: usize = 1 << 14;

/// No port carries a longer IP packet, whatever its link allows.
pub const MAX_MTU: usize = 9216;

/// Why bytes are not the packet that was asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    #[error("the packet is shorter than its headers say")]
    Truncated,
    #[error("the packet is not plain IPv4: it has options or another version")]
    IpOptions,
    #[error("the packet is an IPv4 fragment")]
    Fragment,
    #[error("the packet belongs to another protocol")]
    OtherProtocol,
}

/// The `N` bytes at `at`. On an array with a constant `at`, the bounds check compiles away.
#[inline(always)]
fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    let mut value = [0; N];
    value.copy_from_slice(&bytes[at..at + N]);
    value
}

#[inline(always)]
fn be16(bytes: &[u8], at: usize) -> u16 {
    u16::from_be_bytes(field(bytes, at))
}

#[inline(always)]
fn be32(bytes: &[u8], at: usize) -> u32 {
    u32::from_be_bytes(field(bytes, at))
}

#[inline(always)]
fn put<const N: usize>(bytes: &mut [u8], at: usize, value: [u8; N]) {
    bytes[at..at + N].copy_from_slice(&value);
}
