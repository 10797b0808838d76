//! A port in memory, whose far end a test drives from any thread. It lends its frames.

use std::{
    collections::VecDeque,
    io,
    os::fd::{AsFd, BorrowedFd},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    thread,
};

use crossbeam_queue::ArrayQueue;
use nix::sys::eventfd::{EfdFlags, EventFd};
use swml_io::{
    Device, DeviceStatus, Filter, Head, Lane, Lender, Port, PortInfo, Receiver, Transmitter,
};
use swml_tests::wait_until;
use swml_wire::{Burst, MacAddr};

use crate::cable::{receive_by_lane, reply, request, transmit};

pub const CREDIT: usize = 128;

/// Opens a port with one queue for each lane, which holds `ring_size` frames in each direction.
/// It delivers every frame, whatever its filter.
pub fn open(name: &str, mtu: usize, lanes: usize, ring_size: usize) -> io::Result<(Port, FarEnd)> {
    let info = PortInfo {
        name: name.into(),
        kernel_index: None,
        mode: "memory".into(),
        slower_because: None,
        features: Vec::new(),
        mac: MacAddr::default(),
        mtu,
        queues: lanes,
        ring_size,
        shares_frames: false,
        warnings: Vec::new(),
    };
    let queue = |_| {
        Ok(Arc::new(Queue {
            inbound: Pipe::new(ring_size + CREDIT, info.max_frame()),
            outbound: Pipe::new(ring_size, info.max_frame()),
            wakeup: EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC)?,
            is_signalled: AtomicBool::new(false),
            lent: AtomicUsize::new(0),
            bodies: AtomicUsize::new(0),
        }))
    };
    let queues = (0..lanes).map(queue).collect::<io::Result<Vec<_>>>()?;
    let lane = |queue: &Arc<Queue>| {
        let transmitter = MemoryTransmitter {
            queue: queue.clone(),
            reserved: Vec::with_capacity(ring_size),
            body: Vec::with_capacity(info.max_frame()),
            head: None,
        };
        let receiver =
            MemoryReceiver { queue: queue.clone(), lent: VecDeque::with_capacity(CREDIT) };
        Lane::new(receiver, transmitter)
    };
    let lanes = queues.iter().map(lane).collect();
    let far_end = FarEnd { queues, max_frame: info.max_frame() };
    Ok((Port { info, lanes, device: Box::new(far_end.clone()) }, far_end))
}

/// The other end of the cable.
#[derive(Clone)]
pub struct FarEnd {
    queues: Vec<Arc<Queue>>,
    max_frame: usize,
}

impl FarEnd {
    /// Puts a frame in a lane's queue, and returns false if that is full.
    #[must_use]
    pub fn send(&self, lane: usize, frame: &[u8]) -> bool {
        assert!(frame.len() <= self.max_frame, "the frame is longer than the port's MTU allows");
        let queue = &self.queues[lane];
        let Some(mut buffer) = queue.inbound.empty.pop() else { return false };
        buffer.clear();
        buffer.extend_from_slice(frame);
        queue.inbound.full.force_push(buffer);
        if !queue.is_signalled.swap(true, SeqCst) {
            queue.wakeup.write(1).expect("at most one signal is pending");
        }
        true
    }

    /// How many frames the lanes have yet to give back.
    pub fn lent(&self) -> usize {
        self.queues.iter().map(|queue| queue.lent.load(SeqCst)).sum()
    }

    /// How many bodies they have begun.
    pub fn bodies(&self) -> usize {
        self.queues.iter().map(|queue| queue.bodies.load(SeqCst)).sum()
    }

    /// The oldest frame that a lane has flushed.
    pub fn receive(&self, lane: usize) -> Option<Vec<u8>> {
        let mut oldest = None;
        self.receive_each(lane, 1, |frame| oldest = Some(frame.to_vec()));
        oldest
    }

    /// Shows `deliver` up to `limit` frames that a lane has flushed, and returns how many.
    pub fn receive_each(&self, lane: usize, limit: usize, mut deliver: impl FnMut(&[u8])) -> usize {
        self.queues[lane].outbound.drain(limit, &mut deliver)
    }
}

impl Device for FarEnd {
    fn status(&mut self) -> DeviceStatus {
        DeviceStatus::default()
    }

    fn set_filter(&mut self, _: &Filter) -> io::Result<()> {
        Ok(())
    }
}

struct Queue {
    inbound: Pipe,
    outbound: Pipe,
    /// The descriptor that wakes a sleeping lane.
    wakeup: EventFd,
    /// Whether `wakeup` has been signalled, so that a busy queue needs no more system calls.
    is_signalled: AtomicBool,
    lent: AtomicUsize,
    bodies: AtomicUsize,
}

