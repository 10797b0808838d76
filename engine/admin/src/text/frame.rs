//! Decodes frames for `swml trace`.

use std::net::{IpAddr, SocketAddr};

use etherparse::{NetSlice, SlicedPacket};
use swml_switch::JobId;
use swml_wire::{
    Datagram, Ethernet, Ipv4, Malformed,
    native::{self, Block, Kind, RoundState},
    roce::{self, Bth, Write, opcode},
    switchml::{self, Header},
};

/// Describes any frame in one line, as far as it can be decoded.
pub fn describe_frame(frame: &[u8]) -> String {
    let Ok(ethernet) = Ethernet::parse(frame) else { return "a runt".into() };
    let vlan = ethernet.vlan.map_or(String::new(), |tag| format!(" vlan {}", tag & 0xfff));
    let inside = match ethernet.ether_type {
        Ethernet::IPV4 => ipv4(ethernet.payload),
        Ethernet::IPV6 if let Ok(datagram) = Datagram::in_ipv6(ethernet.payload) => {
            Ok(udp(&datagram.widen()))
        }
        Ethernet::ARP => arp(frame).ok_or(Malformed::Truncated),
        other => Ok(format!("ethertype {other:#06x}")),
    };
    let inside = inside.unwrap_or_else(|malformed| malformed.to_string());
    format!("{} > {}{vlan} {inside}", ethernet.source, ethernet.destination)
}

fn arp(frame: &[u8]) -> Option<String> {
    let NetSlice::Arp(arp) = SlicedPacket::from_ethernet(frame).ok()?.net? else { return None };
    let arp = arp.to_packet().try_eth_ipv4().ok()?;
    let (sender, target) = (arp.sender_ipv4_addr(), arp.target_ipv4_addr());
    Some(match arp.operation {
        etherparse::ArpOperation::REQUEST => format!("ARP who has {target}? tell {sender}"),
        _ => format!("ARP reply from {sender} to {target}"),
    })
}

fn ipv4(packet: &[u8]) -> Result<String, Malformed> {
    let ip = Ipv4::parse(packet)?;
    let ends = format!("{} > {}", ip.source, ip.destination);
    Ok(match ip.datagram() {
        Ok(datagram) => udp(&datagram.widen()),
        Err(Malformed::OtherProtocol) if ip.protocol == Ipv4::ICMP => format!("{ends} ICMP"),
        Err(Malformed::OtherProtocol) => format!("{ends} protocol {}", ip.protocol),
        Err(malformed) => format!("{ends} {malformed}"),
    })
}

fn udp(&Datagram { source, destination, ports, payload, .. }: &Datagram<'_, IpAddr>) -> String {
    let inside = if ports.destination == roce::PORT {
        rocev2(payload)
    } else if [ports.source, ports.destination].iter().any(|port| switchml::PORTS.contains(port)) {
        if native::is_native(payload) { native(payload) } else { switchml(payload) }
    } else {
        Ok(format!("UDP {} B", payload.len()))
    };
    let inside = inside.unwrap_or_else(|malformed| malformed.to_string());
    let from = SocketAddr::new(source, ports.source);
    format!("{from} > {} {inside}", SocketAddr::new(destination, ports.destination))
}

fn switchml(payload: &[u8]) -> Result<String, Malformed> {
    let (Header { slot, set, job_number, tsi, exponents, .. }, values) = Header::parse(payload)?;
    Ok(format!(
        "SwitchML slot {slot} set {set} job number {job_number} tsi {tsi} exponents \
         {exponents:?} {} B",
        values.len()
    ))
}

fn native(datagram: &[u8]) -> Result<String, Malformed> {
    if datagram.len() < native::HEADER_LEN {
        return Err(Malformed::Truncated);
    }
    let damage = if native::is_intact(datagram) { "" } else { ", with a wrong check" };
    let Some((header, body)) = native::Header::parse(datagram) else {
        return Ok(format!("swml packet of an unknown kind, pattern or type{damage}"));
    };
    let native::Header {
        kind, rank, feedback, is_marked, is_final, key, slot, round, block, ..
    } = header;
    let Block { call, index, operation } = block;
    let (place, len) = (format!("slot {slot} round {round}"), body.len());
    let owner = if header.is_owner { " owner" } else { "" };
    let call = format!("{place} call {call} block {index} ({operation}){owner}");
    let details = match kind {
        Kind::Data if is_marked => format!("{call} {len} B with marks"),
        Kind::Data if is_final => format!("{call} {len} B final"),
        Kind::Data | Kind::Result => format!("{call} {len} B"),
        Kind::Mismatch | Kind::Request | Kind::Receipt | Kind::Ticket => call,
        Kind::Query => format!("{place} count {len}"),
        Kind::Status => format!("{place}{}", round_states(body)),
        Kind::Probe | Kind::Echo => format!("{len} B"),
    };
    let kind = format!("{kind:?}").to_lowercase();
    let signal = match feedback.signal {
        native::Signal::Clear => String::new(),
        signal => format!(" {signal:?}").to_lowercase(),
    };
    // The low bits of a key are the id that `swml show` gives the job.
    Ok(format!("swml {kind} job #{} rank {rank} {details}{signal}{damage}", key as JobId))
}

/// Counts the slots of a status that are in each state.
fn round_states(codes: &[u8]) -> String {
    let counts = (0..).map_while(|code| {
        Some((RoundState::from_code(code)?, codes.iter().filter(|&&other| other == code).count()))
    });
    let counts = counts.filter(|&(_, count)| count > 0);
    counts.map(|(state, count)| format!(" {state:?} {count}").to_lowercase()).collect()
}

fn rocev2(payload: &[u8]) -> Result<String, Malformed> {
    let (Bth { opcode, qpn, psn, .. }, body) = Bth::parse(payload)?;
    if (opcode, qpn) == (opcode::UD_SEND_ONLY, roce::CM_QPN) {
        return Ok(format!("RoCE Connection Manager psn {psn}"));
    }
    if opcode == opcode::CNP {
        return Ok(format!("RoCE CNP qpn {qpn:#08x}"));
    }
    if opcode == opcode::UC_SEND_ONLY && native::is_native(body) {
        return Ok(format!("RoCE SEND qpn {qpn:#08x} {}", native(body)?));
    }
    let Ok((write, values)) = Write::parse(opcode, body) else {
        return Ok(format!("RoCE opcode {opcode:#04x} qpn {qpn:#08x} psn {psn}"));
    };
    let position = match (write.reth, write.is_last) {
        (Some(_), true) => "ONLY",
        (Some(_), false) => "FIRST",
        (None, false) => "MIDDLE",
        (None, true) => "LAST",
    };
    let mut text = format!("RoCE WRITE {position} qpn {qpn:#08x} psn {psn}");
    if let Some(reth) = write.reth.filter(|_| roce::SwitchQpn::from_number(qpn).is_some()) {
        text += &format!(" slot {} set {}", reth.slot(), reth.set());
    }
    if let Some(immediate) = write.immediate {
        text += &format!(" message {} exponents {:?}", immediate.message_id, immediate.exponents);
    }
    Ok(format!("{text} {} B", values.len()))
}
