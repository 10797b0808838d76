use std::net::{IpAddr, Ipv4Addr};

use swml_wire::Datagram;

use crate::{JobId, PortId};

/// A datagram for the switch.
pub(crate) struct Arrival<'a, Ip = Ipv4Addr> {
    pub port: PortId,
    pub frame: &'a [u8],
    pub datagram: Datagram<'a, Ip>,
}

/// An address of one version of IP. Code is compiled for each, so that IPv4 pays nothing for IPv6.
pub(crate) trait IpVersion: Into<IpAddr> + Copy {}

impl<Ip: Into<IpAddr> + Copy> IpVersion for Ip {}

impl<'a, Ip: IpVersion> Arrival<'a, Ip> {
    /// The source and the destination of a reply.
    #[inline(always)]
    pub fn way_back(&self) -> [IpAddr; 2] {
        [self.datagram.destination.into(), self.datagram.source.into()]
    }

    /// The bytes in front of the UDP payload.
    #[inline(always)]
    pub fn headers(&self) -> &'a [u8] {
        &self.frame[..self.datagram.payload.as_ptr().addr() - self.frame.as_ptr().addr()]
    }
}

/// The rank that a datagram is from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Sender {
    pub job: JobId,
    pub rank: u8,
}
