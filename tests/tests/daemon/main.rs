//! The daemon as its users meet it: through frames, gRPC, signals and the command line.

#[macro_use]
mod rig;
mod traffic;

mod admin;
mod c_library;
mod conformance;
mod connection_manager;
mod controller;
mod cores;
mod doctor;
mod drain;
mod duplicates;
mod harness;
mod host;
mod host_changes;
mod installed;
mod jobs;
mod lost_frames;
mod mpi;
mod nccl;
mod ports;
mod profile;
mod profile_files;
mod recovery;
mod registration;
mod run;
mod soak;
mod stacking;
mod startup;
mod switchml_cpp;
mod worker;
