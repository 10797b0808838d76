//! Ways to drop, hold and change the UDP packets that cross a [`Lan`]. They need no netem.

use std::{thread, time::Duration};

pub use swml_tests::Rule;
use swml_tests::{Lan, Peer, Veth};

const IPV4: [u8; 2] = [8, 0];

/// A further port of the bridge, through which frames can pass by the test.
pub struct Detour<'a> {
    lan: &'a Lan,
    peer: Peer,
}

impl<'a> Detour<'a> {
    pub fn new(lan: &'a Lan) -> Self {
        Veth::default().connect((&lan.fabric, "detour"), (&lan.fabric, "test"));
        lan.fabric.sh("ip link set detour master br0
            bridge link set dev detour learning off flood off");
        Self { lan, peer: Peer::open(&lan.fabric, "test") }
    }

    /// During `work`, every `nth` UDP frame that enters on `port` is replaced by those that
    /// `change` returns. At least one must be.
    pub fn during(
        &self,
        (port, nth): (&str, usize),
        mut change: impl FnMut(Vec<u8>) -> Vec<Vec<u8>>,
        work: impl FnOnce() + Send,
    ) {
        while self.peer.receive_within(Duration::ZERO).is_some() {}
        let _rule = Rule::add(self.lan, port, &format!("numgen inc mod {nth} == 0 fwd to detour"));
        let mut has_changed = false;
        thread::scope(|scope| {
            let work = scope.spawn(work);
            while !work.is_finished() {
                let frame = self.peer.receive_within(Duration::from_millis(10));
                if let Some(frame) = frame.filter(|frame| frame[12..14] == IPV4) {
                    change(frame).iter().for_each(|frame| self.peer.send(frame));
                    has_changed = true;
                }
            }
        });
        assert!(has_changed, "no frame took the detour");
    }
}
