//! The memory port, on which other tests and the benchmark run.

use std::thread;

use swml_io::memory;
use swml_tests::wait_until;

use crate::cable::*;

#[test]
fn a_sleeping_lane_is_woken_for_every_frame() {
    let (mut port, far_end) = memory::open("memory0", 1500, 2, 4).unwrap();
    let sent: Vec<_> = (0..500).map(|at| request(at, 64)).collect();
    thread::scope(|scope| {
        scope.spawn(|| sent.iter().for_each(|frame| wait_until("room", || far_end.send(1, frame))));
        let got = receive_by_lane(&mut port.lanes, sent.len());
        assert!(
            got.iter().map(|(lane, frame)| (*lane, frame)).eq(sent.iter().map(|frame| (1, frame)))
        );
    });
}

#[test]
fn transmit_is_full_until_the_far_end_reads() {
    let (mut port, far_end) = memory::open("memory0", 1500, 1, 2).unwrap();
    let lane = &mut port.lanes[0];
    transmit(lane, &[reply(0, 1034), reply(1, 64)]);
    assert!(lane.transmitter.reserve(64).is_none());
    assert_eq!(far_end.receive(0), Some(reply(0, 1034)));
    transmit(lane, &[reply(2, 266)]);
    assert_eq!(
        [(); 3].map(|()| far_end.receive(0)),
        [Some(reply(1, 64)), Some(reply(2, 266)), None]
    );
}
