//! Reports as people read them.

mod frame;
mod table;
mod views;
mod waiting;

pub use frame::describe_frame;
pub use table::{Listed, Table, printable, table_of};
pub use waiting::waiting;
