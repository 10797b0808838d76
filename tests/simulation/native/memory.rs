//! The memory that the ranks of a host have in common, and the wakes that go with it.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    rc::{Rc, Weak},
    sync::{Arc, Mutex, atomic::AtomicU64},
    task::Waker,
};

use fastrand::Rng;
use swml_worker_core::{
    Error,
    host::{Layout, Link},
    membership::Agreement,
};

/// The socket on which the first rank of a host gives the memory to the others.
pub struct Listener(Rc<Memory>);

/// The listeners, by their machines and their jobs' keys.
#[derive(Default)]
pub struct Listeners(BTreeMap<(usize, u64), Weak<Listener>>);

impl Listeners {
    /// A rank that is the first also gets the listener, which the others find while it keeps that.
    pub fn find(
        &mut self,
        machine: usize,
        key: u64,
        rng: &mut Rng,
    ) -> (Rc<Memory>, Option<Rc<Listener>>) {
        if let Some(first) = self.0.get(&(machine, key)).and_then(Weak::upgrade) {
            return (first.0.clone(), None);
        }
        let memory = Rc::new(Memory { id: rng.u64(..), threads: RefCell::default() });
        let listener = Rc::new(Listener(memory.clone()));
        self.0.insert((machine, key), Rc::downgrade(&listener));
        (memory, Some(listener))
    }
}

pub struct Memory {
    pub id: u64,
    threads: RefCell<BTreeMap<usize, Arc<OfThread>>>,
}

#[derive(Default)]
struct OfThread {
    /// The words of each epoch.
    regions: Mutex<BTreeMap<u64, Arc<[AtomicU64]>>>,
    /// These are the leader's waker, and the followers'.
    wakers: Mutex<[Vec<Waker>; 2]>,
}

impl OfThread {
    fn region(&self, layout: &Layout) -> Arc<[AtomicU64]> {
        let regions = &mut self.regions.lock().unwrap();
        let words = regions.entry(layout.epoch).or_insert_with(|| blank(layout));
        assert_eq!(words.len(), layout.words(), "the ranks of a host have different layouts");
        words.clone()
    }
}

fn blank(layout: &Layout) -> Arc<[AtomicU64]> {
    (0..layout.words()).map(|_| AtomicU64::new(0)).collect()
}

impl Memory {
    pub fn link(&self, agreement: &Agreement, thread: usize, waker: Waker) -> Box<dyn Link> {
        let thread = self.threads.borrow_mut().entry(thread).or_default().clone();
        let (layout, side) = (agreement.layout(), usize::from(agreement.place > 0));
        let words = if layout.epoch == 0 { thread.region(&layout) } else { blank(&layout) };
        thread.wakers.lock().unwrap()[side].push(waker);
        Box::new(Mapping { thread, words, side })
    }
}

struct Mapping {
    thread: Arc<OfThread>,
    words: Arc<[AtomicU64]>,
    side: usize,
}

impl Link for Mapping {
    fn words(&self) -> &[AtomicU64] {
        &self.words
    }

    fn wake_others(&self) {
        self.thread.wakers.lock().unwrap()[1 - self.side].iter().for_each(Waker::wake_by_ref);
    }

    fn renew(&mut self, layout: &Layout) -> Result<(), Error> {
        self.words = self.thread.region(layout);
        Ok(())
    }
}
