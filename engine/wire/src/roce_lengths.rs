//! The lengths of what surrounds the values in a RoCE packet.

use crate::Datagram;

pub const BTH_LEN: usize = 12;
pub const RETH_LEN: usize = 16;
pub const IMMEDIATE_LEN: usize = 4;
pub const ICRC_LEN: usize = 4;
/// Bytes of an IP packet that are not values, at most.
pub const OVERHEAD: usize = Datagram::HEADERS_LEN + BTH_LEN + RETH_LEN + IMMEDIATE_LEN + ICRC_LEN;
