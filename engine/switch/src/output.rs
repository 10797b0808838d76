use crate::PortId;

/// Where a pipeline's frames go.
pub trait Output {
    /// False compiles the profiler out, so that the benchmark can tell what it costs when off.
    const MAY_OBSERVE: bool = true;

    /// Sends a frame of `len` bytes that `write` fills. If the frame is lost, `write` need not run.
    fn transmit(&mut self, port: PortId, len: usize, write: impl FnOnce(&mut [u8]));

    /// Sends a frame that is only passing through, and so may be multicast.
    fn forward(&mut self, port: PortId, frame: &[u8]) {
        self.transmit(port, frame.len(), |copy| copy.copy_from_slice(frame));
    }

    /// Has `core` process a frame that came in on `port`.
    fn hand_off(&mut self, core: usize, port: PortId, frame: &[u8]);

    /// Returns false if the Connection Manager has no room for the frame.
    fn to_connection_manager(&mut self, port: PortId, frame: &[u8]) -> bool;
}
