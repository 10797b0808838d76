//! The part of a [`DeviceStatus`] that every kernel interface has.

use crate::{
    DeviceStatus, Link, OpenError,
    error::During,
    ethtool::Ethtool,
    interface::{Interface, Losses},
    netlink::Netlink,
};

pub struct Monitor {
    netlink: Netlink,
    ethtool: Ethtool,
    index: u32,
    is_veth: bool,
    at_open: Losses,
    latest: Losses,
    link: Link,
}

impl Monitor {
    pub fn open(interface: &Interface) -> Result<Self, OpenError> {
        Ok(Self {
            netlink: Netlink::open().during("open a netlink socket")?,
            ethtool: Ethtool::open(&interface.name).during("open a socket")?,
            index: interface.index,
            is_veth: interface.kind.as_deref() == Some("veth"),
            at_open: interface.losses,
            latest: interface.losses,
            link: interface.link,
        })
    }

    /// The link, and the frames that were lost before any socket saw them.
    pub fn status(&mut self) -> DeviceStatus {
        match Interface::by_index(&self.netlink, self.index) {
            Ok(now) => (self.link, self.latest) = (now.link, now.losses),
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => self.link = Link::Gone,
            Err(_) => {}
        }
        let since_open =
            |count: fn(&Losses) -> u64| count(&self.latest).saturating_sub(count(&self.at_open));
        // A NIC calls a frame over its MTU an error, but veth calls it a drop.
        let too_long = if self.is_veth { since_open(|losses| losses.dropped) } else { 0 };
        DeviceStatus {
            link: self.link,
            megabits_per_second: self.ethtool.megabits_per_second(),
            rx_overruns: since_open(|losses| losses.missed),
            rx_errors: since_open(|losses| losses.errors) + too_long,
            tx_errors: 0,
        }
    }

    /// `rx_errors` less the frames that an AF_XDP socket turned away, which veth counts as well.
    pub fn without_drops(&self, rx_errors: u64, by_sockets: u64) -> u64 {
        if self.is_veth { rx_errors.saturating_sub(by_sockets) } else { rx_errors }
    }
}
