//! The `udp` back end: ordinary sockets, which GRO and GSO make fast. It needs no privileges.
//!
//! The pipeline takes and gives Ethernet frames, so the receiver makes up headers for each datagram,
//! and the transmitter strips them again. They have the datagram's own addresses, of IPv4 or IPv6.
//! Each lane has a socket of its own for each address and port, so a reply comes from the address
//! that was called.

mod losses;
mod receive;
mod sockets;
mod transmit;
mod turns;

use std::{
    collections::BTreeMap,
    io,
    net::{IpAddr, SocketAddr, UdpSocket},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use swml_wire::{Ethernet, MAX_MTU, MacAddr, switchml::PORTS};

pub use self::sockets::bind;
use self::{
    losses::{QueueDrops, ReceiveDrops},
    receive::UdpReceiver,
    sockets::{Bound, LaneSockets},
    transmit::UdpTransmitter,
};
use crate::{
    Device, DeviceStatus, Filter, Lane, OpenError, Port, PortInfo, PortOptions,
    error::During,
    interface::{Interface, host_addresses},
    monitor::Monitor,
    sys::{self, Counter, TxCounters},
};

/// What the kernel charges a socket for a lone datagram with 1024 B of values.
const CHARGE_PER_DATAGRAM: usize = 2304;

/// What the lanes and the device all use.
#[derive(Default)]
struct Shared {
    mac: AtomicU64,
    too_long: Counter,
    tx: TxCounters,
    /// Whether any lane has sent since the device last looked.
    has_sent: AtomicBool,
}

/// The receive buffer that each socket asks for. The kernel doubles it, which makes room for a full
/// ring of the largest payloads.
pub fn udp_buffer_len(ring_size: usize) -> usize {
    ring_size * 2 * CHARGE_PER_DATAGRAM
}

pub fn open(options: &PortOptions) -> Result<Port, OpenError> {
    let interface = Interface::find_enabled(&options.interface)?;
    let mut device = UdpDevice {
        interface: options.interface.clone(),
        monitor: Monitor::open(&interface)?,
        lanes: options.cores.len(),
        sockets: BTreeMap::new(),
        wanted: Vec::new(),
        skipped: Vec::new(),
        shared: Arc::default(),
        ring_size: options.ring_size,
        has_moved: false,
        earlier_drops: 0,
        receive_drops: ReceiveDrops::open()?,
        queue_drops: QueueDrops::open(&interface)?,
    };
    device.bind(&options.filter)?;
    let (info, lanes) = device.open_lanes()?;
    Ok(Port { info, lanes, device: Box::new(device) })
}

/// Makes one lane of a socket that is bound to any port, with room for `packets`. Its frames are to
/// `mac`, the address that was called, and the first SwitchML port.
pub fn udp_lane(socket: UdpSocket, mac: MacAddr, packets: usize) -> io::Result<Lane> {
    let address = SocketAddr::new(socket.local_addr()?.ip(), *PORTS.start());
    let socket = sockets::prepare(socket.into(), address.ip(), udp_buffer_len(packets))?.into();
    let sockets = LaneSockets::watch(vec![Bound { socket, address }])?;
    let shared = Arc::new(Shared { mac: mac.to_u64().into(), ..Shared::default() });
    Ok(lane(sockets, &shared, Ethernet::HEADER_LEN + MAX_MTU))
}

fn lane(sockets: Arc<LaneSockets>, shared: &Arc<Shared>, max_frame: usize) -> Lane {
    let receiver = UdpReceiver::new(sockets.clone(), shared.clone(), max_frame);
    Lane::new(receiver, UdpTransmitter::new(sockets, shared.clone()))
}

struct UdpDevice {
    interface: String,
    monitor: Monitor,
    lanes: usize,
    /// Each lane's socket for each address that the lanes have now, or are to have.
    sockets: BTreeMap<SocketAddr, Vec<Bound>>,
    /// The addresses of the next lanes, and why others are not among them.
    wanted: Vec<SocketAddr>,
    skipped: Vec<String>,
    shared: Arc<Shared>,
    ring_size: usize,
    /// Whether the present lanes have other addresses than those.
    has_moved: bool,
    /// The drops of sockets that have been closed.
    earlier_drops: u64,
    receive_drops: ReceiveDrops,
    queue_drops: QueueDrops,
}

impl UdpDevice {
    /// Opens the sockets that `filter` adds. They hold what comes until there are lanes for them.
    fn bind(&mut self, filter: &Filter) -> Result<(), OpenError> {
        let (ips, mac) = match filter {
            Filter::Sockets { ips, mac } => (ips.clone(), *mac),
            other => {
                let (ip, mac) = other.address().ok_or(OpenError::UdpCannotBridge)?;
                (vec![IpAddr::V4(ip)], mac)
            }
        };
        let assigned = host_addresses().during("list the addresses")?;
        let (mut fresh, mut wanted, mut skipped) = (Vec::new(), Vec::new(), Vec::new());
        let first = PORTS.map(|port| SocketAddr::new(ips[0], port));
        for address in first.chain(ips[1..].iter().map(|&ip| (ip, *PORTS.start()).into())) {
            if !self.sockets.contains_key(&address) {
                let is_assigned = assigned.iter().any(|net| net.addr() == address.ip());
                let buffer_len = udp_buffer_len(self.ring_size);
                match sockets::bind_lanes(address, is_assigned, self.lanes, buffer_len) {
                    Ok(by_lane) => fresh.push((address, by_lane)),
                    Err(error) if address.ip() == ips[0] => return Err(error),
                    Err(error) => {
                        skipped.push(format!("{} is left out: {error}", address.ip()));
                        continue;
                    }
                }
            }
            wanted.push(address);
        }
        self.sockets.extend(fresh);
        self.has_moved |= wanted != self.wanted || skipped != self.skipped;
        (self.wanted, self.skipped) = (wanted, skipped);
        self.shared.mac.store(mac.to_u64(), Relaxed);
        Ok(())
    }

    /// Earlier lanes must have been dropped.
    fn open_lanes(&mut self) -> Result<(PortInfo, Vec<Lane>), OpenError> {
        let unwanted = self.sockets.extract_if(.., |address, _| !self.wanted.contains(address));
        self.earlier_drops += unwanted.map(|(_, by_lane)| drops(&by_lane)).sum::<u64>();
        self.has_moved = false;

        let mut info = self.monitor.interface().port_info("sockets", self.lanes, self.ring_size);
        info.warnings.extend_from_slice(&self.skipped);
        // A socket for a later address may have been granted less than start-up's privileges gave.
        let room = |address| {
            let granted = self.sockets[address][0].socket.recv_buffer_size();
            granted.map(|bytes| self.ring_size.min(bytes / CHARGE_PER_DATAGRAM))
        };
        let rooms: io::Result<Vec<_>> = self.wanted.iter().map(room).collect();
        let rooms = rooms.during("read a socket's buffer size")?;
        info.ring_size = rooms[0];
        if let Some(least) = rooms.into_iter().min().filter(|&least| least < self.ring_size) {
            let buffer_len = udp_buffer_len(self.ring_size);
            info.warnings.push(format!(
                "a UDP socket holds only {least} packets, not {}: raise the limit with \
                 `sysctl -w net.core.rmem_max={buffer_len} net.core.wmem_max={buffer_len}`",
                self.ring_size
            ));
        }
        let open = |index: usize| {
            let all = self.wanted.iter().map(|address| self.sockets[address][index].clone());
            let sockets = LaneSockets::watch(all.collect()).during("watch the UDP sockets")?;
            Ok(lane(sockets, &self.shared, info.max_frame()))
        };
        let lanes = (0..self.lanes).map(open).collect::<Result<_, OpenError>>()?;
        Ok((info, lanes))
    }

    fn socket_drops(&self) -> u64 {
        self.earlier_drops + self.sockets.values().map(|by_lane| drops(by_lane)).sum::<u64>()
    }
}

fn drops(sockets: &[Bound]) -> u64 {
    let of_one = |Bound { socket, .. }: &Bound| {
        let memory = sys::option::<[u32; 9]>(socket, libc::SOL_SOCKET, libc::SO_MEMINFO);
        memory.map_or(0, |memory| u64::from(memory[libc::SK_MEMINFO_DROPS as usize]))
    };
    sockets.iter().map(of_one).sum()
}

impl Device for UdpDevice {
    fn status(&mut self) -> DeviceStatus {
        let mut status = self.monitor.status();
        self.receive_drops.update(self.socket_drops());
        let Shared { too_long, tx, has_sent, .. } = &*self.shared;
        let in_queues = self.queue_drops.total(has_sent.swap(false, Relaxed));
        status.rx_overruns += self.receive_drops.overruns;
        status.rx_errors += self.receive_drops.bad_checksums + too_long.get();
        status.tx_errors +=
            tx.lost.get() + self.monitor.unreported_drops(in_queues, tx.reported.get());
        status
    }

    fn outdated_by(&mut self) -> Option<String> {
        self.monitor.mtu_change().or(self.has_moved.then(|| "its addresses have changed".into()))
    }

    /// The sockets stay, since new ones would not get the buffers that start-up's privileges gave.
    fn restart(&mut self) -> Option<Result<(PortInfo, Vec<Lane>), OpenError>> {
        Some(Interface::find_enabled(&self.interface).and_then(|interface| {
            self.monitor = Monitor::open(&interface)?;
            self.queue_drops = QueueDrops::open(&interface)?;
            self.shared.tx.reported.clear();
            self.open_lanes()
        }))
    }

    fn set_filter(&mut self, filter: &Filter) -> io::Result<()> {
        self.bind(filter).map_err(io::Error::other)
    }
}
