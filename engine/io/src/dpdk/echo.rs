//! The echo on DPDK, which transmits the very mbufs that it received.

use super::{
    Candidate, eal,
    shim::{self, Frame, MAX_BURST},
};
use crate::{Echo, OpenError, PortOptions};

pub fn open(options: &PortOptions) -> Result<Echo, OpenError> {
    let port = super::open(options)?;
    let number = Candidate::find(&mut eal::start(options)?.lock(), &options.interface)?.number;
    let mut frames = [Frame::NONE; MAX_BURST];
    Ok(Box::new(move || {
        let _running = &port;
        // SAFETY: the port is running, its lanes are never used, and `frames` has room for a burst.
        // Only frames in one mbuf are transmitted, and each mbuf is either sent or freed.
        unsafe {
            let count = shim::swml_receive(number, 0, frames.as_mut_ptr(), MAX_BURST as u16);
            if count > 0 {
                let whole = frames[..count.into()].iter().take_while(|frame| !frame.data.is_null());
                let sent = shim::swml_transmit(number, 0, frames.as_ptr(), whole.count() as u16);
                shim::swml_free(frames[sent.into()..].as_ptr(), count - sent);
            }
            count.into()
        }
    }))
}
