//! Ports that move Ethernet frames in bursts.
//!
//! [`open`] gives a [`Port`]: a [`Lane`] for each poll core, which receives and transmits, and a
//! [`Device`], through which the controller watches the link and changes the [`Filter`]. `port.rs`
//! defines these, and each back end implements them in a module of its own: `xdp`, `packet`, `udp`
//! and `dpdk`, which `docs/guides/backends.md` compares, and [`tap`] for the host port.
//!
//! [`interfaces`], [`interface`], [`route`], [`ethtool`] and [`netlink`] ask the kernel about the host's
//! network. [`gso`] moves UDP datagrams in batches, for the worker too, and [`wildcard`] opens
//! sockets for all of the host's addresses.

#[cfg(feature = "dpdk")]
#[allow(unsafe_code)]
mod dpdk;
#[cfg(feature = "echo")]
pub mod echo;
mod error;
#[allow(unsafe_code)]
pub mod ethtool;
mod filter;
#[allow(unsafe_code)]
pub mod gso;
mod hazard;
pub mod interface;
pub mod interfaces;
mod lending;
mod monitor;
pub mod netlink;
#[allow(unsafe_code)]
mod packet;
mod port;
mod random;
pub mod route;
#[allow(unsafe_code)]
mod sys;
#[allow(unsafe_code)]
pub mod tap;
#[allow(unsafe_code)]
mod udp;
pub mod wildcard;
#[allow(unsafe_code)]
mod xdp;

pub use error::OpenError;
pub use hazard::Hazard;
pub use lending::CREDIT;
pub use port::*;
pub use random::random;
pub use swml_limits::Backend;
use swml_wire::MAX_MTU;
pub use udp::{udp_buffer_len, udp_lane};
pub use xdp::xdp_locked_mebibytes;

/// Opens a port with one lane for each of `options.cores`.
pub fn open(options: &PortOptions) -> Result<Port, OpenError> {
    match options.backend {
        Backend::AfXdp => xdp::open(options),
        Backend::AfPacket => packet::open(options),
        Backend::Udp => udp::open(options),
        #[cfg(feature = "dpdk")]
        Backend::Dpdk => dpdk::open(options),
        #[cfg(not(feature = "dpdk"))]
        Backend::Dpdk => Err(OpenError::NoDpdk),
    }
}
