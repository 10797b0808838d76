//! The `dpdk` back end: any poll-mode driver, through a small C shim. It delivers every frame.

mod control;
mod eal;
#[cfg(feature = "echo")]
pub mod echo;
mod lane;
mod shim;

use std::{
    io,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use swml_wire::MacAddr;

use self::{
    control::{Control, Eal},
    lane::{DpdkReceiver, DpdkTransmitter},
    shim::{Counters, Description, Pool, Setup},
};
use crate::{
    Device, DeviceStatus, Filter, Lane, LinkState, MAX_MTU, OpenError, Port, PortInfo, PortOptions,
    error::During, interface::Interface, monitor::Monitor, netlink::text, packet::SharedInterface,
    sys::Counter,
};

/// The MTU of a NIC that DPDK has to itself. It fits the largest payload, and keeps mbufs small.
const OWN_MTU: usize = 4200;
const MIN_BUFFER_LEN: usize = 2048;
/// What drivers add to the MTU: an Ethernet header, two VLAN tags and the FCS.
const FRAME_OVERHEAD: usize = 26;
/// What a packet socket's slot holds besides an IP packet, rounded up.
const SLOT_OVERHEAD: usize = 128;
const TX_RING: u16 = 2048;

/// A port that DPDK has found.
struct Candidate {
    number: u16,
    name: String,
    driver: String,
    description: Description,
    /// The kernel interface that it works through or beside.
    interface: Option<Interface>,
}

pub fn open(options: &PortOptions) -> Result<Port, OpenError> {
    let eal = eal::start(options)?;
    let mut control = eal.lock();
    let found = Candidate::find(&mut control, &options.interface)?;
    let mut setup = found.plan(options)?;
    let failed = |action, cause| OpenError::Dpdk { action, port: found.name.clone(), cause };
    control.configure(found.number, &mut setup).map_err(|cause| failed("configure", cause))?;
    let info = found.info(&setup, options);

    let pool = control.create_pool(found.number, &setup).ok_or(OpenError::DpdkMemory)?;
    // SAFETY: we have the lock, the pool is new, and `Ethdev` frees it only after closing the port.
    let started = shim::check(unsafe { shim::swml_start(found.number, &setup, pool) });
    // `Ethdev` takes the lock to close the port, also if the port did not start.
    drop(control);
    let (port, can_close) = (found.number, found.driver != "net_memif");
    let (is_down, too_long, refused) = Default::default();
    let ethdev = Arc::new(Ethdev { eal, port, pool, can_close, is_down, too_long, refused });
    started.map_err(|cause| failed("start", cause))?;

    let kernel = found.interface.as_ref().filter(|_| info.shares_frames);
    let kernel =
        kernel.map(|it| Ok((SharedInterface::new(it)?, Monitor::open(it)?))).transpose()?;
    let counters = Counters::default();
    let mut device = DpdkDevice { ethdev, found, setup, info: info.clone(), kernel, counters };
    device.apply(&options.filter)?;
    Ok(Port { info, lanes: device.lanes(), device: Box::new(device) })
}

impl Candidate {
    /// Finds a port by its device name, its number, or the name of the kernel interface behind it.
    fn find(control: &mut Control, wanted: &str) -> Result<Self, OpenError> {
        let interfaces = Interface::all().during("list the interfaces")?;
        let describe = |number| {
            let description = control.describe(number)?;
            let interface =
                interfaces.iter().find(|i| i.index == description.kernel_index).cloned();
            let (name, driver) = (text(&description.name), text(&description.driver));
            Some(Self { number, name, driver, description, interface })
        };
        let mut all: Vec<Self> = (0..shim::swml_port_limit()).filter_map(describe).collect();
        let position = all.iter().position(|port| {
            port.name == wanted
                || port.name.strip_prefix("0000:") == Some(wanted)
                || wanted.parse() == Ok(port.number)
                || port.interface.as_ref().is_some_and(|interface| interface.name == wanted)
        });
        let Some(position) = position else {
            let known = all.into_iter().map(|port| port.name).collect();
            return Err(OpenError::NoDpdkPort { name: wanted.into(), known });
        };
        Ok(all.swap_remove(position))
    }

    fn is_af_packet(&self) -> bool {
        self.driver == "net_af_packet"
    }

    fn argument(&self, key: &str) -> Option<usize> {
        let arguments = text(&self.description.arguments);
        arguments
            .split(',')
            .find_map(|pair| pair.strip_prefix(key)?.strip_prefix('=')?.parse().ok())
    }

    /// Returns the ring size of a driver that has rings of its own, which a device argument sets.
    fn own_ring_size(&self) -> Option<usize> {
        let is_zero_copy = text(&self.description.arguments).contains("zero-copy=yes");
        match self.driver.as_str() {
            "net_af_packet" => Some(self.argument("framecnt").unwrap_or(512)),
            "net_memif" if !is_zero_copy => Some(1 << self.argument("rsize").unwrap_or(10)),
            _ => None,
        }
    }

    /// The MTU that the port really carries, and the size of an mbuf for it.
    fn mtu_and_buffer_len(&self) -> (usize, usize) {
        let outer = self.interface.as_ref().map_or(OWN_MTU, |interface| interface.mtu.min(MAX_MTU));
        if self.is_af_packet() {
            // This driver claims 1500 whatever its slots hold, and wants an mbuf as large as a slot.
            let slot = self
                .argument("framesz")
                .unwrap_or(MIN_BUFFER_LEN)
                .clamp(MIN_BUFFER_LEN / 4, 1 << 15);
            return (outer.min(slot - SLOT_OVERHEAD), slot);
        }
        let mtu = outer.min(self.description.max_mtu.into());
        // Some NICs use only whole KiB of a buffer.
        (mtu, (mtu + FRAME_OVERHEAD).next_multiple_of(1024).max(MIN_BUFFER_LEN))
    }

    fn plan(&self, options: &PortOptions) -> Result<Setup, OpenError> {
        let (cores, queues) = (options.cores.len(), self.description.max_queues);
        if usize::from(queues) < cores {
            return Err(OpenError::TooFewDpdkQueues { port: self.name.clone(), queues, cores });
        }
        if let Some(interface) =
            self.interface.as_ref().filter(|i| self.is_af_packet() && !i.enabled)
        {
            return Err(OpenError::InterfaceDown(interface.name.clone()));
        }
        // These drivers take all of a NIC's frames, though the kernel keeps its interface.
        if let Some(interface) = &self.interface
            && let Some(subnet) = interface.ipv4.first()
            && (self.driver.contains("mlx") || self.driver == "net_af_xdp")
        {
            let (interface, ip) = (interface.name.clone(), subnet.addr());
            return Err(OpenError::HostUsesDpdkPort { interface, ip });
        }
        let (mtu, buffer_len) = self.mtu_and_buffer_len();
        Ok(Setup {
            // This driver spreads frames over all of its queues, whether they are set up or not.
            rx_queues: if self.is_af_packet() { queues } else { cores as u16 },
            tx_queues: cores as u16,
            rx_ring: options.ring_size.next_power_of_two().min(1 << 15) as u16,
            tx_ring: TX_RING,
            mtu: (mtu as u16).min(self.description.max_mtu),
            buffer_len: buffer_len as u16,
            threads: cores as u32 + 1,
            rings_hold_mbufs: self.own_ring_size().is_none(),
            // gVNIC uses at most 4096 B of an mbuf. Other drivers turn this on if they need it.
            scatters: self.driver == "net_gve",
            owns_mtu: self.interface.is_none(),
        })
    }

    fn info(&self, setup: &Setup, options: &PortOptions) -> PortInfo {
        let (name, node) = (&self.name, self.description.numa_node);
        let mut warnings = Vec::new();
        let is_remote = |core: &&usize| {
            let exists = |path: String| Path::new(&path).exists();
            exists(format!("/sys/devices/system/node/node{node}"))
                && !exists(format!("/sys/devices/system/node/node{node}/cpu{core}"))
        };
        if let Some(core) = options.cores.iter().find(is_remote) {
            warnings.push(format!(
                "core {core} is not on NUMA node {node} with {name}: take --cores from \
                 /sys/devices/system/node/node{node}/cpulist"
            ));
        }
        if setup.rx_queues > 1 && self.description.has_rss == 0 && setup.rings_hold_mbufs {
            warnings.push(format!(
                "{name} has no RSS for UDP, so one core may receive everything: give --cores one"
            ));
        }
        PortInfo {
            name: name.clone(),
            kernel_index: self
                .interface
                .as_ref()
                .filter(|_| self.is_af_packet())
                .map(|it| it.index),
            mode: self.driver.clone(),
            slower_because: None,
            features: Vec::new(),
            mac: MacAddr(self.description.mac),
            mtu: self.mtu_and_buffer_len().0,
            queues: setup.rx_queues.into(),
            ring_size: self.own_ring_size().unwrap_or(setup.rx_ring.into()),
            shares_frames: self.is_af_packet(),
            warnings,
        }
    }
}

/// A port and its pool, which close once the device and every lane have gone.
struct Ethdev {
    eal: Eal,
    port: u16,
    pool: Pool,
    /// Closing a memif port frees what DPDK's interrupt thread still uses, and can crash it. Such
    /// a port stays open until the process ends, which its peer takes as a disconnection.
    can_close: bool,
    /// Whether the link was down when the device last looked. Lanes may not ask DPDK themselves.
    is_down: AtomicBool,
    too_long: Counter,
    refused: Counter,
}

impl Drop for Ethdev {
    fn drop(&mut self) {
        if self.can_close {
            let _control = self.eal.lock();
            // SAFETY: we have the lock, and nothing else refers to the port or the pool any more.
            unsafe { shim::swml_close(self.port, self.pool) };
        }
    }
}

struct DpdkDevice {
    ethdev: Arc<Ethdev>,
    found: Candidate,
    setup: Setup,
    info: PortInfo,
    /// The kernel interface under `net_af_packet`, a driver that always calls its link up, and
    /// whose own promiscuous mode would outlast a killed daemon.
    kernel: Option<(SharedInterface, Monitor)>,
    counters: Counters,
}

impl DpdkDevice {
    fn lanes(&self) -> Vec<Lane> {
        let (Setup { rx_queues, tx_queues, .. }, max_frame) = (self.setup, self.info.max_frame());
        let lane = |lane| {
            let queues = (lane..rx_queues).step_by(tx_queues.into()).collect();
            Lane::new(
                DpdkReceiver::new(self.ethdev.clone(), queues, max_frame),
                DpdkTransmitter::new(self.ethdev.clone(), lane, max_frame),
            )
        };
        (0..tx_queues).map(lane).collect()
    }

    /// Resets a NIC, which empties its rings. A virtual device would not survive that.
    fn reset(&mut self) -> Result<(), OpenError> {
        let failed =
            |cause| OpenError::Dpdk { action: "restart", port: self.found.name.clone(), cause };
        if let Some((_, monitor)) = &mut self.kernel {
            if monitor.status().link == LinkState::Gone {
                return Err(OpenError::DpdkPortGone(self.found.name.clone()));
            }
            self.found.interface = Some(monitor.interface().clone());
            self.info.mtu = self.found.mtu_and_buffer_len().0;
            monitor.accept_mtu();
        } else if self.setup.rings_hold_mbufs && self.ethdev.can_close {
            assert_eq!(Arc::strong_count(&self.ethdev), 1, "a lane is still in use");
            let _control = self.ethdev.eal.lock();
            // SAFETY: we have the lock, and no lane is left to use the queues.
            shim::check(unsafe { shim::swml_restart(self.ethdev.port) }).map_err(failed)?;
        }
        Ok(())
    }

    fn apply(&mut self, filter: &Filter) -> Result<(), OpenError> {
        match &mut self.kernel {
            Some((interface, _)) => interface.apply(filter),
            None => {
                let (mut control, port) = (self.ethdev.eal.lock(), self.ethdev.port);
                let wanted = filter.needs_promiscuity(self.info.mac);
                control.set_promiscuous(port, wanted).during("change promiscuous mode")
            }
        }
    }
}

impl Device for DpdkDevice {
    fn status(&mut self) -> DeviceStatus {
        let mut control = self.ethdev.eal.lock();
        let mut status = match &mut self.kernel {
            Some((_, monitor)) => monitor.status(),
            None => {
                let (link, megabits_per_second) = control.link(self.ethdev.port);
                self.ethdev.is_down.store(link != LinkState::Up, Relaxed);
                DeviceStatus { link, megabits_per_second, ..DeviceStatus::default() }
            }
        };
        control.read_counters(self.ethdev.port, &mut self.counters);
        status.rx_overruns += self.counters.missed;
        status.rx_errors += self.counters.rx_errors + self.ethdev.too_long.get();
        status.tx_errors += self.counters.tx_errors + self.ethdev.refused.get();
        status
    }

    fn set_filter(&mut self, filter: &Filter) -> io::Result<()> {
        self.apply(filter).map_err(io::Error::other)
    }

    fn outdated_by(&mut self) -> Option<String> {
        self.kernel.as_ref()?.1.mtu_change()
    }

    /// The port is reset in place, since DPDK forgets one that is closed.
    fn restart(&mut self) -> Option<Result<(PortInfo, Vec<Lane>), OpenError>> {
        Some(self.reset().map(|()| (self.info.clone(), self.lanes())))
    }
}
