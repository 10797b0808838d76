//! One port of a running switch, as the controller keeps it while its device comes and goes.

use std::io;

use swml_io::{
    Device, DeviceStatus, Filter, Lane, LinkState, OpenError, Port, PortInfo, PortOptions,
    interfaces::Interfaces,
};
use tracing::{info, warn};

use crate::ports::addressing::Nic;

pub(crate) struct SwitchPort {
    pub info: PortInfo,
    /// How to open it again, with the filter that it has now.
    pub options: PortOptions,
    /// `None` while it is closed.
    pub device: Option<Box<dyn Device>>,
    /// The link as it was last acted on.
    pub link: LinkState,
    /// Why it cannot send, if it cannot.
    pub fault: Option<String>,
    /// What its earlier devices counted, and the link to report while it is closed.
    earlier: DeviceStatus,
}

impl SwitchPort {
    pub fn new(info: PortInfo, options: PortOptions, device: Box<dyn Device>) -> Self {
        let earlier = DeviceStatus::default();
        Self { info, options, device: Some(device), link: LinkState::Up, fault: None, earlier }
    }

    /// Its counts continue when it is opened again.
    pub fn status(&mut self) -> DeviceStatus {
        let closed = DeviceStatus { link: self.earlier.link, ..DeviceStatus::default() };
        let now = self.device.as_mut().map_or(closed, |device| device.status());
        combine(now, self.earlier, u64::saturating_add)
    }

    pub fn set_filter(&mut self, filter: &Filter) -> io::Result<()> {
        self.device.as_mut().map_or(Ok(()), |device| device.set_filter(filter))?;
        self.options.filter = filter.clone();
        Ok(())
    }

    /// An interface that has been created again has a new index, and its last or its first name.
    pub fn nic<'a>(&self, interfaces: &'a Interfaces) -> Nic<'a> {
        let by_name =
            || interfaces.find(&self.info.name).or(interfaces.find(&self.options.interface)).ok();
        let find = |index| interfaces.by_index(index).or_else(by_name);
        let interface = self.info.kernel_index.and_then(find);
        interface.map_or(Nic { interface: None, mac: self.info.mac }, Nic::from)
    }

    pub fn take_device(&mut self) -> Option<Box<dyn Device>> {
        self.earlier = self.status();
        self.device.take()
    }

    /// How to open it again. An interface that has been renamed still has its index.
    pub fn current_options(&self, interfaces: Option<&Interfaces>) -> PortOptions {
        let interface = interfaces.and_then(|interfaces| self.nic(interfaces).interface);
        let name = interface.map_or(&self.options.interface, |interface| &interface.name);
        PortOptions { interface: name.clone(), ..self.options.clone() }
    }

    /// Sets the link to report after an attempt to open the port has failed.
    pub fn stay_closed(&mut self, link: LinkState) {
        self.earlier.link = link;
    }

    pub fn put_device(&mut self, mut device: Box<dyn Device>) {
        // A device that was reset in place still has its counts.
        self.earlier = combine(self.earlier, device.status(), u64::saturating_sub);
        self.device = Some(device);
    }

    pub fn log_opening(&self) {
        let PortInfo { name, mode, slower_because, mtu, queues, ring_size, .. } = &self.info;
        let with = Some(self.info.features.join(",")).filter(|list| !list.is_empty());
        info!(mode, with, mtu, queues, ring = ring_size, slower_because, "port {name} is open");
        self.info.warnings.iter().for_each(|warning| warn!("{warning}"));
    }
}

/// Gets new lanes from `device`, whose old ones have been dropped. If it cannot be reset in place,
/// it is closed, and replaced by a new one.
pub(crate) fn reopen(
    device: &mut Option<Box<dyn Device>>,
    options: &PortOptions,
) -> Result<(PortInfo, Vec<Lane>), OpenError> {
    device.as_mut().and_then(|device| device.restart()).unwrap_or_else(|| {
        *device = None;
        let Port { info, lanes, device: opened } = swml_io::open(options)?;
        *device = Some(opened);
        Ok((info, lanes))
    })
}

/// `status`, with `operator` applied to each of its counts and that of `other`.
fn combine(
    status: DeviceStatus,
    other: DeviceStatus,
    operator: fn(u64, u64) -> u64,
) -> DeviceStatus {
    DeviceStatus {
        rx_overruns: operator(status.rx_overruns, other.rx_overruns),
        rx_errors: operator(status.rx_errors, other.rx_errors),
        tx_errors: operator(status.tx_errors, other.tx_errors),
        ..status
    }
}
