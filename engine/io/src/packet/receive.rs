//! The receive ring of a packet socket. A frame is delivered in the slot that it came in.

use std::{
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
};

use socket2::Socket;
use swml_wire::{Burst, Ethernet};

use super::ring::{BODY, Ring};
use crate::{Receiver, sys::Counter};

const MACS_LEN: usize = 12;

pub struct PacketReceiver {
    pub socket: Arc<Socket>,
    pub ring: Ring,
    pub next: usize,
    pub max_frame: usize,
    pub too_long: Counter,
}

impl Receiver for PacketReceiver {
    fn receive_bursts(&mut self, limit: usize, deliver: &mut dyn FnMut(Burst<'_>)) -> usize {
        let mut count = 0;
        for _ in 0..self.ring.slots() {
            if count == limit || self.ring.status(self.next) & libc::TP_STATUS_USER == 0 {
                break;
            }
            // SAFETY: the status says that the kernel has handed the slot over.
            let (header, body) = unsafe { self.ring.contents(self.next) };
            match frame_with_tag(header, body).filter(|frame| frame.len() <= self.max_frame) {
                Some(frame) => {
                    deliver(Burst::Frames(&[frame]));
                    count += 1;
                }
                None => self.too_long.add(1),
            }
            self.ring.set_status(self.next, libc::TP_STATUS_KERNEL);
            self.next = self.ring.after(self.next, 1);
        }
        count
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.socket.as_fd()]
    }
}

/// Returns the frame as it was on the wire, unless it did not fit its slot. The kernel moves a VLAN
/// tag to the slot's header.
#[inline]
fn frame_with_tag<'a>(header: &libc::tpacket2_hdr, body: &'a mut [u8]) -> Option<&'a [u8]> {
    if header.tp_snaplen < header.tp_len {
        return None;
    }
    let mut start = usize::from(header.tp_mac) - BODY;
    let end = start + header.tp_snaplen as usize;
    if header.tp_status & libc::TP_STATUS_VLAN_VALID != 0 {
        body.copy_within(start..start + MACS_LEN, start - Ethernet::TAG_LEN);
        start -= Ethernet::TAG_LEN;
        let tag = u32::from(header.tp_vlan_tpid) << 16 | u32::from(header.tp_vlan_tci);
        body[start + MACS_LEN..][..Ethernet::TAG_LEN].copy_from_slice(&tag.to_be_bytes());
    }
    Some(&body[start..end])
}
