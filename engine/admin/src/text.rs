//! Reports as people read them.

mod frame;
mod table;
mod views;
mod waiting;

pub use frame::describe_frame;
pub use swml_profile::printable;
pub use table::{Cell, Listed, Pages, table, table_of};
pub use waiting::waiting;
