//! What the host's kernel needs, to be one more station behind a switch that bridges.

use std::fs;

use ipnet::Ipv4Net;
use swml_io::{interfaces::Interfaces, route};

/// The kernel prefers any other interface in the host port's subnet, so that the host keeps its own
/// traffic there. What it sends from the switch's address then needs a route of its own.
pub(crate) fn keep_route(interfaces: &Interfaces, host_port: u32, address: Ipv4Net) {
    let mut others = interfaces.list.iter().filter(|interface| interface.index != host_port);
    let Some(other) = others.find(|it| it.ipv4.iter().any(|net| net.contains(&address.addr())))
    else {
        return;
    };
    let (name, ip) = (&other.name, address.addr());
    match route::add_source_route(address, host_port) {
        Ok(false) => {}
        Ok(true) => tracing::info!(
            "{name} is in the subnet of {ip} too, so a rule now routes from that by the host port"
        ),
        Err(cause) => tracing::warn!(
            "{name} is in the subnet of {ip} too, and takes the controller's replies. Remove its \
             address, since no rule can be added: {cause}"
        ),
    }
}

/// A kernel that sees a port's frames would answer for the host port's address there too, so that
/// everything arrives twice. With reverse-path filtering it ignores what belongs to the host port.
pub(crate) fn keep_kernel_from_answering(interface: &str) {
    let path = format!("/proc/sys/net/ipv4/conf/{interface}/rp_filter");
    if !fs::read_to_string(&path).is_ok_and(|mode| mode.trim() == "0") {
        return;
    }
    if fs::write(&path, "1").is_ok() {
        tracing::info!("set {path} to 1, so that the kernel does not answer there too");
    } else {
        tracing::warn!(
            "the kernel answers on {interface} too, which doubles pings: run `echo 1 >{path}`"
        );
    }
}
