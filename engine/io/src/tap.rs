//! The host port: a TAP interface, through which the kernel is one more machine on the switch.
//! It carries only control traffic, so it spends a system call on each frame.

use std::{
    fs::File,
    io::{self, Read, Write},
    net::Ipv4Addr,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd},
        unix::fs::OpenOptionsExt,
    },
    sync::Arc,
};

use etherparse::checksum::Sum16BitWords;
use nix::errno::Errno;
use swml_wire::{Burst, Ethernet, Ipv4, MacAddr};

use crate::{
    Device, DeviceStatus, Filter, Lane, LinkState, OpenError, Port, PortInfo, Receiver,
    Transmitter,
    error::{During, retry_while_held},
    ethtool::interface_request,
    interface::{self, Interface},
    monitor::Monitor,
    netlink::{Netlink, push_attribute},
    sys::Counter,
};

/// The metric of the port's route. It is high, so that any other interface on the same subnet keeps
/// the host's traffic.
const ROUTE_METRIC: u32 = 1 << 20;
const IFA_RT_PRIORITY: u16 = 9;
/// The default `txqueuelen` of a TAP interface.
const QUEUE_LEN: usize = 1000;

/// Creates an interface that lasts as long as the port. Lane 0 receives, and every lane transmits.
pub fn open(
    name: &str,
    mac: MacAddr,
    ip: Ipv4Addr,
    prefix_len: u8,
    mtu: usize,
    lanes: usize,
) -> Result<Port, OpenError> {
    let file = Arc::new(create(name)?);
    let created = Interface::find(name)?;
    let mut device = TapDevice {
        monitor: Monitor::open(&created)?,
        file,
        lanes,
        index: created.index,
        ip,
        prefix_len,
        refused: Counter::default(),
    };
    device.bring_up(mac, mtu).during("bring the host port up")?;

    let (info, lanes) = device.open_lanes()?;
    Ok(Port { info, lanes, device: Box::new(device) })
}

fn create(name: &str) -> Result<File, OpenError> {
    swml_limits::check_host_port_name(name).map_err(OpenError::HostPortName)?;
    let file =
        File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open("/dev/net/tun");
    let file = file.map_err(OpenError::NoTun)?;
    let attach = || {
        let mut request = interface_request(name);
        request.ifr_ifru.ifru_flags = (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_TUN_EXCL) as i16;
        // SAFETY: this command reads and writes one `ifreq`.
        Errno::result(unsafe { libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, &mut request) })
    };
    match retry_while_held(attach, |&error| error == Errno::EBUSY) {
        Err(Errno::EBUSY) => Err(OpenError::HostPortExists(name.into())),
        result => result.map(|_| file).needing("cap_net_admin", "create the host port"),
    }
}

struct TapDevice {
    monitor: Monitor,
    file: Arc<File>,
    lanes: usize,
    index: u32,
    ip: Ipv4Addr,
    prefix_len: u8,
    refused: Counter,
}

impl TapDevice {
    /// Makes new lanes, for the MTU that the interface has now.
    fn open_lanes(&mut self) -> Result<(PortInfo, Vec<Lane>), OpenError> {
        if self.monitor.status().link == LinkState::Gone {
            return Err(OpenError::HostPortGone);
        }
        self.monitor.accept_mtu();
        let info = self.monitor.interface().port_info("tap", 1, QUEUE_LEN);
        let buffer = || vec![0; info.max_frame()].into_boxed_slice();
        let lane = |lane| {
            let (file, refused) = (self.file.clone(), self.refused.clone());
            let receiver =
                TapReceiver { file: (lane == 0).then(|| file.clone()), buffer: buffer() };
            Lane::new(receiver, TapTransmitter { file, buffer: buffer(), len: 0, refused })
        };
        let lanes = (0..self.lanes).map(lane).collect();
        Ok((info, lanes))
    }

    fn bring_up(&mut self, mac: MacAddr, mtu: usize) -> io::Result<()> {
        interface::change(self.index, 0, libc::IFLA_ADDRESS, &mac.0)?;
        interface::change(self.index, libc::IFF_UP, libc::IFLA_MTU, &(mtu as u32).to_ne_bytes())?;
        self.change_address(libc::RTM_NEWADDR)
    }

