//! The jobs without a name, which workers set up as they would at a Tofino.
//!
//! A registration comes through the gRPC `services` or the `cm`, and becomes a `JoinRequest`. The
//! `registry` decides how that fits into its job. `sync` keeps the workers in step meanwhile.

pub(crate) mod cm;
pub(crate) mod join_request;
pub(crate) mod registry;
mod services;
pub(crate) mod sync;
