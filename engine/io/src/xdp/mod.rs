//! The `af-xdp` back end: a filter on the interface, and a socket on each of its queues.
//!
//! An XDP program (`program`, loaded by `bpf`) redirects the switch's frames to the socket of the
//! queue that they arrived on, and leaves the rest to the kernel. Each socket shares buffers and
//! four rings with the kernel (`socket`, `ring`). `mode` tries zero-copy, copy and generic mode in
//! that order.

mod bpf;
#[cfg(feature = "echo")]
pub mod echo;
mod mode;
mod program;
mod receive;
mod refusal;
mod ring;
mod socket;
mod transmit;

use std::{io, sync::Arc};

use swml_wire::Ethernet;

use self::{
    bpf::{Attachment, Program, SocketMap},
    mode::{Binder, Bound, Mode, attach},
    receive::XdpReceiver,
    socket::{Endpoint, Geometry},
    transmit::XdpTransmitter,
};
use crate::{
    Device, DeviceStatus, Filter, Lane, OpenError, Port, PortOptions, SHARED_BODIES,
    error::During,
    ethtool::{Channels, Ethtool},
    interface::Interface,
    interfaces::Interfaces,
    lending::LentCount,
    monitor::Monitor,
    packet::Promiscuity,
    sys::{Counter, TxCounters},
};

const CAPABILITIES: &str = "cap_net_admin,cap_net_raw,cap_bpf,cap_ipc_lock";

pub fn open(options: &PortOptions) -> Result<Port, OpenError> {
    let interface = Interface::find_ethernet(&options.interface)?;
    let interfaces = Interfaces::read().during("list the interfaces")?;
    let (sockets, program) = load(&options.filter)?;
    let (attachment, why_generic) = attach(&program, &interfaces, &interface)?;

    // The queues are counted only now, because attaching changes some drivers' queues.
    let (owner, channels) = channels_of(&interface).during("count the queues")?;
    let (queues, cores) = (channels.rx.min(channels.tx), options.cores.len());
    if queues < cores {
        let channels = channels.arguments(cores);
        return Err(OpenError::TooFewQueues { interface: owner, queues, cores, channels });
    }

    let mut info = interface.port_info("", channels.rx, options.ring_size.next_power_of_two());
    let ethtool = Ethtool::open(&interface.name).during("open a socket")?;
    let hardware_ring = ethtool.rx_ring().map_or(0, |ring| ring.size);
    let binder = Binder { interface: &interface, cores, hardware_ring };
    let (mode, bound) = binder.bind(why_generic, &mut info)?;
    let endpoints: Vec<_> = bound.iter().map(|(rx, _)| rx.endpoint.clone()).collect();
    // Unless interrupts are deferred they still come, and the system calls would be in vain.
    let polls = mode.zero_copy
        && interface.defers_interrupts()
        && endpoints.iter().all(|endpoint| endpoint.prefer_busy_polling().is_ok());
    if polls {
        info.features.push("busy-poll");
    }
    if endpoints.iter().all(|endpoint| endpoint.has_hugepages) {
        info.features.push("hugepages");
    }
    if mode.shares_bodies() {
        info.features.push(SHARED_BODIES);
    }

    let mut device = XdpDevice {
        attachment,
        sockets,
        endpoints,
        promiscuity: Promiscuity::new(&interface)?,
        monitor: Monitor::open(&interface)?,
        lent: (0..cores).map(|_| LentCount::default()).collect(),
        too_long: Counter::default(),
        tx: TxCounters::default(),
        rx_errors: 0,
    };
    device.promiscuity.apply(&options.filter).during("enter promiscuous mode")?;
    for (queue, endpoint) in device.endpoints.iter().enumerate() {
        device.sockets.insert(queue, &**endpoint).during("give the XDP filter its sockets")?;
    }
    Ok(Port {
        info,
        lanes: make_lanes(bound, mode, polls, cores, &device),
        device: Box::new(device),
    })
}

/// The queues that frames arrive on, and the interface that sets them. A frame reaches a bond on
/// the queue that its member gave it, so there the member with the most queues decides.
fn channels_of(interface: &Interface) -> io::Result<(String, Channels)> {
    let own =
        |it: &Interface| io::Result::Ok((it.name.clone(), Ethtool::open(&it.name)?.channels()));
    if !(interface.is("bond") || interface.is("team")) {
        return own(interface);
    }
    let interfaces = Interfaces::read()?;
    let members = interfaces.receiving_devices(interface).into_iter().map(own);
    let members: Vec<_> = members.collect::<io::Result<_>>()?;
    let widest = members.into_iter().max_by_key(|(_, channels)| channels.rx);
    let (name, channels) = widest.expect("an interface without members is its own device");
    let queues = channels.rx.min(interface.max_rx_queues);
    Ok((name, Channels { rx: queues, tx: queues, ..channels }))
}

