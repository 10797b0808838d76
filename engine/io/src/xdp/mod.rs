//! The `af-xdp` back end: a filter on the interface, and a socket on each of its queues.

mod bpf;
pub mod echo;
mod program;
mod receive;
mod ring;
mod socket;
mod transmit;

use std::{io, sync::Arc};

use nix::errno::Errno;
use swml_wire::Ethernet;

use self::{
    bpf::{Attachment, Hook, Program, SocketMap},
    receive::{Queue, XdpReceiver},
    socket::{Endpoint, Geometry, RxRings, SINGLE_BUFFER_FRAME, TxRings},
    transmit::XdpTransmitter,
};
use crate::{
    Device, DeviceStatus, Filter, Lane, OpenError, Port, PortInfo, PortOptions,
    error::{During, patiently},
    ethtool::Ethtool,
    interface::Interface,
    monitor::Monitor,
    packet::Promiscuity,
    sys::Counter,
};

const CAPABILITIES: &str = "cap_net_admin,cap_net_raw,cap_bpf,cap_ipc_lock";

pub fn open(options: &PortOptions) -> Result<Port, OpenError> {
    let interface = Interface::find_ethernet(&options.interface)?;
    let (sockets, program) = load(&options.filter)?;
    let (attachment, hook) = attach(&program, &interface)?;

    // Only now, because attaching changes some drivers' queues.
    let ethtool = Ethtool::open(&interface.name).during("open a socket")?;
    let (channels, cores) = (ethtool.channels(), options.cores.len());
    let queues = channels.rx.min(channels.tx);
    if queues < cores {
        let (interface, channels) = (interface.name, channels.arguments(cores));
        return Err(OpenError::TooFewQueues { interface, queues, cores, channels });
    }

    let mut info = interface.port_info("", channels.rx, options.ring_size.next_power_of_two());
    let binder = Binder {
        interface: &interface,
        cores,
        hardware_ring: ethtool.rx_ring().map(|ring| ring.size),
    };
    let (mode, bound) = binder.bind_in_best_mode(hook, &info)?;
    mode.describe(&interface, &mut info);

    let mut device = XdpDevice {
        attachment,
        sockets,
        endpoints: bound.iter().map(|(rx, _)| rx.endpoint.clone()).collect(),
        promiscuity: Promiscuity::new(&interface)?,
        monitor: Monitor::open(&interface)?,
        too_long: Counter::default(),
        refused: Counter::default(),
        rx_errors: 0,
    };
    device.promiscuity.suit(&options.filter).during("enter promiscuous mode")?;
    for (queue, endpoint) in device.endpoints.iter().enumerate() {
        device.sockets.insert(queue, &**endpoint).during("give the XDP filter its sockets")?;
    }
    Ok(Port { info, lanes: deal(bound, mode, cores, &device), device: Box::new(device) })
}

/// The MiB that a port in copy mode locks in memory. Zero-copy adds the hardware's rings.
pub fn xdp_locked_mebibytes(mtu: usize, ring_size: usize, queues: usize, cores: usize) -> usize {
    let max_frame = mtu.min(crate::MAX_MTU) + Ethernet::HEADER_LEN + Ethernet::TAG_LEN;
    Geometry::new(max_frame, ring_size, 0).mebibytes(queues, cores)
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

fn attach(program: &Program, interface: &Interface) -> Result<(Attachment, Hook), OpenError> {
    let is_taken = |error: &Errno| matches!(error, Errno::EBUSY | Errno::EEXIST);
    let on = |hook| program.attach(interface.index, hook).map(|attachment| (attachment, hook));
    let best =
        || on(Hook::Driver).or_else(|e| if is_taken(&e) { Err(e) } else { on(Hook::Generic) });
    match patiently(best, is_taken) {
        Err(error) if is_taken(&error) => Err(OpenError::OtherXdpProgram(interface.name.clone())),
        attached => attached.needing(CAPABILITIES, "attach an XDP filter"),
    }
}

#[derive(Clone, Copy)]
struct Mode {
    hook: Hook,
    zero_copy: bool,
    geometry: Geometry,
}

impl Mode {
    fn bind_flags(&self) -> u16 {
        let copying = if self.zero_copy { libc::XDP_ZEROCOPY } else { libc::XDP_COPY };
        copying | if self.geometry.is_multi_buffer() { libc::XDP_USE_SG } else { 0 }
    }

    fn describe(&self, interface: &Interface, info: &mut PortInfo) {
        let name = &interface.name;
        info.mode = match (self.hook, self.zero_copy) {
            (Hook::Driver, true) => "zero-copy".into(),
            (Hook::Driver, false) => "copy".into(),
            (Hook::Generic, _) => "generic".into(),
        };
        if interface.is_loopback {
            info.warnings.push(format!("workers cannot reach XDP on {name}: use --backend udp"));
        } else if self.hook == Hook::Generic {
            info.warnings.push(format!(
                "the driver of {name} refused XDP, so it runs in the slower generic mode: \
                 `swml doctor --interface {name}` lists the usual causes"
            ));
        }
        if self.geometry.max_frame < info.max_frame() {
            info.mtu -= info.max_frame() - self.geometry.max_frame;
            info.warnings.push(format!(
                "{name} carries packets of only {} B, less than its MTU: longer ones need \
                 multi-buffer AF_XDP, from Linux 6.6",
                info.mtu
            ));
        }
    }
}

/// The rings of each queue. The first queue of each lane is the one that it transmits on.
type Bound = Vec<(RxRings, Option<TxRings>)>;

struct Binder<'a> {
    interface: &'a Interface,
    cores: usize,
    hardware_ring: Option<usize>,
}

