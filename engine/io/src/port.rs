//! What every back end offers.

use std::{
    io,
    net::{IpAddr, Ipv4Addr},
    os::fd::BorrowedFd,
};

use serde::{Deserialize, Serialize};
use swml_wire::{Burst, Flow, MacAddr};

use crate::{Backend, OpenError};

/// An open port: one [`Lane`] for each poll core, and a [`Device`] for the controller.
pub struct Port {
    pub info: PortInfo,
    pub lanes: Vec<Lane>,
    pub device: Box<dyn Device>,
}

/// One core's share of a port. No call on it blocks, allocates or logs.
pub struct Lane {
    pub receiver: Box<dyn Receiver>,
    pub transmitter: Box<dyn Transmitter>,
}

impl Lane {
    pub fn new(receiver: impl Receiver + 'static, transmitter: impl Transmitter + 'static) -> Self {
        Self { receiver: Box::new(receiver), transmitter: Box::new(transmitter) }
    }
}

/// Reads the queues whose number, modulo the number of lanes, is this lane's.
pub trait Receiver: Send {
    /// Calls `deliver` with up to `limit` frames, each with its VLAN tag, and returns how many.
    fn receive_bursts(&mut self, limit: usize, deliver: &mut dyn FnMut(Burst<'_>)) -> usize;

    /// As [`Receiver::receive_bursts`], one frame at a time.
    fn receive(&mut self, limit: usize, deliver: &mut dyn FnMut(&[u8])) -> usize {
        self.receive_bursts(limit, &mut |burst| burst.for_each(&mut *deliver))
    }

    /// Descriptors to sleep on once `receive` has returned 0. There are none if the back end cannot
    /// signal.
    fn descriptors(&self) -> Vec<BorrowedFd<'_>>;

    /// The same receiver, if its frames can outlast their burst. Use it in one of the two ways only.
    fn lender(&mut self) -> Option<&mut dyn Lender> {
        None
    }
}

/// A receiver that leaves frames in their buffers until they are given back, the oldest first.
///
/// # Safety
///
/// A frame that [`Lender::lend`] has delivered must stay readable and unchanged, for any thread,
/// until [`Lender::take_back`] has counted it or the lender is dropped.
#[allow(unsafe_code)]
pub unsafe trait Lender {
    /// How many frames may be out at once. It has that many buffers beyond its rings' needs.
    fn credit(&self) -> usize;

    /// Calls `deliver` with up to `limit` frames, and returns how many. The credit must cover them.
    fn lend(&mut self, limit: usize, deliver: &mut dyn FnMut(&[&[u8]])) -> usize;

    /// Takes back the oldest `count` frames that are out.
    fn take_back(&mut self, count: usize);
}

/// A body is quicker for the CPU from about 512 B. The rest pays for the NIC's second descriptor.
pub const SHORTEST_BODY: usize = 1024;

/// Room for a frame's headers, up to and including SwitchML's.
pub type Head = [u8; 64];

/// The [feature](PortInfo::features) of a port that has a [`Transmitter::shortest_body`].
pub(crate) const SHARED_BODIES: &str = "shared-bodies";

/// Sends frames. Those of one flow leave in order.
pub trait Transmitter: Send {
    /// Queues a frame of `len` bytes, at most [`PortInfo::max_frame`], which the caller must fill.
    /// `None` means that there is no room until a `flush` makes some.
    fn reserve(&mut self, len: usize) -> Option<&mut [u8]>;

    /// Whether it sends on sockets, and so has [`Transmitter::reserve_shared`].
    fn shares_payloads(&self) -> bool {
        false
    }

    /// As [`Transmitter::reserve`], for a UDP payload that goes to each of `flows`. There are 1 to
    /// [`MAX_WORKERS`](swml_wire::MAX_WORKERS) of them.
    fn reserve_shared(&mut self, _flows: &[Flow], _len: usize) -> Option<&mut [u8]> {
        None
    }

    /// The length from which it is quicker to send one body behind several heads than to copy it.
    /// It is `None` if that is never so, or if the device cannot gather a frame.
    fn shortest_body(&self) -> Option<usize> {
        None
    }

    /// Begins a body of `len` bytes, which the caller must fill. It ends every frame of
    /// [`Transmitter::reserve_head`] until the next body begins, even after a flush.
    fn reserve_body(&mut self, _len: usize) -> Option<&mut [u8]> {
        None
    }

    /// As [`Transmitter::reserve`], for a frame of the head's first `len` bytes and the latest body.
    fn reserve_head(&mut self, _len: usize) -> Option<&mut Head> {
        None
    }

    /// Passes queued frames on, and returns whether it needs calling again: to finish, or because
    /// the device has yet to give any room back.
    fn flush(&mut self) -> bool;

    /// Returns the state after the last `flush`, or `None` if the port has no device to wait for.
    fn progress(&self) -> Option<TxProgress> {
        None
    }
}

/// What has become of a transmitter's frames. The rest were refused, and have been counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TxProgress {
    /// Frames that have left.
    pub sent: u64,
    /// Frames that still wait for the device.
    pub held: usize,
}

/// The controller's side of a port. It outlives the lanes; dropping it undoes the port's set-up.
pub trait Device: Send {
    fn status(&mut self) -> DeviceStatus;

