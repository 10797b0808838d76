//! What a NIC's driver says about it. Nothing here changes anything or needs a privilege.

use std::{io, os::fd::AsRawFd};

use socket2::{Domain, Socket, Type};

use crate::{
    netlink::{self, Netlink},
    sys::Plain,
};

const GET_SETTINGS: u32 = 0x01;
const GET_DRIVER: u32 = 0x03;
const GET_RINGS: u32 = 0x10;
const GET_PAUSE: u32 = 0x12;
const GET_FLAGS: u32 = 0x25;
const GET_GRO: u32 = 0x2b;
const GET_CHANNELS: u32 = 0x3c;

/// Each query gives `None` where the driver does not answer it.
pub struct Ethtool {
    socket: Socket,
    interface: String,
}

/// The queues in use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Channels {
    pub rx: usize,
    pub tx: usize,
    /// The most receive queues that the device can have.
    pub max: usize,
    /// Whether queues come in pairs.
    pub combined: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Driver {
    pub name: String,
    /// A PCI address, for most NICs.
    pub bus: String,
}

/// Descriptors in each of the hardware's receive rings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RxRing {
    pub size: usize,
    pub max: usize,
}

/// The receive offloads that are on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Offloads {
    pub strips_vlan: bool,
    pub gro: bool,
    pub lro: bool,
}

/// What a driver can do with XDP, as it is now set up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct XdpFeatures {
    pub redirect: bool,
    pub zero_copy: bool,
    pub multi_buffer: bool,
}

impl XdpFeatures {
    /// `None` before Linux 6.3.
    pub fn of(interface: u32) -> Option<Self> {
        // From <linux/netdev.h>.
        const DEV_GET: u8 = 1;
        const IFINDEX: u16 = 1;
        const XDP_FEATURES: u16 = 3;
        let netlink = Netlink::open_protocol(libc::NETLINK_GENERIC).ok()?;
        let ask = |family, command, (key, value): (u16, &[u8]), wanted| {
            let mut body = vec![command, 1, 0, 0];
            netlink::push_attribute(&mut body, key, value);
            let reply = netlink.request(family, 0, &body).ok()?.pop()?;
            netlink::attribute(reply.get(4..)?, wanted).map(<[u8]>::to_vec)
        };
        let name = (libc::CTRL_ATTR_FAMILY_NAME as u16, &b"netdev\0"[..]);
        let family = ask(
            libc::GENL_ID_CTRL as u16,
            libc::CTRL_CMD_GETFAMILY as u8,
            name,
            libc::CTRL_ATTR_FAMILY_ID as u16,
        )?;
        let family = u16::from_ne_bytes(family.try_into().ok()?);
        let bits = ask(family, DEV_GET, (IFINDEX, &interface.to_ne_bytes()), XDP_FEATURES)?;
        let bits = u64::from_ne_bytes(bits.try_into().ok()?);
        Some(Self {
            redirect: bits & 2 != 0,
            zero_copy: bits & 8 != 0,
            multi_buffer: bits & 32 != 0,
        })
    }
}

impl Channels {
    /// The arguments of `ethtool -L DEV` that set `count` queues.
    pub fn arguments(&self, count: usize) -> String {
        if self.combined { format!("combined {count}") } else { format!("rx {count} tx {count}") }
    }
}

impl Ethtool {
    pub fn open(interface: &str) -> io::Result<Self> {
        let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
        Ok(Self { socket, interface: interface.into() })
    }

    pub fn megabits_per_second(&self) -> Option<u32> {
        let settings: [u32; 11] = self.query(&[GET_SETTINGS])?;
        let half = |word: u32| {
            let [a, b, ..] = word.to_ne_bytes();
            u32::from(u16::from_ne_bytes([a, b]))
        };
        Some(half(settings[7]) << 16 | half(settings[3])).filter(|&speed| speed as i32 > 0)
    }

    /// A driver that does not say has one queue.
    pub fn channels(&self) -> Channels {
        let answer = self.query(&[GET_CHANNELS]).unwrap_or_default();
        let [_, max_rx, _, _, max_combined, rx, tx, _, combined] = answer.map(|n| n as usize);
        Channels {
            rx: (rx + combined).max(1),
            tx: (tx + combined).max(1),
            max: max_rx.max(max_combined).max(1),
            combined: max_rx == 0 || combined > 0,
        }
    }

    pub fn driver(&self) -> Option<Driver> {
        let bytes = self.query::<49>(&[GET_DRIVER])?.map(u32::to_ne_bytes);
        let text = |at: usize| netlink::text(&bytes.as_flattened()[at..at + 32]);
        Some(Driver { name: text(4), bus: text(100) })
    }

    pub fn rx_ring(&self) -> Option<RxRing> {
        let rings: [u32; 9] = self.query(&[GET_RINGS])?;
        Some(RxRing { size: rings[5] as usize, max: rings[1] as usize })
    }

    /// Whether the NIC sends pause frames when it runs out of room.
    pub fn sends_pauses(&self) -> Option<bool> {
        self.query(&[GET_PAUSE]).map(|[_, _, _, tx]| tx != 0)
    }

    pub fn offloads(&self) -> Offloads {
        let value = |command| self.query(&[command]).map_or(0, |[_, value]| value);
        let flags = value(GET_FLAGS);
        Offloads {
            strips_vlan: flags & 1 << 8 != 0,
            gro: value(GET_GRO) != 0,
            lro: flags & 1 << 15 != 0,
        }
    }

    /// Runs a command whose structure starts with `request` and has at most `N` words.
    fn query<const N: usize>(&self, request: &[u32]) -> Option<[u32; N]> {
        let mut words = [0; N];
        words[..request.len()].copy_from_slice(request);
        let mut argument = interface_request(&self.interface);
        argument.ifr_ifru.ifru_data = words.as_mut_ptr().cast();
        // SAFETY: each caller's `N` covers the structure that its command makes the kernel write.
        let status =
            unsafe { libc::ioctl(self.socket.as_raw_fd(), libc::SIOCETHTOOL as _, &mut argument) };
        (status == 0).then_some(words)
    }
}

pub(crate) fn interface_request(name: &str) -> libc::ifreq {
    let mut request = libc::ifreq::zeroed();
    for (to, from) in request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(name.bytes()) {
        *to = from as libc::c_char;
    }
    request
}
