//! The daemon's side of its gRPC ports. [`swml_rpc`] has the server itself.

pub(crate) mod access;
pub(crate) mod controller;
pub(crate) mod listeners;
pub(crate) mod refusal;
