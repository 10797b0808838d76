//! One suite for every back end, from `docs/tofino/protocol.md`.

mod congestion;
mod junk;
mod late_copies;
mod other;
mod replay;
mod roce;
mod udp;
