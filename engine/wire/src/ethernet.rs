use crate::{MacAddr, Malformed, be16, field, put};

/// An Ethernet II frame without its FCS, with at most one VLAN tag.
#[derive(Clone, Copy, Debug)]
pub struct Ethernet<'a> {
    pub destination: MacAddr,
    pub source: MacAddr,
    /// The tag's priority, drop bit and VLAN id.
    pub vlan: Option<u16>,
    pub ether_type: u16,
    pub payload: &'a [u8],
}

impl<'a> Ethernet<'a> {
    pub const HEADER_LEN: usize = 14;
    pub const TAG_LEN: usize = 4;

    pub const IPV4: u16 = 0x0800;
    pub const IPV6: u16 = 0x86dd;
    pub const ARP: u16 = 0x0806;
    pub const VLAN: u16 = 0x8100;

    #[inline(always)]
    pub fn parse(frame: &'a [u8]) -> Result<Self, Malformed> {
        let (header, rest) = frame.split_first_chunk::<14>().ok_or(Malformed::Truncated)?;
        let (vlan, ether_type, payload) = match be16(header, 12) {
            Self::VLAN => {
                let (tag, rest) = rest.split_first_chunk::<4>().ok_or(Malformed::Truncated)?;
                (Some(be16(tag, 0)), be16(tag, 2), rest)
            }
            ether_type => (None, ether_type, rest),
        };
        let (destination, source) = (MacAddr(field(header, 0)), MacAddr(field(header, 6)));
        Ok(Self { destination, source, vlan, ether_type, payload })
    }

    /// A VLAN tag with another 802.1p priority.
    pub fn with_priority(tag: u16, priority: u8) -> u16 {
        u16::from(priority) << 13 | tag & 0x1fff
    }

    pub fn header_len(&self) -> usize {
        Self::HEADER_LEN + self.vlan.map_or(0, |_| Self::TAG_LEN)
    }

    /// Writes the header, and returns the rest of `frame`.
    pub fn write_header<'f>(&self, frame: &'f mut [u8]) -> &'f mut [u8] {
        let (header, rest) = frame.split_at_mut(self.header_len());
        put(header, 0, self.destination.0);
        put(header, 6, self.source.0);
        if let Some(tag) = self.vlan {
            put(header, 12, Self::VLAN.to_be_bytes());
            put(header, 14, tag.to_be_bytes());
        }
        put(header, header.len() - 2, self.ether_type.to_be_bytes());
        rest
    }
}
