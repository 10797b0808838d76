//! Changes the addresses of a running switch, on command or to follow its host.

use std::{
    net::{IpAddr, Ipv4Addr},
    time::Instant,
};

use ipnet::IpNet;
use swml_config::SwitchIp;
use swml_io::{Filter, PortInfo, interface, interfaces::Interfaces};
use swml_switch::{Address, Change, PortId};
use swml_wire::{Ethernet, MacAddr};
use tracing::{info, warn};

use crate::{
    CommandError, Switch,
    ports::{addressing::Addressing, host_port},
    privileges::with_capabilities,
    stock::cm::connection_manager,
    switch::State,
};

const FORMER_ADDRESSES: usize = 16;

impl Switch {
    /// Workers that registered before still send to the old address. After an error nothing has changed.
    pub fn set_address(&self, mac: MacAddr, ip: IpAddr) -> Result<(), CommandError> {
        if mac.is_multicast() || SwitchIp::check(ip).is_err() {
            return Err(CommandError::BadAddress(format!("{mac} {ip}")));
        }
        let interfaces = Interfaces::read().map_err(CommandError::Interfaces)?;
        let mut state = self.state();
        let mut addressing = state.addressing.clone();
        SwitchIp::check_for(ip, addressing.backend).map_err(CommandError::Unserved)?;
        let old = Some(state.plan.subnet).filter(|old| old.addr().is_ipv4() == ip.is_ipv4());
        let prefix = old.map_or(SwitchIp::default_prefix(ip), |old| old.prefix_len());
        addressing.ip = Some(IpNet::new_assert(ip, prefix));
        addressing.mac = Some(mac);
        self.readdress(&mut state, &interfaces, addressing)
    }

    /// Brings the switch in line with the interfaces and addresses that its host has now.
    pub(crate) fn follow(&self, interfaces: &Interfaces) -> Result<(), CommandError> {
        let mut state = self.state();
        let (before, addressing) = (state.plan.address, state.addressing.clone());
        self.readdress(&mut state, interfaces, addressing)?;
        // The rest is for raw back ends, which have IPv4.
        let IpNet::V4(subnet) = state.plan.subnet else { return Ok(()) };
        let (mac, ip) = (state.plan.address.mac, subnet.addr());
        if let Some(index) = self.host_port_index(&state) {
            with_capabilities(|| host_port::keep_route(interfaces, index, subnet));
        }
        // Workers would send to the old MAC until their ARP entries ran out.
        if mac != before.mac && state.jobs.limits.has_raw_frames {
            let ports = 0..self.settings().interfaces.len() as PortId;
            self.send(ports.map(|port| (port, gratuitous_arp(mac, ip))).collect());
        }
        Ok(())
    }

    fn host_port_index(&self, state: &State) -> Option<u32> {
        state.ports[usize::from(self.0.host_port?)].info.kernel_index
    }

    fn readdress(
        &self,
        state: &mut State,
        interfaces: &Interfaces,
        addressing: Addressing,
    ) -> Result<(), CommandError> {
        let nics: Vec<_> = state.ports.iter().map(|port| port.nic(interfaces)).collect();
        let plan = addressing.plan(
            interfaces,
            &nics[..self.settings().interfaces.len()],
            state.plan.subnet,
        );
        for (id, (port, (filter, mac))) in state.ports.iter_mut().zip(&plan.ports).enumerate() {
            // A NIC's new MAC can change the need for promiscuous mode. The host port gets its MAC
            // from the filter, and udev gives it another soon after it is created.
            let is_host_port = self.0.host_port == Some(id as PortId);
            let expected = if is_host_port { *mac } else { port.info.mac };
            if *filter != port.options.filter || nics[id].mac != expected {
                with_capabilities(|| port.set_filter(filter))
                    .map_err(|cause| CommandError::Port { port: port.info.name.clone(), cause })?;
            }
            port.info.mac = if is_host_port { *mac } else { nics[id].mac };
        }
        state.addressing = addressing;
        if plan == state.plan {
            return Ok(());
        }

        let Address { mac, ip, .. } = plan.address;
        let is_new = (mac, ip) != (state.plan.address.mac, state.plan.address.ip);
        if is_new {
            let why = "the switch's address changed";
            self.send(state.cm.disconnect_all(Instant::now(), why));
            state.jobs.end_those_with_connections(why);
            state.cm = connection_manager(plan.address);
            info!(%mac, %ip, "the switch has a new address");
        }
        let macs = (0..).zip(&plan.ports).map(|(port, &(_, mac))| Change::PortMac(port, mac));
        state.jobs.apply(&macs.chain([Change::Address(plan.address)]).collect::<Vec<_>>());
        if is_new {
            state.former_addresses.truncate(FORMER_ADDRESSES - 1);
            state.former_addresses.push_front((self.dataplane().clock().now(), state.plan.address));
        }
        plan.log_other_ips(&state.plan.ips);
        state.jobs.access.switch = plan.subnet;
        let new_hazards = plan.hazards.iter().filter(|hazard| !state.plan.hazards.contains(hazard));
        new_hazards.for_each(|hazard| warn!("{hazard}"));
        state.plan = plan;
        Ok(())
    }

    /// Takes note of a port that has been opened again, with `filter`.
    pub(crate) fn adopt(&self, id: PortId, info: PortInfo, filter: &Filter) {
        let mut state = self.state();
        let port = &mut state.ports[usize::from(id)];
        port.info = info;
        port.log_opening();
        // The address may have been set while the port was closed.
        let wanted = port.options.filter.clone();
        if wanted != *filter
            && let Err(cause) = with_capabilities(|| port.set_filter(&wanted))
        {
            warn!("port {} cannot take the switch's address: {cause}", port.info.name);
        }
        let State { ports, jobs, .. } = &mut *state;
        jobs.fit_to(&ports[..self.settings().interfaces.len()]);

        if let Some(index) = self.host_port_index(&state).filter(|_| self.0.host_port != Some(id)) {
            let info = &state.ports[usize::from(id)].info;
            with_capabilities(|| {
                if info.shares_frames {
                    host_port::keep_kernel_from_answering(&info.name);
                }
                if let Err(cause) = interface::set_mtu(index, state.jobs.limits.mtu) {
                    warn!("the host port cannot follow the MTU of {}: {cause}", info.name);
                }
            });
        }
    }
}

fn gratuitous_arp(mac: MacAddr, ip: Ipv4Addr) -> Vec<u8> {
    /// Ethernet, IPv4, their address lengths, and the request's opcode.
    const REQUEST: [u8; 8] = [0, 1, 8, 0, 6, 4, 0, 1];
    let (ether_type, ip) = (Ethernet::ARP.to_be_bytes(), ip.octets());
    [&[0xff; 6][..], &mac.0, &ether_type, &REQUEST, &mac.0, &ip, &[0; 6], &ip].concat()
}
