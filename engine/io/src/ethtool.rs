//! What a NIC's driver says about it. Nothing here changes anything or needs a privilege.

use std::{io, os::fd::AsRawFd};

use socket2::{Domain, Socket, Type};

use crate::{
    netlink::{self, Netlink},
    sys::Plain,
};

/// The commands that fill a structure of a fixed size, which is at most [`MAX_WORDS`].
enum Query {
    Settings = 0x01,
    Driver = 0x03,
    Rings = 0x10,
    Pause = 0x12,
    RuleCount = 0x2e,
    Channels = 0x3c,
}

/// The size of the largest structure of a [`Query`], `struct ethtool_drvinfo`.
const MAX_WORDS: usize = 49;

// The answers to these commands are as long as their requests make them.
const GET_STRINGS: u32 = 0x1b;
const GET_STRING_COUNTS: u32 = 0x37;
const GET_FEATURES: u32 = 0x3a;

/// Asks one interface's driver. Each query gives `None` where the driver does not answer it.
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

/// A set of receive offloads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Offloads {
    pub strips_vlan: bool,
    pub gro: bool,
    pub hardware_gro: bool,
    pub lro: bool,
    /// Steering by the rules of `ethtool -N`.
    pub ntuple: bool,
}

/// What a driver can do with XDP, as it is now set up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct XdpFeatures {
    pub redirect: bool,
    pub zero_copy: bool,
    pub multi_buffer: bool,
    /// Whether a zero-copy frame may span a head and the three chunks of a jumbo body.
    pub zero_copy_multi_buffer: bool,
}

