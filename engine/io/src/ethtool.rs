//! What a NIC's driver says about it. Nothing here changes anything or needs a privilege.

use std::{io, os::fd::AsRawFd};

use socket2::{Domain, Socket, Type};

use crate::sys::Plain;

const GET_SETTINGS: u32 = 0x01;
const GET_RINGS: u32 = 0x10;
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

    /// Descriptors in each of the hardware's receive rings.
    pub fn rx_ring_size(&self) -> Option<usize> {
        self.query(&[GET_RINGS]).map(|rings: [u32; 9]| rings[5] as usize)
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
