//! The back ends, on real interfaces in private network namespaces.

mod conformance;
mod lab;
