//! The back ends, on real interfaces in private network namespaces.

mod conformance;
mod filters;
mod host;
mod lab;
mod memory;
mod samples;
mod udp;
mod xdp;

use swml_io::Filter;
