//! The back ends, on real interfaces in private network namespaces.

mod conformance;
#[cfg(feature = "dpdk")]
mod dpdk;
mod filters;
mod host;
mod lab;
mod memory;
mod samples;
mod udp;
mod xdp;

use swml_io::Filter;
