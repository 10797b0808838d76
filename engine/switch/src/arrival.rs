use swml_wire::Datagram;

use crate::{JobId, PortId};

/// A datagram for the switch.
pub(crate) struct Arrival<'a> {
    pub port: PortId,
    pub frame: &'a [u8],
    pub datagram: Datagram<'a>,
}

/// The rank that a datagram is from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Sender {
    pub job: JobId,
    pub rank: u8,
}
