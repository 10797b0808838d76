//! `libnccl-net-swml.so`, driven as NCCL drives it.

mod endings;
mod fallback;
mod nodes;
mod start;
mod sums;
