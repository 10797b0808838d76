//! The daemon as its users meet it: through frames, gRPC, signals and the command line.

#[macro_use]
mod rig;
mod traffic;

mod admin;
mod conformance;
mod connection_manager;
mod controller;
mod cores;
mod doctor;
mod duplicates;
mod harness;
mod host;
mod jobs;
mod ports;
mod profile;
mod profile_files;
mod registration;
mod soak;
mod startup;
mod worker;
