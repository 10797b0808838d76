//! Ordinary Ethernet switching, for frames that the switch does not consume.

use swml_wire::MacAddr;

use crate::{Output, PortId, Settings, Verdict};

/// Pause frames, LLDP and the like, which 802.1D forbids a bridge to pass on.
fn is_link_local(mac: MacAddr) -> bool {
    mac.to_u64() & !0xf == 0x0180_c200_0000
}

pub(crate) fn forward(
    settings: &Settings,
    ingress: PortId,
    destination: MacAddr,
    frame: &[u8],
    out: &mut impl Output,
) -> Verdict {
    let mut send = |port| out.forward(port, frame);
    let egress = if destination == settings.address.mac {
        settings.host_port.or(Some(ingress))
    } else if is_link_local(destination) || destination == settings.port_macs[usize::from(ingress)]
    {
        Some(ingress)
    } else {
        settings.mac_table.find(destination)
    };
    match egress {
        Some(port) if port != ingress => {
            send(port);
            Verdict::Forwarded
        }
        None if settings.port_macs.len() > 1 => {
            (0..settings.port_macs.len() as PortId).filter(|&port| port != ingress).for_each(send);
            Verdict::Flooded
        }
        _ => Verdict::NotForUs,
    }
}
