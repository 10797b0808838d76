use std::{io, net::IpAddr};

use swml_io::OpenError;

/// Why the switch did not start. Each message gives the cause and the fix.
#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(transparent)]
    Port(#[from] OpenError),

    #[error(
        "core {core} does not exist, or this process may not use it: give --cores some of {usable:?}"
    )]
    NoSuchCore { core: usize, usable: Vec<usize> },

    #[error("{0}")]
    NoAddress(String),

    #[error("{0} and {1} are names of one interface: name each port once")]
    SameInterface(String, String),

    #[error(
        "{ip} is the address of {interface}, and a switch that bridges needs its own: give --ip an unused one"
    )]
    AddressInUse { ip: IpAddr, interface: String },

    #[error(
        "the MTU of {name} is {mtu}, too small for any payload: raise it with `ip link set {name} mtu 1500`"
    )]
    MtuTooSmall { name: String, mtu: usize },

    #[error("cannot start the poll cores: {0}")]
    Cores(#[from] io::Error),
}
