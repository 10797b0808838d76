//! Back ends and poll cores inside the test's own process, with no daemon around them.
//!
//! A test that needs real interfaces moves its thread into a private network namespace.

mod bodies;
mod cable;
mod conformance;
mod cores;
#[cfg(feature = "dpdk")]
mod dpdk;
mod filters;
mod heap;
mod host;
mod lending;
mod loans;
mod memory;
#[path = "../../../engine/io/src/xdp/bpf/samples.rs"]
mod samples;
mod udp;
mod xdp;

// `samples` looks for it in its parent module.
use swml_io::Filter;
