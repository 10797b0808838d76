//! What the worker's shared libraries have in common, as guests in a program that is not theirs.

pub mod exit;
pub mod summary;
