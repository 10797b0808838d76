//! `libnccl-net-swml.so`, which carries the part of NCCL's allreduce that lies between nodes.
//!
//! NCCL finds tables of functions in it by name. `docs/internals/nccl.md` explains how they fit.

#![allow(unsafe_code, reason = "a C interface is made of raw pointers")]

mod abi;
mod collnet;
mod devices;
mod env;
mod log;
mod net;
mod tally;
mod tuner;
mod wire;
