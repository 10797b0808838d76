//! The daemon's part in named jobs. [`swml_membership`] has their rules, and [`swml_rpc`] their streams.

mod effects;
mod steps;