/// A fixed set of buffers that go round. Either queue can hold them all, so no push displaces one.
struct Pipe {
    full: ArrayQueue<Vec<u8>>,
    empty: ArrayQueue<Vec<u8>>,
}

impl Pipe {
    fn new(frames: usize, max_frame: usize) -> Self {
        let empty = ArrayQueue::new(frames);
        while empty.push(Vec::with_capacity(max_frame)).is_ok() {}
        Self { full: ArrayQueue::new(frames), empty }
    }

    fn drain(&self, limit: usize, deliver: &mut dyn FnMut(&[u8])) -> usize {
        let mut count = 0;
        while count < limit
            && let Some(frame) = self.full.pop()
        {
            deliver(&frame);
            self.empty.force_push(frame);
            count += 1;
        }
        count
    }
}

struct MemoryReceiver {
    queue: Arc<Queue>,
    lent: VecDeque<Vec<u8>>,
}

#[allow(unsafe_code)]
// SAFETY: a frame's bytes stay where they are, unchanged, while it is in `lent`.
unsafe impl Lender for MemoryReceiver {
    fn credit(&self) -> usize {
        CREDIT
    }

    fn lend(&mut self, limit: usize, deliver: &mut dyn FnMut(&[&[u8]])) -> usize {
        assert!(self.lent.len() + limit <= CREDIT);
        let Queue { inbound, wakeup, is_signalled, lent, .. } = &*self.queue;
        if inbound.full.is_empty() && is_signalled.load(SeqCst) && wakeup.read().is_ok() {
            // A frame that was sent before this swap is drained below, and a later one signals
            // again.
            is_signalled.swap(false, SeqCst);
        }
        let frames = std::iter::from_fn(|| inbound.full.pop()).take(limit);
        let count = frames.map(|frame| deliver(&[self.lent.push_back_mut(frame)])).count();
        lent.store(self.lent.len(), SeqCst);
        count
    }

    fn take_back(&mut self, count: usize) {
        for mut frame in self.lent.drain(..count) {
            frame.fill(0xdd);
            self.queue.inbound.empty.force_push(frame);
        }
        self.queue.lent.store(self.lent.len(), SeqCst);
    }
}

impl Drop for MemoryReceiver {
    fn drop(&mut self) {
        self.take_back(self.lent.len());
    }
}

impl Receiver for MemoryReceiver {
    fn receive_bursts(&mut self, limit: usize, deliver: &mut dyn FnMut(Burst<'_>)) -> usize {
        let count = self.lend(limit.min(CREDIT), &mut |frames| deliver(Burst::Frames(frames)));
        self.take_back(count);
        count
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.queue.wakeup.as_fd()]
    }

    fn lender(&mut self) -> Option<&mut dyn Lender> {
        Some(self)
    }
}

struct MemoryTransmitter {
    queue: Arc<Queue>,
    reserved: Vec<Vec<u8>>,
    body: Vec<u8>,
    /// The head that is being written for the latest frame, and its length.
    head: Option<(Head, usize)>,
}

impl MemoryTransmitter {
    fn gather(&mut self) {
        if let (Some((head, len)), Some(frame)) = (self.head.take(), self.reserved.last_mut()) {
            frame[..len].copy_from_slice(&head[..len]);
            frame[len..].copy_from_slice(&self.body);
        }
    }
}

impl Transmitter for MemoryTransmitter {
    fn reserve(&mut self, len: usize) -> Option<&mut [u8]> {
        self.gather();
        let mut buffer = self.queue.outbound.empty.pop()?;
        assert!(len <= buffer.capacity());
        buffer.resize(len, 0);
        Some(self.reserved.push_mut(buffer))
    }

    fn shortest_body(&self) -> Option<usize> {
        Some(0)
    }

    fn reserve_body(&mut self, len: usize) -> Option<&mut [u8]> {
        self.gather();
        self.queue.bodies.fetch_add(1, SeqCst);
        self.body.resize(len, 0);
        Some(&mut self.body)
    }

    fn reserve_head(&mut self, len: usize) -> Option<&mut Head> {
        self.reserve(len + self.body.len())?;
        Some(&mut self.head.insert(([0xa5; _], len)).0)
    }

    fn flush(&mut self) -> bool {
        self.gather();
        for frame in self.reserved.drain(..) {
            self.queue.outbound.full.force_push(frame);
        }
        false
    }
}

#[test]
fn a_sleeping_lane_is_woken_for_every_frame() {
    let (mut port, far_end) = open("memory0", 1500, 2, 4).unwrap();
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
    let (mut port, far_end) = open("memory0", 1500, 1, 2).unwrap();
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
