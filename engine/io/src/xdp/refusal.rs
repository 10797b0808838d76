//! Finds out why a driver refused a mode.
//!
//! The `bpf` call returns only an error number. Some drivers give their reason to a netlink request
//! for the same thing, and others write it to the kernel's log.

use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom},
    os::{
        fd::{AsFd, AsRawFd, RawFd},
        unix::fs::OpenOptionsExt,
    },
};

use super::bpf::{Hook, Program};
use crate::{
    interface::Interface,
    netlink::{Netlink, Rejection, link_header, push_attribute},
};

const IFLA_XDP_FD: u16 = 1;
const IFLA_XDP_FLAGS: u16 = 3;
const XDP_FLAGS_UPDATE_IF_NOEXIST: u32 = 1;

/// The kernel's log from the moment that it was opened. Reading it needs `CAP_SYSLOG`.
pub struct KernelLog(Option<File>);

impl KernelLog {
    pub fn open() -> Self {
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open("/dev/kmsg");
        Self(file.and_then(|mut file| file.seek(SeekFrom::End(0)).map(|_| file)).ok())
    }

    /// What the driver has said about XDP on `interface` since, or else `error` itself.
    pub fn explain(&mut self, interface: &Interface, error: &io::Error) -> String {
        let Some(file) = &mut self.0 else { return format!("{error}; `dmesg` may say more") };
        let mut buffer = [0; 8192];
        // Each read gives one record: its fields, a semicolon, and then the message.
        let records = std::iter::from_fn(|| {
            let len = file.read(&mut buffer).ok().filter(|&len| len > 0)?;
            Some(String::from_utf8_lossy(&buffer[..len]).into_owned())
        });
        let prefix = format!("{}: ", interface.name);
        let mut messages = records
            .filter_map(|record| Some(record.lines().next()?.split_once(&prefix)?.1.to_owned()));
        let is_relevant =
            |text: &String| ["XDP", "XSK", "MTU"].iter().any(|w| text.to_uppercase().contains(w));
        messages.find(is_relevant).unwrap_or_else(|| error.to_string())
    }
}

/// Asks again by netlink for the native attachment that has just been refused.
pub fn ask_driver(program: &Program, interface: &Interface) -> Option<String> {
    let netlink = Netlink::open().ok()?;
    let set = |fd: RawFd, flags: u32| {
        let mut xdp = Vec::new();
        push_attribute(&mut xdp, IFLA_XDP_FD, &fd.to_ne_bytes());
        push_attribute(&mut xdp, IFLA_XDP_FLAGS, &(Hook::Driver as u32 | flags).to_ne_bytes());
        let mut body = link_header(interface.index, 0);
        push_attribute(&mut body, libc::IFLA_XDP | libc::NLA_F_NESTED as u16, &xdp);
        netlink.exchange(libc::RTM_SETLINK, 0, &body)
    };
    match set(program.as_fd().as_raw_fd(), XDP_FLAGS_UPDATE_IF_NOEXIST) {
        Err(Rejection { reason, .. }) => reason,
        // A program that is attached in this way would outlive the daemon.
        Ok(_) => set(-1, 0).ok().and(None),
    }
}
