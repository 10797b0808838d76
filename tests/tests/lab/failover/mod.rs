//! Jobs that outlive their servers, in the cases that must wait for long timeouts or many changes.
//!
//! Ranks are on the first hosts. Host 2 is 198.18.0.3, host 3 is 198.18.0.4, and so on.

mod churn;
mod outages;
mod paths;
mod stalls;
mod unfit;
