//! `libnccl-net-swml.so`, driven as NCCL drives it.

mod devices;
mod endings;
mod failover;
mod fallback;
mod net;
mod nodes;
mod start;
mod sums;
