//! The part of a [`DeviceStatus`] that every kernel interface has.

use crate::{
    DeviceStatus, LinkState, OpenError,
    error::During,
    ethtool::Ethtool,
    interface::{Interface, Losses},
    netlink::Netlink,
};

pub struct Monitor {
    netlink: Netlink,
    ethtool: Ethtool,
    at_open: Interface,
    latest: Interface,
    unreported_drops: u64,
}

impl Monitor {
    pub fn open(interface: &Interface) -> Result<Self, OpenError> {
        Ok(Self {
            netlink: Netlink::open().during("open a netlink socket")?,
            ethtool: Ethtool::open(&interface.name).during("open a socket")?,
            at_open: interface.clone(),
            latest: interface.clone(),
            unreported_drops: 0,
        })
    }

    /// Returns the link's state, and the frames that were lost before any socket saw them or after
    /// they left one.
    pub fn status(&mut self) -> DeviceStatus {
        match Interface::by_index(&self.netlink, self.at_open.index) {
            // An interface that comes back from another namespace has lost its sockets.
            Ok(_) if self.latest.link == LinkState::Gone => {}
            Ok(now) => self.latest = now,
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => {
                self.latest.link = LinkState::Gone
            }
            Err(_) => {}
        }
        // A NIC calls a frame over its MTU an error, but veth calls it a drop.
        let too_long = if self.at_open.is("veth") { self.since_open(|l| l.dropped) } else { 0 };
        DeviceStatus {
            link: self.latest.link,
            megabits_per_second: self.ethtool.megabits_per_second(),
            rx_overruns: self.since_open(|losses| losses.missed),
            rx_errors: self.since_open(|losses| losses.errors) + too_long,
            tx_errors: self.since_open(|losses| losses.tx_errors),
            lent_frames: 0,
        }
    }

    fn since_open(&self, count: fn(&Losses) -> u64) -> u64 {
        count(&self.latest.losses).saturating_sub(count(&self.at_open.losses))
    }

    /// The interface as `status` last saw it, without its addresses.
    pub fn interface(&self) -> &Interface {
        &self.latest
    }

    /// Frames that were dropped on the way out with no error for the sender: those that the
    /// interface and its queues have dropped, less those that a system call `reported`.
    pub fn unreported_drops(&mut self, in_queues: u64, reported: u64) -> u64 {
        let dropped = self.since_open(|losses| losses.tx_dropped) + in_queues;
        self.unreported_drops = self.unreported_drops.max(dropped.saturating_sub(reported));
        self.unreported_drops
    }

    /// Describes a change of the MTU, which outdates a port because its buffers are sized by the
    /// MTU.
    pub fn mtu_change(&self) -> Option<String> {
        let (before, now) = (self.at_open.mtu, self.latest.mtu);
        (now != before).then(|| format!("its MTU has changed from {before} to {now}"))
    }

    /// Takes the present MTU as the port's, for a device that has followed it without being closed.
    pub fn accept_mtu(&mut self) {
        self.at_open.mtu = self.latest.mtu;
    }

    /// Returns `rx_errors` less the frames that an AF_XDP socket turned away, which veth counts as
    /// well.
    pub fn without_drops(&self, rx_errors: u64, by_sockets: u64) -> u64 {
        if self.at_open.is("veth") { rx_errors.saturating_sub(by_sockets) } else { rx_errors }
    }
}
