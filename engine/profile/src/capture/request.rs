//! Picks out the packets that may be a worker's, from their headers alone.

use std::net::{IpAddr, SocketAddr};

use swml_wire::roce::{self, Bth, SwitchQpn, Write};
use swml_wire::{Datagram, MAX_SLOTS, MAX_WORKERS, PayloadSize, native, switchml};

/// The bytes of an IP packet that must have been captured: through a RETH and an immediate.
const ROCE_HEADERS_LEN: usize = roce::OVERHEAD - swml_wire::icrc::LEN;
const UDP_HEADERS_LEN: usize = switchml::OVERHEAD;
/// Where the native header has its key.
const KEY_OFFSET: usize = 8;

#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub source: SocketAddr,
    pub switch: IpAddr,
    pub bytes: u32,
    pub headers: Headers,
}

#[derive(Clone, Copy, Debug)]
pub enum Headers {
    Udp(switchml::Header),
    /// The flag is set for an all-gather's request from a rank that has had no ticket yet.
    Native(native::Header, bool),
    Roce {
        partition: u16,
        qpn: SwitchQpn,
        psn: u32,
        write: Write,
    },
}

/// Puts back, as zeros, what a snap length cut off, so that the usual checked views apply.
pub struct Decoder(Box<[u8; 1 << 16]>);

impl Decoder {
    pub fn new() -> Self {
        Self(Box::new([0; _]))
    }

    /// A packet holds several requests if it was captured before GSO, or after GRO.
    pub fn decode(&mut self, packet: &[u8], mut visit: impl FnMut(Request)) {
        let captured = packet.len().min(self.0.len());
        self.0[..captured].copy_from_slice(&packet[..captured]);
        if let Ok(datagram) = Datagram::in_any_packet(&self.0[..]) {
            let source = SocketAddr::new(datagram.source, datagram.ports.source);
            let mut found = |bytes: usize, headers| {
                let switch = datagram.destination;
                visit(Request { source, switch, bytes: bytes as u32, headers });
            };
            match datagram.ports.destination {
                port if switchml::PORTS.contains(&port) && native::is_native(datagram.payload) => {
                    native_data(
                        datagram.payload,
                        captured.saturating_sub(datagram.packet.len() - datagram.payload.len()),
                        &mut found,
                    );
                }
                // The Tofino's format has only IPv4.
                _ if source.is_ipv6() => {}
                port if switchml::PORTS.contains(&port) => udp(&datagram, captured, &mut found),
                roce::PORT if captured >= ROCE_HEADERS_LEN => _ = rdma(&datagram, &mut found),
                _ => {}
            }
        }
        self.0[..captured].fill(0);
    }
}

fn udp(datagram: &Datagram<'_, IpAddr>, captured: usize, found: &mut impl FnMut(usize, Headers)) {
    let first = switchml::Header::parse(datagram.payload).ok();
    let size = first.and_then(|(header, _)| PayloadSize::from_code(header.size_code.into()));
    let Some(size) = size else { return };
    let len = switchml::HEADER_LEN + size.bytes();
    let header_ends = (UDP_HEADERS_LEN..=captured).step_by(len);
    for (segment, _) in datagram.payload.chunks_exact(len).zip(header_ends) {
        if let Ok((header, values)) = switchml::Header::parse(segment) {
            found(values.len(), Headers::Udp(header));
        }
    }
}

/// `captured` bytes at the start of `rest` are real.
fn native_data(mut rest: &[u8], mut captured: usize, found: &mut impl FnMut(usize, Headers)) {
    while captured >= native::HEADER_LEN
        && let Some((header, _)) = native::Header::parse(rest)
    {
        // No field gives a segment's length, so it ends where the job's key comes again.
        let key = header.key.to_le_bytes();
        let starts_segment = |&at: &usize| {
            native::is_native(&rest[at..]) && rest[at + KEY_OFFSET..].starts_with(&key)
        };
        let last_start = captured.min(rest.len()).saturating_sub(KEY_OFFSET + key.len());
        let len = (native::HEADER_LEN..=last_start).find(starts_segment).unwrap_or(rest.len());

        let is_damaged = len <= captured && !native::is_intact(&rest[..len]);
        let is_possible =
            usize::from(header.rank) < MAX_WORKERS && usize::from(header.slot) < MAX_SLOTS;
        let body = &rest[native::HEADER_LEN..len];
        match header.kind {
            _ if !is_possible || is_damaged => {}
            native::Kind::Data => {
                found(body.len().min(native::MAX_PAYLOAD), Headers::Native(header, false));
            }
            native::Kind::Request => {
                let lacks_ticket = len <= captured && body == native::Ticket::default();
                found(0, Headers::Native(header, lacks_ticket));
            }
            _ => {}
        }
        (rest, captured) = (&rest[len..], captured.saturating_sub(len));
    }
}

fn rdma(datagram: &Datagram<'_, IpAddr>, found: &mut impl FnMut(usize, Headers)) -> Option<()> {
    let (bth, body) = Bth::parse(datagram.payload).ok()?;
    let qpn = SwitchQpn::from_number(bth.qpn)?;
    let (write, values) = Write::parse(bth.opcode, body).ok()?;
    found(
        PayloadSize::from_bytes(values.len())?.bytes(),
        Headers::Roce { partition: bth.partition, qpn, psn: bth.psn, write },
    );
    Some(())
}
