//! The Connection Manager, message by message and in virtual time.

mod bench;
mod closing;
mod opening;
mod refusals;