    /// Changes which frames the port takes.
    fn set_filter(&mut self, filter: &Filter) -> io::Result<()>;

    /// Describes a change that `status` has seen on the interface, and that only new lanes can
    /// follow.
    fn outdated_by(&mut self) -> Option<String> {
        None
    }

    /// Resets a device that cannot be closed and opened again, and returns its new lanes. The old
    /// ones must have been dropped. Any other device returns `None`.
    fn restart(&mut self) -> Option<Result<(PortInfo, Vec<Lane>), OpenError>> {
        None
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PortInfo {
    pub name: String,
    /// The index of the interface that gets the frames which the port leaves to the kernel.
    pub kernel_index: Option<u32>,
    /// How the back end runs, such as `zero-copy`, or a DPDK driver's name.
    pub mode: String,
    /// Why the port did not get the fastest mode, in the driver's words where it gave any.
    pub slower_because: Option<String>,
    /// What else makes it fast, such as `busy-poll`.
    pub features: Vec<&'static str>,
    pub mac: MacAddr,
    /// The largest IP packet that the link and the back end both carry.
    pub mtu: usize,
    pub queues: usize,
    /// Frames that each queue can hold before it loses any.
    pub ring_size: usize,
    /// Whether the kernel sees the frames that this port takes, as well.
    pub shares_frames: bool,
    /// Things the operator should know, each with its fix.
    pub warnings: Vec<String>,
}

impl PortInfo {
    /// The longest frame in either direction: the MTU, an Ethernet header and a VLAN tag.
    pub fn max_frame(&self) -> usize {
        self.mtu + 18
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LinkState {
    #[default]
    Up,
    Down,
    /// The interface no longer exists.
    Gone,
}

/// What only the kernel or the hardware knows. Counts start when the port opens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DeviceStatus {
    pub link: LinkState,
    pub megabits_per_second: Option<u32>,
    /// Frames lost because a receive ring was full.
    pub rx_overruns: u64,
    /// Frames that were damaged, or too long for the link or the buffers.
    pub rx_errors: u64,
    /// Queued frames that the kernel or the device refused or dropped.
    pub tx_errors: u64,
    /// Frames that the lanes have lent and not yet taken back.
    pub lent_frames: usize,
}

/// Which frames a port takes. A back end may deliver more, but never keeps others from the kernel.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Filter {
    /// The kernel has `ip` too. Take UDP to the SwitchML ports, UC packets to the switch's queue
    /// pairs, and Connection Manager messages that name one of `cm_ports` or a connection of ours.
    SharedAddress { ip: Ipv4Addr, mac: MacAddr, cm_ports: Vec<u16> },
    /// The address is the switch's alone. Take all IPv4 and ARP for `ip`, whatever its MAC.
    OwnAddress { ip: Ipv4Addr, mac: MacAddr },
    /// For the `udp` back end: addresses of the host, at least one. The first gets every SwitchML
    /// port, and the others the one that the native protocol uses.
    Sockets { ips: Vec<IpAddr>, mac: MacAddr },
    /// The port is part of a bridge.
    Everything,
    /// The port is part of a bridge, but the host uses it too. Leave what is for these addresses.
    AllExcept(Vec<IpAddr>),
}

impl Filter {
    /// The switch's addresses, unless the port has sockets or is part of a bridge.
    pub fn address(&self) -> Option<(Ipv4Addr, MacAddr)> {
        match *self {
            Self::SharedAddress { ip, mac, .. } | Self::OwnAddress { ip, mac } => Some((ip, mac)),
            Self::Sockets { .. } | Self::Everything | Self::AllExcept(_) => None,
        }
    }

    /// Whether it wants frames that a NIC with the address `nic` would discard.
    pub(crate) fn needs_promiscuity(&self, nic: MacAddr) -> bool {
        self.address().is_none_or(|(_, mac)| mac != nic)
    }
}

#[derive(Clone, Debug)]
pub struct PortOptions {
    pub backend: Backend,
    /// A kernel interface, or for DPDK a device name or port number.
    pub interface: String,
    pub filter: Filter,
    /// The CPU of each lane. There is at least one.
    pub cores: Vec<usize>,
    pub ring_size: usize,
    /// The arguments for DPDK's EAL. Only those of the first port that opens are used.
    pub eal_args: Vec<String>,
}

/// A port as the benchmark's [baseline](crate::echo). Each run sends back one burst from the first
/// queue, and returns how many frames that was.
#[cfg(feature = "echo")]
pub type Echo = Box<dyn FnMut() -> usize + Send>;
