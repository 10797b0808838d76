//! What a Rust program, or another language's front end, calls.

mod call;
mod introduction;
mod segments;
mod value;
mod worker;

pub use call::{Call, Canceller};
pub use introduction::Introduction;
pub use value::{Element, Gatherable, Number, Reduction};
pub use worker::{Share, Worker};
