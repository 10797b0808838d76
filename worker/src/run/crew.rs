//! The threads that run a rank's loops. They outlast those, since each count of threads has its own.

use std::{
    sync::{Arc, atomic::Ordering::SeqCst},
    task::Waker,
    thread::JoinHandle,
    time::Instant,
};

use swml_worker_core::{Calls, Driver, Error};

use super::{Loop, Opened, Turns};
use crate::sys;

pub struct Crew {
    calls: Arc<Calls>,
    /// Those beyond the job's count stay parked.
    threads: Vec<(Arc<Turns>, JoinHandle<()>)>,
    started: Instant,
}

impl Crew {
    pub fn new(calls: Arc<Calls>) -> Self {
        Self { calls, threads: Vec::new(), started: Instant::now() }
    }

    /// Starts threads until there are `count`.
    pub fn grow(&mut self, count: usize) -> Result<(), Error> {
        for index in self.threads.len()..count {
            let turns = Arc::new(Turns::new(self.calls.clone()));
            let of_thread = turns.clone();
            let thread = sys::spawn("swml-calls", move || of_thread.serve(index == 0))?;
            self.threads.push((turns, thread));
        }
        Ok(())
    }

    /// Has the threads, of which there must be enough, run these roles in place of any that they have.
    pub fn assign(&self, Opened { agreement, roles }: Opened) {
        // The old loops end as soon as they see the agreement.
        self.threads.iter().for_each(|(turns, _)| *turns.lock() = None);
        let wakers = roles.iter().zip(&self.threads).map(|((_, doorbell), (_, thread))| {
            doorbell.set_thread(thread.thread().clone());
            Waker::from(doorbell.clone())
        });
        self.calls.open(agreement.format(), agreement.shares.len(), wakers);
        for (index, (role, doorbell)) in roles.into_iter().enumerate() {
            let driver = Driver::new(self.calls.clone(), index, agreement.call_timeout);
            let (turns, thread) = &self.threads[index];
            *turns.lock() = Some(Loop::new(driver, role, doorbell, self.started));
            thread.thread().unpark();
        }
    }

    /// The loop that a blocking call borrows.
    pub fn first(&self) -> Arc<Turns> {
        self.threads[0].0.clone()
    }

    /// Waits for the threads, which end once the calls have failed.
    pub fn join(&mut self) {
        self.dismiss();
        self.threads.drain(..).for_each(|(_, thread)| _ = thread.join());
    }

    fn dismiss(&self) {
        for (turns, thread) in &self.threads {
            turns.is_dismissed.store(true, SeqCst);
            thread.thread().unpark();
        }
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        self.dismiss();
    }
}
