//! How the ranks of a host reduce among themselves, in memory of a fixed size.
//!
//! A host's lowest rank is its *leader*, and sends for all. The others are *followers*. Each thread
//! of the leader works with the same thread of each follower, through a *ring* for each exchange.
//! A ring has a *cell* for each block that its exchange is about to send, by the block's number:
//!
//! ```text
//!             done                 filled              planned ≤ done + cells
//! ─────────────┼─────────────────────┼────────────────────┼─────────
//!  followers     the leader reduces,   followers copy
//!  take results  sends, and writes     their values in
//!                the result
//! ```
//!
//! The leader *plans* a cell by labelling it with a block. A follower takes a cell's result before
//! it fills that cell again, so the leader need not be told of the taking.
//!
//! Each epoch has new rings. A follower takes what is done in the old ones, and the rest is redone.

mod follower;
mod leader;
mod rings;

pub use follower::Follower;
pub(crate) use leader::Leader;
pub use rings::{Layout, Link};
