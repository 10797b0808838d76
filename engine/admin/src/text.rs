//! Reports as people read them.

mod frame;
mod table;
mod views;

pub use frame::describe_frame;
pub use table::{Listed, Table, printable, table_of};
pub use views::{rank_list, waiting};
