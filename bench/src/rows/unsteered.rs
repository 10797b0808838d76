//! Two cores, each of which gets half of the workers' flows, whichever core owns their slots.

#![allow(unsafe_code)]

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use anyhow::Result;
use swml_io::{Head, Lane, Lender, Transmitter};
use swml_switch::Steering;
use swml_wire::Transport;

use super::{
    Testbed,
    memory::{Cores, TURNS},
    traffic::{GROUP, Lending, SLOTS, Shape, Sink, Source, schedule},
};
use crate::turns::{Comparison, compare};

const WORKERS: u8 = 4;
const STRIPE: usize = Steering::ONE_CORE.stripe;

/// The replies that a core has sent, on a cache line of their own.
#[derive(Default)]
#[repr(align(128))]
struct Replies(AtomicUsize);

/// As a worker does, this sends to a slot only when that has answered its last round.
struct Clocked {
    source: Source,
    sent: usize,
    replies: Arc<[Replies; 2]>,
}

// SAFETY: the frames are the source's.
unsafe impl Lender for Clocked {
    fn credit(&self) -> usize {
        self.source.credit()
    }

    fn lend(&mut self, limit: usize, deliver: &mut dyn FnMut(&[&[u8]])) -> usize {
        // Slots are numbered through all rounds here. The cores own a stripe each in turn.
        let per_group = GROUP * usize::from(WORKERS) / 2;
        let group_end = (self.sent / per_group + 1) * GROUP;
        if let Some(last) = group_end.checked_sub(usize::from(SLOTS) + 1) {
            let owned = last / (2 * STRIPE) * STRIPE + last % STRIPE + 1;
            if self.replies[last / STRIPE % 2].0.load(Relaxed) < owned * usize::from(WORKERS) {
                return 0;
            }
        }
        let count = self.source.lend(limit.min(per_group - self.sent % per_group), deliver);
        self.sent += count;
        count
    }

    fn take_back(&mut self, count: usize) {
        self.source.take_back(count);
    }
}

struct Counted {
    sink: Sink,
    sent: usize,
    core: usize,
    replies: Arc<[Replies; 2]>,
}

impl Transmitter for Counted {
    fn reserve(&mut self, len: usize) -> Option<&mut [u8]> {
        self.sent += 1;
        self.sink.reserve(len)
    }

    fn shortest_body(&self) -> Option<usize> {
        self.sink.shortest_body()
    }

    fn reserve_body(&mut self, len: usize) -> Option<&mut [u8]> {
        self.sink.reserve_body(len)
    }

    fn reserve_head(&mut self, len: usize) -> Option<&mut Head> {
        self.sent += 1;
        self.sink.reserve_head(len)
    }

    fn flush(&mut self) -> bool {
        self.replies[self.core].0.store(self.sent, Relaxed);
        self.sink.flush()
    }
}

pub fn two_cores(testbed: &Testbed) -> Result<Comparison> {
    let (shape, replies) = (Shape::new(Transport::Udp, 1024, WORKERS), Arc::default());
    let two = Cores::start(&testbed.cpus, shape.job(), shape.frame_len(), |steering, control| {
        let (core, slots) = (steering.core, Vec::from_iter(0..SLOTS));
        let packets = schedule(&slots, (core as u8..WORKERS).step_by(2));
        let source = Source::new(shape, packets, false, control.clone());
        let lender = Clocked { source, sent: 0, replies: Arc::clone(&replies) };
        Lane::new(
            Lending { lender, control: control.clone() },
            Counted { sink: shape.sink(control), sent: 0, core, replies: Arc::clone(&replies) },
        )
    })?;
    let one = Cores::steered(&testbed.cpus[1..], shape, false)?;
    // Each of the two may have to wait for the other, and that time counts.
    compare(testbed.turns(TURNS), || two.turn_by_the_clock(), || one.turn_by_the_clock())
}
