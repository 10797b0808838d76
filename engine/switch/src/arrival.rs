use swml_wire::Datagram;

use crate::{JobId, PortId};

/// A datagram for the switch.
pub(crate) struct Arrival<'a> {
    pub port: PortId,
    pub frame: &'a [u8],
    pub datagram: Datagram<'a>,
}

impl<'a> Arrival<'a> {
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
