//! The daemon as its users meet it: through frames, gRPC, signals and the command line.

mod connection_manager;
mod doctor;
mod harness;
mod worker;
