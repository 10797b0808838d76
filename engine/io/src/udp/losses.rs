//! Datagrams that the kernel loses around the sockets, and tells no system call of.

use std::{
    fs::File,
    io::{self, Seek},
    time::{Duration, Instant},
};

use crate::{
    OpenError,
    error::During,
    interface::Interface,
    interfaces::Interfaces,
    netlink::{Netlink, attribute, u32_at},
};

const QDISC_HEADER_LEN: usize = 20;
const TC_H_ROOT: u32 = u32::MAX;
/// Listing the queues is slow on a host with many interfaces, so an idle port does it rarely.
const IDLE_READ_INTERVAL: Duration = Duration::from_secs(1);

/// What the queueing disciplines under an interface drop while the port is sending. They count the
/// host's other packets too.
pub struct QueueDrops {
    netlink: Netlink,
    interfaces: Vec<u32>,
    /// The kernel's count, and when it was read.
    latest: (u32, Instant),
    total: u64,
}

impl QueueDrops {
    pub fn open(interface: &Interface) -> Result<Self, OpenError> {
        let interfaces = Interfaces::read().during("list the interfaces")?;
        let below = interfaces.list.iter().filter(|lower| interfaces.leads_to(lower, interface));
        let mut drops = Self {
            netlink: Netlink::open().during("open a netlink socket")?,
            interfaces: below.map(|interface| interface.index).collect(),
            latest: (0, Instant::now()),
            total: 0,
        };
        drops.latest.0 = drops.read();
        Ok(drops)
    }

    /// Returns the drops so far. `has_sent` is whether the port has sent anything since the last
    /// call.
    pub fn total(&mut self, has_sent: bool) -> u64 {
        if has_sent || self.latest.1.elapsed() >= IDLE_READ_INTERVAL {
            let (before, now) = (self.latest.0, self.read());
            self.latest = (now, Instant::now());
            // A queue that has been replaced counts from zero.
            self.total +=
                if has_sent { u64::from(now.checked_sub(before).unwrap_or(now)) } else { 0 };
        }
        self.total
    }

    fn read(&self) -> u32 {
        let all =
            self.netlink.request(libc::RTM_GETQDISC, libc::NLM_F_DUMP, &[0; QDISC_HEADER_LEN]);
        let drops = |qdisc: &Vec<u8>| {
            let (header, attributes) = qdisc.split_at_checked(QDISC_HEADER_LEN)?;
            let is_ours =
                self.interfaces.contains(&u32_at(header, 4)) && u32_at(header, 12) == TC_H_ROOT;
            // In `struct tc_stats`, the drops follow the bytes and the packets.
            attribute(attributes, libc::TCA_STATS)
                .filter(|_| is_ours)
                .map(|stats| u32_at(stats, 12))
        };
        all.unwrap_or_default().iter().filter_map(drops).fold(0, u32::wrapping_add)
    }
}

/// Splits the sockets' drops by cause. A socket has one count for a full buffer and for a wrong
/// checksum, and only the whole namespace has one for the checksums alone.
pub struct ReceiveDrops {
    /// The kernel's counters for IPv4, and for IPv6 if it has that.
    statistics: (File, Option<File>),
    /// The sockets' drops and the namespace's checksum errors that have been accounted for.
    seen: (u64, u64),
    /// Checksum errors that the last reading had no drops for. A socket counts its drop a little
    /// later.
    unmatched: u64,
    pub bad_checksums: u64,
    pub overruns: u64,
}

impl ReceiveDrops {
    pub fn open() -> Result<Self, OpenError> {
        let open = |name| File::open(format!("/proc/thread-self/net/{name}"));
        let statistics = (open("snmp").during("read UDP's statistics")?, open("snmp6").ok());
        let mut drops =
            Self { statistics, seen: (0, 0), unmatched: 0, bad_checksums: 0, overruns: 0 };
        drops.seen.1 = drops.checksum_errors().unwrap_or(0);
        Ok(drops)
    }

    pub fn update(&mut self, socket_drops: u64) {
        let errors = self.checksum_errors().unwrap_or(self.seen.1);
        let new_drops = socket_drops.saturating_sub(self.seen.0);
        let new_errors = errors.saturating_sub(self.seen.1);
        self.seen = (socket_drops, errors);
        let bad = new_drops.min(self.unmatched + new_errors);
        self.unmatched = new_errors.min(self.unmatched + new_errors - bad);
        self.bad_checksums += bad;
        self.overruns += new_drops - bad;
    }

    fn checksum_errors(&mut self) -> Option<u64> {
        let read = |file: &mut File| file.rewind().and_then(|()| io::read_to_string(file)).ok();
        let (text, for_ipv6) =
            (read(&mut self.statistics.0)?, self.statistics.1.as_mut().and_then(read));
        let mut rows =
            text.lines().filter(|row| row.starts_with("Udp:")).map(str::split_whitespace);
        let (_, ipv4) = rows.next()?.zip(rows.next()?).find(|&(name, _)| name == "InCsumErrors")?;
        let mut rows = for_ipv6.iter().flat_map(|text| text.lines());
        let ipv6 = rows.find_map(|row| row.strip_prefix("Udp6InCsumErrors")).unwrap_or("0");
        [ipv4, ipv6].iter().map(|count| count.trim().parse::<u64>().ok()).sum()
    }
}
