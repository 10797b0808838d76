//! `libnccl-net-swml.so`, driven as NCCL drives it.
