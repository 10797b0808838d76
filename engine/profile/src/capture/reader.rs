//! The IP packets of a pcap or pcapng file.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::Path;

use pcap_file::pcap::PcapReader;
use pcap_file::pcapng::blocks::interface_description::{
    InterfaceDescriptionBlock, InterfaceDescriptionOption,
};
use pcap_file::pcapng::{Block, PcapNgReader};
use pcap_file::{DataLink, PcapError, TsResolution};
use swml_wire::Ethernet;

use super::CaptureError;
use crate::sample::Nanos;

const PCAPNG_MAGIC: [u8; 4] = [0x0a, 0x0d, 0x0d, 0x0a];

/// Where a packet was captured, as far as the file tells.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Point {
    /// The interface of a pcapng file.
    interface: u32,
    /// The fields of a cooked header that give the host's interface and the direction.
    cooked: [u8; 7],
}

/// Shows `visit` each packet, its time and its place. The capture's snap length may have cut a packet short.
pub fn read(path: &Path, mut visit: impl FnMut(Nanos, Point, &[u8])) -> Result<(), CaptureError> {
    if !path.metadata()?.is_file() {
        return Err(CaptureError::NotAFile);
    }
    let mut file = File::open(path)?;
    let mut magic = [0; 4];
    file.read_exact(&mut magic).map_err(|_| CaptureError::NotACapture)?;
    file.rewind()?;

    let mut frames = 0;
    let mut unknown_type = None;
    let mut has_known_type = false;
    let mut take = |link_type: DataLink, interface: u32, time: Nanos, frame: &[u8]| {
        frames += 1;
        match ip_packet(link_type, frame) {
            Ok(packet) => {
                has_known_type = true;
                let point = Point { interface, cooked: cooked_place(link_type, frame) };
                packet.into_iter().for_each(|packet| visit(time, point, packet));
            }
            Err(link_type) => unknown_type = Some(link_type),
        }
    };
    let ending = if magic == PCAPNG_MAGIC {
        read_pcapng(PcapNgReader::new(file).map_err(|_| CaptureError::NotACapture)?, &mut take)
    } else {
        read_pcap(PcapReader::new(file).map_err(|_| CaptureError::NotACapture)?, &mut take)
    };
    match (ending, unknown_type) {
        (Ok(()), Some(link_type)) if !has_known_type => Err(CaptureError::LinkType(link_type)),
        (Ok(()), _) => Ok(()),
        (Err(PcapError::IoError(cause)), _) if cause.kind() != io::ErrorKind::UnexpectedEof => {
            Err(cause.into())
        }
        (Err(PcapError::IoError(_) | PcapError::IncompleteBuffer), _) => {
            Err(CaptureError::Truncated { frames })
        }
        (Err(cause), _) => Err(CaptureError::Damaged { frames, cause }),
    }
}

fn read_pcap(
    mut reader: PcapReader<File>,
    take: &mut impl FnMut(DataLink, u32, Nanos, &[u8]),
) -> Result<(), PcapError> {
    let header = reader.header();
    let tick = if header.ts_resolution == TsResolution::MicroSecond { 1000 } else { 1 };
    // The checked form refuses packets that were longer than the snap length.
    while let Some(record) = reader.next_raw_packet().transpose()? {
        let fraction = u64::from(record.ts_frac) * tick;
        if fraction > 1_000_000_000 || record.incl_len > record.orig_len {
            return Err(PcapError::InvalidField("a packet's time or length"));
        }
        take(header.datalink, 0, u64::from(record.ts_sec) * 1_000_000_000 + fraction, &record.data);
    }
    Ok(())
}

fn read_pcapng(
    mut reader: PcapNgReader<File>,
    take: &mut impl FnMut(DataLink, u32, Nanos, &[u8]),
) -> Result<(), PcapError> {
    let mut interfaces = Vec::new();
    while let Some(block) = reader.next_block().transpose()? {
        match block {
            Block::SectionHeader(_) => interfaces.clear(),
            Block::InterfaceDescription(interface) => {
                interfaces.push((interface.linktype, ticks_per_second(&interface)));
            }
            Block::EnhancedPacket(packet) => {
                let &(link_type, rate) = (interfaces.get(packet.interface_id as usize))
                    .ok_or(PcapError::InvalidInterfaceId(packet.interface_id))?;
                // The crate takes every interface's ticks for nanoseconds.
                let time = packet.timestamp.as_nanos() * 1_000_000_000 / rate;
                let time = i64::try_from(time).map_err(|_| PcapError::InvalidField("a time"))?;
                take(link_type, packet.interface_id, time.cast_unsigned(), &packet.data);
            }
            _ => {}
        }
    }
    Ok(())
}

fn ticks_per_second(interface: &InterfaceDescriptionBlock<'_>) -> u128 {
    let resolution = interface.options.iter().find_map(|option| match option {
        InterfaceDescriptionOption::IfTsResol(resolution) => Some(*resolution),
        _ => None,
    });
    match resolution.unwrap_or(6) {
        power @ ..0x80 => 10_u128.saturating_pow(power.into()),
        power => 1 << (power & 0x7f),
    }
}

fn cooked_place(link_type: DataLink, frame: &[u8]) -> [u8; 7] {
    match (link_type, frame) {
        (DataLink::LINUX_SLL, &[_, direction, ..]) => [direction; 7],
        (DataLink::LINUX_SLL2, [_, _, _, _, rest @ ..]) => {
            rest.first_chunk().copied().unwrap_or_default()
        }
        _ => [0; 7],
    }
}

/// Fails with a link type that it does not know.
fn ip_packet(link_type: DataLink, frame: &[u8]) -> Result<Option<&[u8]>, DataLink> {
    let is_ip = |ether_type| matches!(ether_type, Ethernet::IPV4 | Ethernet::IPV6);
    let cooked = |protocol_at: usize, header_len: usize| {
        let protocol = u16::from_be_bytes(*frame.get(protocol_at..)?.first_chunk()?);
        frame.get(header_len..).filter(|_| is_ip(protocol))
    };
    Ok(match link_type {
        DataLink::ETHERNET => (Ethernet::parse(frame).ok())
            .filter(|ethernet| is_ip(ethernet.ether_type))
            .map(|ethernet| ethernet.payload),
        DataLink::LINUX_SLL => cooked(14, 16),
        DataLink::LINUX_SLL2 => cooked(0, 20),
        DataLink::RAW | DataLink::IPV4 | DataLink::IPV6 => Some(frame),
        other => return Err(other),
    })
}