    fn change_address(&self, change: u16) -> io::Result<()> {
        let mut body = vec![libc::AF_INET as u8, self.prefix_len, 0, libc::RT_SCOPE_UNIVERSE];
        body.extend(self.index.to_ne_bytes());
        push_attribute(&mut body, libc::IFA_LOCAL, &self.ip.octets());
        push_attribute(&mut body, IFA_RT_PRIORITY, &ROUTE_METRIC.to_ne_bytes());
        Netlink::open()?.request(change, 0, &body).map(drop)
    }
}

impl Device for TapDevice {
    fn status(&mut self) -> DeviceStatus {
        DeviceStatus {
            tx_errors: self.refused.get(),
            megabits_per_second: None,
            ..self.monitor.status()
        }
    }

    /// Gives the interface the filter's addresses.
    fn set_filter(&mut self, filter: &Filter) -> io::Result<()> {
        let Some((ip, mac)) = filter.address() else { return Ok(()) };
        interface::change(self.index, 0, libc::IFLA_ADDRESS, &mac.0)?;
        if ip == self.ip {
            return Ok(());
        }
        // The operator may have removed the old address already.
        let _ = self.change_address(libc::RTM_DELADDR);
        self.ip = ip;
        self.change_address(libc::RTM_NEWADDR)
    }

    fn outdated_by(&mut self) -> Option<String> {
        self.monitor.mtu_change()
    }

    /// The interface stays, since a new one would lose the host's routes and connections.
    fn restart(&mut self) -> Option<Result<(PortInfo, Vec<Lane>), OpenError>> {
        Some(self.open_lanes())
    }
}

struct TapReceiver {
    file: Option<Arc<File>>,
    buffer: Box<[u8]>,
}

impl Receiver for TapReceiver {
    fn receive_bursts(&mut self, limit: usize, deliver: &mut dyn FnMut(Burst<'_>)) -> usize {
        let Some(mut file) = self.file.as_deref() else { return 0 };
        let read = |_| {
            file.read(&mut self.buffer)
                .map(|len| deliver(Burst::Frames(&[&self.buffer[..len]])))
                .ok()
        };
        (0..limit).map_while(read).count()
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.file.iter().map(AsFd::as_fd).collect()
    }
}

/// Holds one frame, which leaves when the next is reserved.
struct TapTransmitter {
    file: Arc<File>,
    buffer: Box<[u8]>,
    len: usize,
    refused: Counter,
}

impl Transmitter for TapTransmitter {
    fn reserve(&mut self, len: usize) -> Option<&mut [u8]> {
        self.flush();
        self.len = len;
        Some(&mut self.buffer[..len])
    }

    fn flush(&mut self) -> bool {
        let frame = &mut self.buffer[..std::mem::take(&mut self.len)];
        if !frame.is_empty() {
            finish_tcp_checksum(frame);
            if (&*self.file).write(frame).is_err() {
                self.refused.add(1);
            }
        }
        false
    }
}

/// A sender on veth leaves only the pseudo-header's sum in the checksum field, for hardware that
/// is not there. The kernel would drop the segment, and that worker could not reach the controller.
fn finish_tcp_checksum(frame: &mut [u8]) -> Option<()> {
    const TCP: u8 = 6;
    const CHECKSUM: usize = 16;
    let ethernet = Ethernet::parse(frame).ok().filter(|it| it.ether_type == Ethernet::IPV4)?;
    let ip = Ipv4::parse(ethernet.payload).ok().filter(|ip| ip.protocol == TCP)?;
    let header_len = usize::from(ethernet.payload[0] & 0xf) * 4;
    let total_len = u16::from_be_bytes([ethernet.payload[2], ethernet.payload[3]]).into();
    let segment = ethernet.payload.get(header_len..total_len)?;
    let pseudo_header = Sum16BitWords::new()
        .add_4bytes(ip.source.octets())
        .add_4bytes(ip.destination.octets())
        .add_2bytes([0, TCP])
        .add_2bytes((segment.len() as u16).to_be_bytes());
    if segment.get(CHECKSUM..CHECKSUM + 2)? == (!pseudo_header.ones_complement()).to_ne_bytes() {
        let checksum = Sum16BitWords::new().add_slice(segment).ones_complement();
        let at = frame.len() - ethernet.payload.len() + header_len + CHECKSUM;
        frame[at..at + 2].copy_from_slice(&checksum.to_ne_bytes());
    }
    Some(())
}
