//! The `dpdk` back end: any poll-mode driver, through a small C shim. It delivers every frame.

mod bodies;
mod candidate;
mod control;
mod eal;
#[cfg(feature = "echo")]
pub mod echo;
mod pools;
mod receive;
mod shim;
mod transmit;

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use self::{
    candidate::{Budget, Candidate},
    control::{Control, Eal},
    pools::Pools,
    receive::DpdkReceiver,
    shim::{Counters, Setup},
    transmit::DpdkTransmitter,
};
use crate::{
    Device, DeviceStatus, Filter, Lane, LinkState, OpenError, Port, PortInfo, PortOptions,
    error::During, lending::LentCount, monitor::Monitor, packet::SharedInterface, sys::Counter,
};

/// More than a driver takes for the descriptors of one core's queues.
const DESCRIPTOR_BYTES: usize = 2 << 20;

pub fn open(options: &PortOptions) -> Result<Port, OpenError> {
    let eal = eal::start(options)?;
    let mut control = eal.lock();
    let found = Candidate::find(&mut control, &options.interface)?;
    let (budget, setup, pools) = configure(&mut control, &found, options)?;
    let info = found.info(&setup, options, budget);

    // SAFETY: we have the lock, the pool is new, and `Ethdev` frees it only after closing the port.
    let started = shim::check(unsafe { shim::swml_start(found.number, &setup, pools.frames) });
    // `Ethdev` takes the lock to close the port, also if the port did not start.
    drop(control);
    let (port, can_close) = (found.number, found.driver != "net_memif");
    let (is_down, too_long, refused) = Default::default();
    let ethdev =
        Arc::new(Ethdev { eal, port, setup, pools, can_close, is_down, too_long, refused });
    started.map_err(|cause| found.failure("start", cause))?;

    let kernel = found.interface.as_ref().filter(|_| info.shares_frames);
    let kernel =
        kernel.map(|it| Ok((SharedInterface::new(it)?, Monitor::open(it)?))).transpose()?;
    let (counters, lent) =
        (Counters::default(), options.cores.iter().map(|_| LentCount::default()).collect());
    let mut device =
        DpdkDevice { ethdev, found, budget, info: info.clone(), kernel, counters, lent };
    device.apply(&options.filter)?;
    Ok(Port { info, lanes: device.lanes(), device: Box::new(device) })
}

/// Gives the port the full budget if that leaves the lean one for each port that may follow.
fn configure(
    control: &mut Control,
    found: &Candidate,
    options: &PortOptions,
) -> Result<(Budget, Setup, Pools), OpenError> {
    let descriptors = options.cores.len() * DESCRIPTOR_BYTES;
    let others = Candidate::all(control)?.into_iter();
    let others =
        others.filter(|it| it.number != found.number && !Pools::exist_for(control, it.number));
    let others = others.filter_map(|other| other.plan(options, Budget::LEAN).ok());
    let spare_bytes = others.fold(descriptors, |sum, other| sum + other.pool_bytes() + descriptors);

    for (budget, spare_bytes) in [(Budget::FULL, spare_bytes), (Budget::LEAN, 0)] {
        let mut setup = found.plan(options, budget)?;
        let configured = control.configure(found.number, &mut setup);
        configured.map_err(|cause| found.failure("configure", cause))?;
        if let Some(pools) = Pools::create(control, found.number, &setup, spare_bytes) {
            return Ok((budget, setup, pools));
        }
    }
    Err(OpenError::DpdkMemory)
}

/// A port and its pools, which close once the device and every lane have gone.
struct Ethdev {
    eal: Eal,
    port: u16,
    setup: Setup,
    pools: Pools,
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
        let _control = self.eal.lock();
        if self.can_close {
            // SAFETY: we have the lock, and nothing else refers to the port any more.
            unsafe { shim::swml_close(self.port) };
        }
        if self.can_close || !self.setup.rings_hold_mbufs {
            // SAFETY: we have the lock, and the pools still exist.
            let leaked: u32 =
                self.pools.each().map(|pool| unsafe { shim::swml_mbufs_in_use(pool) }).sum();
            if leaked > 0 {
                tracing::warn!("DPDK's port {} has leaked {leaked} packet buffers", self.port);
            }
        }
        if self.can_close {
            // SAFETY: we have the lock, and neither the port nor a lane is left to use the pools.
            self.pools.each().for_each(|pool| unsafe { shim::swml_free_pool(pool) });
        }
    }
}

struct DpdkDevice {
    ethdev: Arc<Ethdev>,
    found: Candidate,
    budget: Budget,
    info: PortInfo,
    /// The kernel interface under `net_af_packet`, a driver that always calls its link up, and
    /// whose own promiscuous mode would outlast a killed daemon.
    kernel: Option<(SharedInterface, Monitor)>,
    counters: Counters,
    lent: Vec<LentCount>,
}

impl DpdkDevice {
    fn lanes(&self) -> Vec<Lane> {
        let Setup { rx_queues, tx_queues, .. } = self.ethdev.setup;
        let max_frame = self.info.max_frame();
        let lane = |lane| {
            let queues = (lane..rx_queues).step_by(tx_queues.into()).collect();
            let lent = self.lent[usize::from(lane)].clone();
            Lane::new(
                DpdkReceiver::new(self.ethdev.clone(), queues, max_frame, lent),
                DpdkTransmitter::new(self.ethdev.clone(), lane, max_frame),
            )
        };
        (0..tx_queues).map(lane).collect()
    }

    /// Resets a NIC, which empties its rings. A virtual device would not survive that.
    fn reset(&mut self) -> Result<(), OpenError> {
        if let Some((_, monitor)) = &mut self.kernel {
            if monitor.status().link == LinkState::Gone {
                return Err(OpenError::DpdkPortGone(self.found.name.clone()));
            }
            self.found.interface = Some(monitor.interface().clone());
            self.info.mtu = self.found.mtu_and_buffer_len(self.budget).0;
            monitor.accept_mtu();
        } else if self.ethdev.setup.rings_hold_mbufs && self.ethdev.can_close {
            assert_eq!(Arc::strong_count(&self.ethdev), 1, "a lane is still in use");
            let _control = self.ethdev.eal.lock();
            // SAFETY: we have the lock, and no lane is left to use the queues.
            let restarted = shim::check(unsafe { shim::swml_restart(self.ethdev.port) });
            restarted.map_err(|cause| self.found.failure("restart", cause))?;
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
        status.lent_frames = LentCount::total(&self.lent);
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
