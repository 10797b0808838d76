//! The interfaces that NCCL's own sockets would use, which are the plugin's devices.

use std::ffi::{CString, c_int};

use ipnet::IpNet;

use crate::abi::{Failure, Status};

pub struct Device {
    pub name: CString,
    pub pci_path: Option<CString>,
    pub megabits: u32,
    pub address: IpNet,
}

impl Device {
    /// The fastest comes first.
    pub fn all() -> &'static [Self] {
        &[]
    }

    pub fn at(index: c_int) -> Result<&'static Self, Failure> {
        let device = usize::try_from(index).ok().and_then(|index| Self::all().get(index));
        device.ok_or_else(|| Status::InvalidArgument.because(format!("there is no device {index}")))
    }
}