impl Binder<'_> {
    /// Prefers carrying the whole MTU to zero-copy, so that the payload limit is the link's.
    fn bind_in_best_mode(&self, hook: Hook, info: &PortInfo) -> Result<(Mode, Bound), OpenError> {
        let bind = |max_frame, zero_copy| {
            let hardware_ring = self.hardware_ring.filter(|_| zero_copy).unwrap_or(0);
            let geometry = Geometry::new(max_frame, info.ring_size, hardware_ring);
            let mode = Mode { hook, zero_copy, geometry };
            let queues = (0..info.queues).map(|queue| self.bind_queue(&mode, queue, info.queues));
            queues.collect::<Result<Bound, _>>().map(|bound| (mode, bound))
        };
        let is_refusal = |result: &Result<_, _>| matches!(result, Err(OpenError::System { .. }));
        let bind_frames_of = |max_frame| match hook {
            Hook::Driver => match bind(max_frame, true) {
                refused if is_refusal(&refused) => bind(max_frame, false),
                result => result,
            },
            Hook::Generic => bind(max_frame, false),
        };
        match bind_frames_of(info.max_frame()) {
            refused if is_refusal(&refused) && info.max_frame() > SINGLE_BUFFER_FRAME => {
                bind_frames_of(SINGLE_BUFFER_FRAME)
            }
            result => result,
        }
    }

    fn bind_queue(
        &self,
        mode: &Mode,
        queue: usize,
        queues: usize,
    ) -> Result<(RxRings, Option<TxRings>), OpenError> {
        let attempt = || {
            let (rx, tx) = socket::create(&mode.geometry, queue < self.cores)?;
            socket::bind(&rx.endpoint, self.interface.index, queue, mode.bind_flags())?;
            Ok((rx, tx))
        };
        let is_held = |e: &io::Error| matches!(e.raw_os_error(), Some(libc::EBUSY | libc::ENOBUFS));
        patiently(attempt, is_held).map_err(|cause| match cause.raw_os_error() {
            Some(libc::EBUSY) => {
                OpenError::QueueBusy { interface: self.interface.name.clone(), queue }
            }
            Some(libc::ENOBUFS) => {
                OpenError::Memlock { mebibytes: mode.geometry.mebibytes(queues, self.cores) }
            }
            _ => OpenError::System { action: "bind an AF_XDP socket", cause },
        })
    }
}

/// Deals the queues out to the lanes in turn.
fn deal(bound: Bound, mode: Mode, cores: usize, device: &XdpDevice) -> Vec<Lane> {
    let mut receivers: Vec<_> =
        (0..cores).map(|_| XdpReceiver { queues: vec![], first: 0 }).collect();
    let mut transmitters = Vec::new();
    for (queue, (rx, tx)) in bound.into_iter().enumerate() {
        receivers[queue % cores].queues.push(Queue::new(
            rx,
            mode.geometry,
            device.too_long.clone(),
        ));
        transmitters.extend(tx.map(|tx| {
            XdpTransmitter::new(tx, mode.geometry, mode.zero_copy, device.refused.clone())
        }));
    }
    receivers.into_iter().zip(transmitters).map(|(rx, tx)| Lane::new(rx, tx)).collect()
}

struct XdpDevice {
    attachment: Attachment,
    sockets: SocketMap,
    endpoints: Vec<Arc<Endpoint>>,
    promiscuity: Promiscuity,
    monitor: Monitor,
    too_long: Counter,
    refused: Counter,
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
        status.tx_errors += self.refused.get();
        status
    }

    fn set_filter(&mut self, filter: &Filter) -> io::Result<()> {
        self.attachment.replace(&Program::load(filter, &self.sockets)?)?;
        self.promiscuity.suit(filter)
    }
}
