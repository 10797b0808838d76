use swml_wire::{Burst, HeaderTemplate, UdpPorts};

use crate::{PortId, Verdict};

/// Where a pipeline's frames go.
pub trait Output {
    /// False compiles the profiler out, so that the benchmark can tell what it costs when off.
    const MAY_OBSERVE: bool = true;

    /// Sends a frame of `len` bytes that `write` fills. If the frame is lost, `write` need not run.
    fn transmit(&mut self, port: PortId, len: usize, write: impl FnOnce(&mut [u8]));

    /// Sends each recipient the same UDP payload, which is `header` and then `body`.
    #[inline(always)]
    fn multicast<'a, const N: usize>(
        &mut self,
        recipients: impl Iterator<Item = Recipient<'a>>,
        header: [u8; N],
        body: &[u8],
    ) {
        for recipient in recipients {
            recipient.send_copy(self, header, body);
        }
    }

    /// Room for a UDP payload of `len` bytes, if several frames on `port` can share one.
    fn reserve_body(&mut self, _port: PortId, _len: usize) -> Option<&mut [u8]> {
        None
    }

    /// As [`Output::multicast`], for a payload that the latest body of `port` has too.
    fn multicast_body<'a>(
        &mut self,
        _port: PortId,
        recipients: impl Iterator<Item = Recipient<'a>>,
        payload: &[u8],
    ) {
        self.multicast(recipients, [], payload);
    }

    /// Sends a frame that is only passing through, and so may be multicast.
    fn forward(&mut self, port: PortId, frame: &[u8]) {
        self.transmit(port, frame.len(), |copy| copy.copy_from_slice(frame));
    }

    /// Has `core` process the first `count` frames of a burst that came in on `port`.
    fn hand_off(&mut self, core: usize, port: PortId, burst: &Burst<'_>, count: usize);

    /// Returns false if the Connection Manager has no room for the frame.
    fn to_connection_manager(&mut self, port: PortId, frame: &[u8]) -> bool;

    /// Hears of a frame that reached no slot. `frame` may be an earlier one with the same headers.
    fn note_unsummed(&mut self, _port: PortId, _frame: &[u8], _verdict: Verdict) {}
}

/// The way to a rank, for one datagram.
pub struct Recipient<'a> {
    pub port: PortId,
    pub template: &'a mut HeaderTemplate,
    pub ports: UdpPorts,
}

impl Recipient<'_> {
    /// Sends it a frame of its own.
    #[inline(always)]
    pub fn send_copy<const N: usize>(
        self,
        out: &mut (impl Output + ?Sized),
        header: [u8; N],
        body: &[u8],
    ) {
        out.transmit(
            self.port,
            self.template.frame_len(N + body.len()),
            #[inline(always)]
            move |frame| {
                let (start, rest) = self.template.write(self.ports, frame).split_at_mut(N);
                start.copy_from_slice(&header);
                rest.copy_from_slice(body);
            },
        );
    }
}
