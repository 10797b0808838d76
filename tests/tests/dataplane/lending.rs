//! Frames that stay in a port's buffers until they are given back.

use std::{collections::VecDeque, ptr};

use swml_io::{Backend, Lane, Port, PortOptions};
use swml_tests::{require_root, wait_until};
use swml_wire::UdpPorts;

use crate::cable::*;

/// The frames that a lane has out, the oldest first, each with a copy from when it came.
#[derive(Default)]
struct Loans(VecDeque<(*const [u8], Vec<u8>)>);

impl Loans {
    /// Waits for `count` more frames, and returns their copies.
    fn borrow(&mut self, lane: &mut Lane, count: usize) -> Vec<Vec<u8>> {
        let (lender, before) = (lane.receiver.lender().unwrap(), self.0.len());
        wait_until("frames to be lent", || {
            let earlier = self.0.len();
            let told = lender.lend(before + count - earlier, &mut |frames| {
                self.0.extend(frames.iter().map(|&frame| (ptr::from_ref(frame), frame.to_vec())));
            });
            assert_eq!(told, self.0.len() - earlier);
            self.0.len() == before + count
        });
        self.0.range(before..).map(|(_, copy)| copy.clone()).collect()
    }

    #[allow(unsafe_code)]
    fn give_back(&mut self, lane: &mut Lane, count: usize) {
        for (frame, copy) in self.0.drain(..count) {
            // SAFETY: the lane has yet to take the frame back.
            assert!(unsafe { &*frame } == copy, "a lent frame has changed");
        }
        lane.receiver.lender().unwrap().take_back(count);
    }
}

/// Passes twenty credits of frames through the port, with payloads of `lens`, while up to a whole
/// credit is out. Some are still out at the end.
pub fn stay_intact_as_the_ring_laps(
    port: &mut Port,
    lens: &[usize],
    send: impl Fn(&mut Lane, &[u8]),
) {
    let (lane, mut loans) = (&mut port.lanes[0], Loans::default());
    let credit = lane.receiver.lender().unwrap().credit();
    assert!(credit >= 512);
    let (mut rng, mut number) = (fastrand::Rng::with_seed(1), 0);
    while number < 20 * credit {
        let count = rng.usize(1..200);
        let excess = (loans.0.len() + count).saturating_sub(credit);
        let returned =
            if rng.usize(..20) == 0 { rng.usize(excess..=loans.0.len()) } else { excess };
        loans.give_back(lane, returned);

        let numbered = |number| {
            let ports = UdpPorts { source: rng.u16(4000..4016), ..PORTS };
            frame(&TO_SWITCH, ports, noise(number, *rng.choice(lens).unwrap()))
        };
        let mut sent: Vec<_> = (number..number + count).map(numbered).collect();
        number += count;
        sent.iter().for_each(|frame| send(lane, frame));
        let mut got = loans.borrow(lane, count);
        // Flows on different queues overtake each other.
        sent.sort();
        got.sort();
        assert!(got == sent);
        assert_eq!(port.device.status().lent_frames, loans.0.len());
    }
    loans.give_back(lane, loans.0.len() - 1);
    let status = port.device.status();
    assert_eq!((status.lent_frames, status.rx_overruns, status.rx_errors), (1, 0, 0));
}

#[test]
fn frames_from_several_queues_stay_intact_on_af_xdp() {
    require_root!();
    let cable = Cable::new(1500, 3);
    let mut port = open_af_xdp(256);
    stay_intact_as_the_ring_laps(&mut port, &[18, 1400], |_, frame| cable.send(frame));
}

#[test]
fn frames_that_span_chunks_stay_intact_on_af_xdp() {
    require_root!();
    let cable = Cable::new(9000, 2);
    let mut port = open_af_xdp(512);
    let lens = [18, 3798, 3799, 8972].map(|len| len.min(port.info.mtu - 28));
    stay_intact_as_the_ring_laps(&mut port, &lens, |_, frame| cable.send(frame));
}

#[test]
fn the_ring_keeps_its_room_while_the_whole_credit_is_out_on_af_xdp() {
    require_root!();
    const RING: usize = 64;
    let cable = Cable::new(1500, 1);
    let Port { mut lanes, mut device, .. } = open_af_xdp(RING);
    let (lane, mut loans) = (&mut lanes[0], Loans::default());
    let credit = lane.receiver.lender().unwrap().credit();
    for lap in 1..=3 {
        while loans.0.len() < credit {
            cable.send(&request(loans.0.len(), 266));
            loans.borrow(lane, 1);
        }
        let sent: Vec<_> = (0..RING + 100).map(|at| request(at, 1034)).collect();
        sent.iter().for_each(|frame| cable.send(frame));
        wait_until("the overruns to be counted", || device.status().rx_overruns == lap * 100);
        assert_eq!(
            lane.receiver.lender().unwrap().lend(1, &mut |_| {}),
            0,
            "it exceeds its credit"
        );

        loans.give_back(lane, credit);
        assert!(loans.borrow(lane, RING) == sent[..RING]);
    }
    assert_eq!(device.status().rx_errors, 0);
}

fn open_af_xdp(ring_size: usize) -> Port {
    swml_io::open(&PortOptions { ring_size, ..options(Backend::AfXdp, 1) }).unwrap()
}
