//! The thread that runs a worker's asynchronous calls.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc},
    thread::{self, JoinHandle},
};

use crate::{Error, driver::Driver, error::failed_to, tensor::Tensor};

/// The calls that wait for the driver. Whoever holds the driver takes them, in order.
type Queue = mpsc::Receiver<Box<dyn Tensor>>;

/// A driver, which the thread and the blocking calls share.
struct Shared {
    driver: Driver,
    queue: Queue,
}

pub struct Progress {
    shared: Arc<Mutex<Shared>>,
    calls: mpsc::Sender<Box<dyn Tensor>>,
    /// The first asynchronous call starts the thread, and each sends it a reminder.
    thread: Option<(mpsc::SyncSender<()>, JoinHandle<()>)>,
}

impl Progress {
    pub fn new(driver: Driver) -> Self {
        let (calls, queue) = mpsc::channel();
        Self { shared: Arc::new(Mutex::new(Shared { driver, queue })), calls, thread: None }
    }

    /// Runs `call` on this thread, after all that were started before it. `each_turn` is called
    /// whenever the driver looks for more calls.
    pub fn run<'a>(&mut self, call: Box<dyn Tensor + 'a>, mut each_turn: impl FnMut()) {
        let Shared { driver, queue } = &mut *lock(&self.shared);
        let mut call = Some(call);
        driver.run(&mut || {
            each_turn();
            queue.try_recv().ok().map(|earlier| earlier as _).or_else(|| call.take())
        });
    }

    /// Runs the calls that were started, on this thread.
    pub fn run_queued(&mut self) {
        run_queued(&self.shared);
    }

    pub fn start(&mut self, call: Box<dyn Tensor>) -> Result<(), Error> {
        self.calls.send(call).expect("`self` keeps the queue");
        let (reminder, _) = match &mut self.thread {
            Some(thread) => thread,
            none => none.insert(spawn(self.shared.clone())?),
        };
        // If the channel is full, the thread is about to look anyway.
        reminder.try_send(()).ok();
        Ok(())
    }
}

/// Waits for the calls in progress, so the worker must cancel them first.
impl Drop for Progress {
    fn drop(&mut self) {
        if let Some((reminder, thread)) = self.thread.take() {
            drop(reminder);
            thread.join().ok();
        }
    }
}

fn spawn(shared: Arc<Mutex<Shared>>) -> Result<(mpsc::SyncSender<()>, JoinHandle<()>), Error> {
    let (reminder, reminders) = mpsc::sync_channel(1);
    let run = move || reminders.iter().for_each(|()| run_queued(&shared));
    let thread = thread::Builder::new().name("swml-calls".into()).spawn(run);
    Ok((reminder, thread.map_err(failed_to("start a thread for calls"))?))
}

fn run_queued(shared: &Mutex<Shared>) {
    let Shared { driver, queue } = &mut *lock(shared);
    driver.run(&mut || queue.try_recv().ok());
}

/// A driver that has panicked is poisoned by its own flag.
fn lock(shared: &Mutex<Shared>) -> MutexGuard<'_, Shared> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}
