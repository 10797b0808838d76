//! One communicator's job, and the requests that NCCL has made of it.

use std::{
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{
            AtomicBool,
            Ordering::{Acquire, Release},
        },
        mpsc,
    },
    time::Duration,
};

use swml_front::exit;
use swml_worker::{Call, Collective, Error, Worker};

use super::Region;
use crate::tally;

/// How long closing waits for the other nodes to have their results. An abort must not wait for a
/// node that is stuck, so after that the wait goes on in the background.
const PATIENCE: Duration = Duration::from_secs(2);

/// NCCL's progress thread starts and tests the requests, and its service thread does the rest.
pub struct Group {
    worker: Arc<Worker>,
    /// NCCL has pointers to these. It never tests those that an abort leaves.
    requests: Mutex<Vec<Arc<Request>>>,
}

pub struct Request {
    call: Call<()>,
    buffers: [Region; 2],
    /// Whether NCCL has been told that it is done, and so has forgotten it.
    is_collected: AtomicBool,
}

impl Group {
    pub fn new(worker: Worker, speaks: bool) -> Self {
        if speaks {
            tally::announce(&worker);
        }
        Self { worker: exit::watch(worker), requests: Mutex::default() }
    }

    /// The request is there until it has been collected, or the group is closed.
    pub fn start(&self, call: Collective, buffers: [Region; 2]) -> Result<*const Request, Error> {
        // The lock keeps the call from starting unseen by `let_go_of`.
        let mut requests = self.requests();
        requests.retain(|request| !request.is_collected.load(Acquire));
        tally::count(call.bytes());
        let call = self.worker.submit(call, ())?;
        let request = Arc::new(Request { call, buffers, is_collected: false.into() });
        Ok(Arc::as_ptr(requests.push_mut(request)))
    }

    /// Returns once no call uses the region. If one does, NCCL is aborting, and the job ends.
    pub fn let_go_of(&self, region: &Region) {
        let overlaps = |it: &Region| it.start < region.end && region.start < it.end;
        for Request { call, buffers, .. } in self.requests().iter().map(Arc::as_ref) {
            if buffers.iter().any(overlaps) && !call.is_done() {
                self.worker.canceller().cancel();
                call.wait_for(Duration::MAX);
            }
        }
    }

    pub fn close(self) -> Result<(), Error> {
        self.let_go_of(&(0..usize::MAX));
        let (has_left, leaving) = mpsc::channel::<()>();
        swml_worker::spawn("swml-leave", move || {
            self.worker.leave_unless(|| false);
            drop((self, has_left));
        })?;
        leaving.recv_timeout(PATIENCE).ok();
        Ok(())
    }

    fn requests(&self) -> MutexGuard<'_, Vec<Arc<Request>>> {
        self.requests.lock().expect("no holder panics")
    }
}

impl Request {
    /// Returns its bytes if it is done, after which it must not be used.
    pub fn collect(&self) -> Result<Option<usize>, Error> {
        let bytes = self.call.outcome(Duration::ZERO).transpose()?.map(|()| self.buffers[0].len());
        self.is_collected.store(bytes.is_some(), Release);
        Ok(bytes)
    }
}
