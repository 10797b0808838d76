//! The memory that the ranks of a host have in common, and the wakes that go with it.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    rc::{Rc, Weak},
    sync::{Arc, Mutex, atomic::AtomicU64},
    task::Waker,
};

use fastrand::Rng;
use swml_worker_core::{Error, host::Link, membership::Agreement};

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
    regions: Mutex<Vec<Arc<[AtomicU64]>>>,
    /// These are the leader's waker, and the followers'.
    wakers: Mutex<[Vec<Waker>; 2]>,
}

impl OfThread {
    fn region(&self, epoch: usize, len: usize) -> Arc<[AtomicU64]> {
        let regions = &mut self.regions.lock().unwrap();
        if regions.len() == epoch {
            regions.push((0..len).map(|_| AtomicU64::new(0)).collect());
        }
        assert_eq!(regions[epoch].len(), len, "the ranks of a host have different layouts");
        regions[epoch].clone()
    }
}

impl Memory {
    pub fn link(&self, agreement: &Agreement, thread: usize, waker: Waker) -> Box<dyn Link> {
        let thread = self.threads.borrow_mut().entry(thread).or_default().clone();
        let (words, side) =
            (thread.region(0, agreement.layout().words()), usize::from(agreement.place > 0));
        thread.wakers.lock().unwrap()[side].push(waker);
        Box::new(Mapping { thread, epoch: 0, words, side })
    }
}

struct Mapping {
    thread: Arc<OfThread>,
    epoch: usize,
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

    fn renew(&mut self, words: usize) -> Result<(), Error> {
        self.epoch += 1;
        self.words = self.thread.region(self.epoch, words);
        Ok(())
    }
}