/// The MiB that a port locks in memory. For zero-copy, give the size of the NIC's receive ring.
pub fn xdp_locked_mebibytes(
    mtu: usize,
    ring_size: usize,
    hardware_ring: Option<usize>,
    queues: usize,
    cores: usize,
) -> usize {
    let max_frame = mtu.min(crate::MAX_MTU) + Ethernet::HEADER_LEN + Ethernet::TAG_LEN;
    Geometry::new(max_frame, ring_size, hardware_ring).mebibytes(queues, cores)
}

fn load(filter: &Filter) -> Result<(SocketMap, Program), OpenError> {
    let failed = |action| {
        move |cause: io::Error| match cause.kind() {
            io::ErrorKind::PermissionDenied => {
                OpenError::Permission { action, capabilities: CAPABILITIES }
            }
            _ => OpenError::NoXdp { action, cause },
        }
    };
    socket::new_socket().map_err(failed("open an AF_XDP socket"))?;
    let loaded = SocketMap::new()
        .and_then(|sockets| Program::load(filter, &sockets).map(|program| (sockets, program)));
    loaded.map_err(io::Error::from).map_err(failed("load an XDP filter"))
}

/// Gives queue `q` to the lane `q % cores`. With `polls`, the lanes run the driver themselves.
fn make_lanes(
    bound: Bound,
    mode: Mode,
    polls: bool,
    cores: usize,
    device: &XdpDevice,
) -> Vec<Lane> {
    let mut queues: Vec<_> = (0..cores).map(|_| Vec::new()).collect();
    let mut transmitters = Vec::new();
    for (queue, (rx, tx)) in bound.into_iter().enumerate() {
        queues[queue % cores].push(rx);
        transmitters.extend(tx.map(|tx| XdpTransmitter::new(tx, mode, polls, device.tx.clone())));
    }
    let receivers = queues.into_iter().zip(&device.lent).map(|(queues, lent)| {
        XdpReceiver::new(queues, mode.geometry, polls, lent.clone(), device.too_long.clone())
    });
    receivers.zip(transmitters).map(|(rx, tx)| Lane::new(rx, tx)).collect()
}

struct XdpDevice {
    attachment: Attachment,
    sockets: SocketMap,
    endpoints: Vec<Arc<Endpoint>>,
    promiscuity: Promiscuity,
    monitor: Monitor,
    lent: Vec<LentCount>,
    too_long: Counter,
    tx: TxCounters,
    rx_errors: u64,
}

impl Device for XdpDevice {
    fn status(&mut self) -> DeviceStatus {
        let mut status = self.monitor.status();
        let (mut ring_full, mut no_fit) = (0, 0);
        for counts in self.endpoints.iter().filter_map(|endpoint| endpoint.statistics().ok()) {
            ring_full += counts.rx_ring_full;
            no_fit += counts.rx_dropped;
            status.tx_errors += counts.tx_invalid_descs;
        }
        let unexplained = self.monitor.without_drops(status.rx_errors, ring_full + no_fit);
        self.rx_errors = self.rx_errors.max(unexplained + no_fit + self.too_long.get());
        status.rx_errors = self.rx_errors;
        status.rx_overruns += ring_full;
        status.lent_frames = LentCount::total(&self.lent);
        status.tx_errors +=
            self.tx.lost.get() + self.monitor.unreported_drops(0, self.tx.reported.get());
        status
    }

    fn set_filter(&mut self, filter: &Filter) -> io::Result<()> {
        self.attachment.replace(&Program::load(filter, &self.sockets)?)?;
        self.promiscuity.apply(filter)
    }

    fn outdated_by(&mut self) -> Option<String> {
        // An interface that leaves the namespace unbinds its sockets, even if it comes back.
        if self.endpoints.iter().any(|endpoint| endpoint.was_unbound()) {
            return Some("its sockets have lost their queues".into());
        }
        self.monitor.mtu_change().or_else(|| {
            let (before, now) =
                (self.endpoints.len(), channels_of(self.monitor.interface()).ok()?.1.rx);
            (now > before).then(|| format!("it has {now} receive queues, and had {before}"))
        })
    }
}
