//! The daemon's settings. [`ServeArgs`] is both the command line and the TOML file, and
//! [`ServeArgs::resolve`] merges the two into checked [`Settings`].

mod args;
mod error;
mod lenient;
mod ports_file;
mod settings;
mod source;
mod stock;
mod summary;
mod token;
mod values;

pub use args::ServeArgs;
pub use error::ConfigError;
pub use ports_file::PortsFile;
pub use settings::{
    DEFAULT_RING_SIZE, DEFAULT_STRIPE, ReorderSafety, Settings, default_admin_socket,
};
pub use source::Source;
pub use stock::{Advice, StockConfig};
pub use swml_limits::parse_ip;
pub use token::Token;
pub use values::{CoreList, LogFormat, SwitchIp, UnicastMac};
