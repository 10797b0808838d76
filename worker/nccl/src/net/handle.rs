//! What the two ends tell each other to set a comm up.

use std::net::{IpAddr, SocketAddr};

use bytemuck::{Pod, Zeroable};
use nix::libc::{AF_INET, AF_INET6};

use super::width::{MAX_STREAMS, Width};
use crate::abi::{Failure, HANDLE_BYTES, Status};

/// The last byte is the version of the protocol.
const MARK: [u8; 8] = *b"swmlnet1";

/// The fix for a job whose ranks have different networks.
pub const SAME_EVERYWHERE: &str = "give all ranks the same plugin and NCCL settings, and set \
     NCCL_NET=swml on all of them if only some nodes have InfiniBand or RoCE";

/// It starts as NCCL's own handles do. A rank without the plugin therefore connects and sends
/// `bait`, so that the listener can say what is wrong instead of waiting for ever.
#[repr(C, packed)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Handle {
    // These five are a `sockaddr_in` or a `sockaddr_in6`.
    family: u16,
    port: [u8; 2],
    ipv4: [u8; 4],
    ipv6: [u8; 16],
    scope: u64,
    pub bait: u64,
    /// NCCL's transports keep their state here.
    zeros: [u64; 7],
    mark: [u8; 8],
    /// It tells the listener's peer from a stray connection.
    pub key: u64,
    /// `connect` notes here which of its attempts the next call goes on with.
    pub attempt: u64,
    width: WireWidth,
    unused: [u8; 5],
}

const _: () = assert!(size_of::<Handle>() == HANDLE_BYTES);

impl Handle {
    pub fn new(address: SocketAddr, width: Width) -> Self {
        let common = Self {
            port: address.port().to_be_bytes(),
            bait: swml_io::random(),
            mark: MARK,
            key: swml_io::random(),
            width: width.into(),
            ..Self::zeroed()
        };
        match address {
            SocketAddr::V4(it) => Self { family: AF_INET as u16, ipv4: it.ip().octets(), ..common },
            SocketAddr::V6(it) => Self {
                family: AF_INET6 as u16,
                ipv6: it.ip().octets(),
                scope: it.scope_id().into(),
                ..common
            },
        }
    }

    pub fn check(&self) -> Result<(), Failure> {
        let text = "a peer uses another network than swml's, or another version of it";
        let refusal = || Status::InvalidUsage.because(format!("{text}: {SAME_EVERYWHERE}"));
        (self.mark == MARK).then_some(()).ok_or_else(refusal)
    }

    pub fn ip(&self) -> IpAddr {
        if self.family == AF_INET as u16 { self.ipv4.into() } else { self.ipv6.into() }
    }

    pub fn port(&self) -> u16 {
        u16::from_be_bytes(self.port)
    }

    pub fn width(&self) -> Width {
        self.width.into()
    }
}

/// The first bytes of each stream.
#[repr(C, packed)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Greeting {
    pub key: u64,
    /// All streams of a comm have the same.
    pub attempt: u64,
    pub width: WireWidth,
    /// The control stream is the last.
    pub index: u8,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct WireWidth([u8; 3]);

impl From<Width> for WireWidth {
    fn from(width: Width) -> Self {
        Self([width.streams as u8, width.threads as u8, width.is_fixed.into()])
    }
}

impl From<WireWidth> for Width {
    fn from(WireWidth([streams, threads, is_fixed]): WireWidth) -> Self {
        let streams = MAX_STREAMS.min(streams.into());
        Self { streams, threads: threads.into(), is_fixed: is_fixed != 0 }
    }
}
