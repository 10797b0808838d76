//! The controller's gRPC interface, generated from `switchml.proto`.

tonic::include_proto!("switchml_proto");

/// The TCP port that stock workers expect the controller on.
pub const DEFAULT_PORT: u16 = 50099;
