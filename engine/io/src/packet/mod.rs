//! The `af-packet` back end: packet sockets with mapped rings. It needs no BPF privilege, but the
//! kernel sees each frame too.

mod program;
mod promiscuity;
mod receive;
mod ring;
mod shared_interface;
mod transmit;

use std::{io, sync::Arc};

use libc::SOL_PACKET;
use socket2::{Domain, Socket, Type};

pub use self::{promiscuity::Promiscuity, shared_interface::SharedInterface};
use self::{receive::PacketReceiver, ring::Ring, transmit::PacketTransmitter};
use crate::{
    Device, DeviceStatus, Filter, Lane, OpenError, Port, PortInfo, PortOptions,
    error::During,
    interface::Interface,
    monitor::Monitor,
    sys::{self, Counter, Plain, TxCounters},
};

const TX_SLOTS: usize = 1024;

pub fn open(options: &PortOptions) -> Result<Port, OpenError> {
    let interface = Interface::find_ethernet(&options.interface)?;
    let info = interface.port_info("mapped rings", options.cores.len(), options.ring_size);
    let info = PortInfo { shares_frames: true, ..info };
    let mut device = PacketDevice {
        sockets: Vec::new(),
        interface: SharedInterface::new(&interface)?,
        monitor: Monitor::open(&interface)?,
        overruns: 0,
        too_long: Counter::default(),
        tx: TxCounters::default(),
    };
    let mut lanes = Vec::new();
    for _ in &options.cores {
        let receiver = receiver(new_socket()?, interface.index, &info, device.too_long.clone());
        let receiver = receiver.during("map a packet socket's receive ring")?;
        let transmitter = transmitter(new_socket()?, interface.index, &info, device.tx.clone());
        device.sockets.push(receiver.socket.clone());
        lanes.push(Lane::new(receiver, transmitter.during("map a packet socket's transmit ring")?));
    }
    fan_out(&device.sockets).during("spread frames over the poll cores")?;
    device.apply(&options.filter)?;
    Ok(Port { info, lanes, device: Box::new(device) })
}

/// Opens a packet socket that receives nothing yet.
fn new_socket() -> Result<Socket, OpenError> {
    Socket::new(Domain::PACKET, Type::from(libc::SOCK_RAW), None)
        .needing("cap_net_raw", "open a packet socket")
}

fn bind(socket: &Socket, interface: u32, protocol: u16) -> io::Result<()> {
    let address = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: protocol.to_be(),
        sll_ifindex: interface as i32,
        ..Plain::zeroed()
    };
    Ok(sys::bind(socket, &address)?)
}

fn receiver(
    socket: Socket,
    interface: u32,
    info: &PortInfo,
    too_long: Counter,
) -> io::Result<PacketReceiver> {
    // Until all lanes are in the fanout group, each would get its own copy of a frame.
    socket.attach_filter(&program::take_nothing())?;
    sys::set_option(&socket, SOL_PACKET, libc::PACKET_IGNORE_OUTGOING, &1)?;
    let max_frame = info.max_frame();
    let ring = Ring::new(&socket, libc::PACKET_RX_RING, info.ring_size, max_frame)?;
    bind(&socket, interface, libc::ETH_P_ALL as u16)?;
    Ok(PacketReceiver { socket: Arc::new(socket), ring, next: 0, max_frame, too_long })
}

fn transmitter(
    socket: Socket,
    interface: u32,
    info: &PortInfo,
    counters: TxCounters,
) -> io::Result<PacketTransmitter> {
    // Skip a frame of a bad length, rather than stopping at it.
    sys::set_option(&socket, SOL_PACKET, libc::PACKET_LOSS, &1)?;
    sys::set_option(&socket, SOL_PACKET, libc::PACKET_QDISC_BYPASS, &1)?;
    sys::set_send_buffer(&socket, TX_SLOTS * info.max_frame())?;
    let ring = Ring::new(&socket, libc::PACKET_TX_RING, TX_SLOTS, info.max_frame())?;
    bind(&socket, interface, 0)?;
    Ok(PacketTransmitter::new(socket, ring, info.max_frame(), counters))
}

/// Spreads frames by a hash of their flow, which keeps each flow on one lane and so in order.
fn fan_out(sockets: &[Arc<Socket>]) -> io::Result<()> {
    let [first, others @ ..] = sockets else { return Ok(()) };
    if others.is_empty() {
        return Ok(());
    }
    let new_group = (libc::PACKET_FANOUT_HASH | libc::PACKET_FANOUT_FLAG_UNIQUEID) << 16;
    sys::set_option(first, SOL_PACKET, libc::PACKET_FANOUT, &new_group)?;
    let group: u32 = sys::option(first, SOL_PACKET, libc::PACKET_FANOUT)?;
    others
        .iter()
        .try_for_each(|socket| sys::set_option(socket, SOL_PACKET, libc::PACKET_FANOUT, &group))
}

struct PacketDevice {
    sockets: Vec<Arc<Socket>>,
    interface: SharedInterface,
    monitor: Monitor,
    overruns: u64,
    too_long: Counter,
    tx: TxCounters,
}

impl PacketDevice {
    fn apply(&mut self, filter: &Filter) -> Result<(), OpenError> {
        self.interface.apply(filter)?;
        let program = program::assemble(filter);
        for socket in &self.sockets {
            socket.attach_filter(&program).during("filter a packet socket")?;
        }
        Ok(())
    }
}

impl Device for PacketDevice {
    fn status(&mut self) -> DeviceStatus {
        for socket in &self.sockets {
            // A link that went down leaves an error, which would wake a sleeping core for ever.
            let _ = socket.take_error();
            // Reading these counts clears them.
            let counts =
                sys::option::<libc::tpacket_stats>(socket, SOL_PACKET, libc::PACKET_STATISTICS);
            self.overruns += counts.map_or(0, |counts| u64::from(counts.tp_drops));
        }
        let mut status = self.monitor.status();
        status.rx_overruns += self.overruns;
        status.rx_errors += self.too_long.get();
        status.tx_errors +=
            self.tx.lost.get() + self.monitor.unreported_drops(0, self.tx.reported.get());
        status
    }

    fn set_filter(&mut self, filter: &Filter) -> io::Result<()> {
        self.apply(filter).map_err(io::Error::other)
    }

    fn outdated_by(&mut self) -> Option<String> {
        self.monitor.mtu_change()
    }
}
