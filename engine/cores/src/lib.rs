//! Pinned poll cores that run the pipeline on ports.
//!
//! A core does not allocate, free, log or take a lock. The controller reaches one through
//! [`Dataplane::run_on`], which has it run a function between two bursts.

mod capture;
mod clock;
mod counters;
mod dataplane;
mod doorbell;
mod egress;
mod handoff;
mod lane;
mod loans;
mod loss;
mod poll;
mod punt;
mod reading;
mod sleep;
mod sleep_flag;
mod task;

pub use capture::{Capture, CapturedFrame, Direction};
pub use clock::Clock;
pub use counters::{CoreCounters, PortCounters};
pub use dataplane::Dataplane;
pub use egress::TxState;
pub use lane::PortLane;
pub use loss::Loss;
pub use poll::{Core, CorePlan};
pub use punt::{Punted, PuntedFrame};

/// The most frames that a core takes from one port before it sends and looks at the next.
pub const BURST: usize = 64;
