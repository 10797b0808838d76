//! The tests' only [`Output`]. The simulation and the fuzz targets include this file too.

use swml_switch::{Output, PortId};
use swml_wire::Burst;

/// Keeps what a pipeline does with one frame.
#[derive(Default)]
pub struct Outbox {
    pub sent: Vec<(PortId, Vec<u8>)>,
    /// The core that the frame was handed off to.
    pub handed_to: Option<usize>,
}

impl Output for Outbox {
    fn transmit(&mut self, port: PortId, len: usize, write: impl FnOnce(&mut [u8])) {
        // Transmit buffers are not clean, so a byte that is left unwritten must show.
        let mut frame = vec![0xa5; len];
        write(&mut frame);
        self.sent.push((port, frame));
    }

    fn hand_off(&mut self, core: usize, _: PortId, _: &Burst<'_>, _: usize) {
        assert_eq!(self.handed_to.replace(core), None, "a frame was handed off twice");
    }

    fn to_connection_manager(&mut self, _: PortId, _: &[u8]) -> bool {
        true
    }
}