impl XdpFeatures {
    /// Returns `None` before Linux 6.3.
    pub fn of(interface: u32) -> Option<Self> {
        // From <linux/netdev.h>.
        const DEV_GET: u8 = 1;
        const IFINDEX: u16 = 1;
        const XDP_FEATURES: u16 = 3;
        const ZERO_COPY_MAX_SEGMENTS: u16 = 4;
        let netlink = Netlink::open_protocol(libc::NETLINK_GENERIC).ok()?;
        let ask = |family, command, key, value: &[u8]| {
            let mut body = vec![command, 1, 0, 0];
            netlink::push_attribute(&mut body, key, value);
            Some(netlink.request(family, 0, &body).ok()?.pop()?.get(4..)?.to_vec())
        };
        let family = ask(
            libc::GENL_ID_CTRL as u16,
            libc::CTRL_CMD_GETFAMILY as u8,
            libc::CTRL_ATTR_FAMILY_NAME as u16,
            b"netdev\0",
        )?;
        let family = netlink::attribute(&family, libc::CTRL_ATTR_FAMILY_ID as u16)?;
        let family = u16::from_ne_bytes(family.try_into().ok()?);
        let device = ask(family, DEV_GET, IFINDEX, &interface.to_ne_bytes())?;
        let bits = u64::from_ne_bytes(netlink::attribute(&device, XDP_FEATURES)?.try_into().ok()?);
        let segments = netlink::attribute(&device, ZERO_COPY_MAX_SEGMENTS);
        Some(Self {
            redirect: bits & 2 != 0,
            zero_copy: bits & 8 != 0,
            multi_buffer: bits & 32 != 0,
            zero_copy_multi_buffer: segments.is_some_and(|count| netlink::u32_at(count, 0) >= 4),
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
        let settings = self.query(Query::Settings)?;
        let half = |word: u32| {
            let [a, b, ..] = word.to_ne_bytes();
            u32::from(u16::from_ne_bytes([a, b]))
        };
        Some(half(settings[7]) << 16 | half(settings[3])).filter(|&speed| speed as i32 > 0)
    }

    /// A driver that does not say has one queue.
    pub fn channels(&self) -> Channels {
        let answer = self.query(Query::Channels).unwrap_or([0; _]);
        let [_, max_rx, _, _, max_combined, rx, tx, _, combined, ..] = answer.map(|n| n as usize);
        Channels {
            rx: (rx + combined).max(1),
            tx: (tx + combined).max(1),
            max: max_rx.max(max_combined).max(1),
            combined: max_rx == 0 || combined > 0,
        }
    }

    pub fn driver(&self) -> Option<Driver> {
        let bytes = self.query(Query::Driver)?.map(u32::to_ne_bytes);
        let text = |at: usize| netlink::text(&bytes.as_flattened()[at..at + 32]);
        Some(Driver { name: text(4), bus: text(100) })
    }

    pub fn rx_ring(&self) -> Option<RxRing> {
        let rings = self.query(Query::Rings)?;
        Some(RxRing { size: rings[5] as usize, max: rings[1] as usize })
    }

    /// Whether the NIC sends pause frames when it runs out of room.
    pub fn sends_pauses(&self) -> Option<bool> {
        self.query(Query::Pause).map(|[_, _, _, tx, ..]| tx != 0)
    }

    /// Whether priority flow control, which replaces pause frames, is on for any priority.
    pub fn has_pfc(&self) -> Option<bool> {
        // From <linux/dcbnl.h>.
        const IEEE_GET: u8 = 21;
        const IFNAME: u16 = 1;
        const IEEE: u16 = 13;
        const IEEE_PFC: u16 = 2;
        let mut body = vec![0, IEEE_GET, 0, 0];
        netlink::push_attribute(&mut body, IFNAME, format!("{}\0", self.interface).as_bytes());
        let reply = Netlink::open().ok()?.request(libc::RTM_GETDCB, 0, &body).ok()?.pop()?;
        let pfc = netlink::attribute(netlink::attribute(reply.get(4..)?, IEEE)?, IEEE_PFC)?;
        pfc.get(1).map(|&priorities| priorities != 0)
    }

    /// How many rules `ethtool -n` lists.
    pub fn steering_rules(&self) -> Option<usize> {
        self.query(Query::RuleCount).map(|words| words[46] as usize)
    }

    /// The offloads that are on.
    pub fn offloads(&self) -> Offloads {
        self.features(|[_, _, active, _]| active).unwrap_or_default()
    }

    /// The offloads that `ethtool -K` can turn on and off.
    pub fn changeable_offloads(&self) -> Offloads {
        self.features(|[available, ..]| available).unwrap_or_default()
    }

    /// Returns the features in one word of each `struct ethtool_get_features_block`. Their bits move
    /// between kernels, so they go by name.
    fn features(&self, word: fn([u32; 4]) -> u32) -> Option<Offloads> {
        const FEATURE_NAMES: u32 = 4;
        const WORDS_IN_NAME: usize = 8;
        let [a, b, c, d, e, f, g, h] = (1u64 << FEATURE_NAMES).to_ne_bytes();
        let [first, second] = [[a, b, c, d], [e, f, g, h]].map(u32::from_ne_bytes);
        // SAFETY: the kernel adds one count for the one set of strings that is asked for.
        let count = unsafe { self.run(&[GET_STRING_COUNTS, 0, first, second], 1) }?[0];
        let (name_words, blocks) = (count as usize * WORDS_IN_NAME, count.div_ceil(32));
        // SAFETY: the kernel adds `count` names, a number that is fixed when it is built.
        let names = unsafe { self.run(&[GET_STRINGS, FEATURE_NAMES, count], name_words) }?;
        // SAFETY: the kernel adds no more blocks than are asked for, of four words each.
        let blocks = unsafe { self.run(&[GET_FEATURES, blocks], blocks as usize * 4) }?;
        let (names, blocks) = (names.as_chunks::<WORDS_IN_NAME>().0, blocks.as_chunks().0);
        let has = |wanted| {
            let is_wanted = |name: &[u32; _]| {
                netlink::text(name.map(u32::to_ne_bytes).as_flattened()) == wanted
            };
            let bit = names.iter().position(is_wanted);
            bit.is_some_and(|bit| word(blocks[bit / 32]) >> (bit % 32) & 1 != 0)
        };
        Some(Offloads {
            strips_vlan: has("rx-vlan-hw-parse"),
            gro: has("rx-gro"),
            hardware_gro: has("rx-gro-hw"),
            lro: has("rx-lro"),
            ntuple: has("rx-ntuple-filter"),
        })
    }

    /// Returns the words of the query's structure, followed by zeros.
    fn query(&self, query: Query) -> Option<[u32; MAX_WORDS]> {
        let command = [query as u32];
        // SAFETY: `MAX_WORDS` covers the structure of every query.
        let rest = unsafe { self.run(&command, MAX_WORDS - 1) }?;
        [&command[..], &rest].concat().try_into().ok()
    }

    /// Runs a command whose structure is `request` and then `len` words, and returns those words.
    ///
    /// # Safety
    /// The kernel is not told the size, so the command must not make it write more than that.
    unsafe fn run(&self, request: &[u32], len: usize) -> Option<Vec<u32>> {
        let mut words = [request, &vec![0; len]].concat();
        let (socket, mut argument) = (self.socket.as_raw_fd(), interface_request(&self.interface));
        argument.ifr_ifru.ifru_data = words.as_mut_ptr().cast();
        // SAFETY: the caller vouches that `words` covers what the kernel writes.
        let status = unsafe { libc::ioctl(socket, libc::SIOCETHTOOL as _, &mut argument) };
        (status == 0).then(|| words.split_off(request.len()))
    }
}

pub(crate) fn interface_request(name: &str) -> libc::ifreq {
    let mut request = libc::ifreq::zeroed();
    for (to, from) in request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(name.bytes()) {
        *to = from as libc::c_char;
    }
    request
}
