//! Keeps clients that connect and say nothing, such as port scanners, from using up descriptors.
//!
//! A handshake lasts until the connection's first admitted request. Only so many may be in progress,
//! and further connections wait in the kernel's queue, where they take no descriptor. So a crowd of
//! real ranks passes at the speed of their requests, and only a client that stays silent is closed.

use std::{
    collections::BTreeMap,
    future::pending,
    pin::Pin,
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use nix::sys::resource::{Resource, getrlimit};
use tokio::{
    sync::{Notify, oneshot},
    time::{Instant, timeout},
};

const TIMEOUT: Duration = Duration::from_secs(10);
/// A handshake has only this long while another connection waits for its place.
const CROWDED_TIMEOUT: Duration = Duration::from_millis(250);
/// Handshakes get one in this many of the process's descriptors. The rest are for its own work.
const DESCRIPTORS_PER_HANDSHAKE: u64 = 8;
/// Each port may have this many in any case, so that a crowd at one does not shut another.
const MIN_HANDSHAKES: usize = 4;

/// The handshakes at all ports, since the limit on descriptors is the whole process's.
static IN_PROCESS: AtomicU64 = AtomicU64::new(0);

/// Completes if the connection is to be closed.
pub(crate) type Dismissal = Pin<Box<dyn Future<Output = ()> + Send>>;

/// The handshakes in progress at one port.
#[derive(Default)]
pub(crate) struct Handshakes {
    /// The keys are serial numbers, so the oldest comes first.
    in_progress: Mutex<BTreeMap<u64, Entry>>,
    begun: AtomicU64,
    ended: Notify,
}

/// It stays until its connection has closed or made a request, even after a dismissal.
struct Entry {
    since: Instant,
    dismiss: Option<oneshot::Sender<()>>,
}

#[derive(Clone)]
pub(crate) struct Handshake {
    port: Arc<Handshakes>,
    serial: u64,
}

impl Handshakes {
    /// Waits until there is room for one more.
    pub async fn begin(self: &Arc<Self>) -> (Handshake, Dismissal) {
        while self.is_crowded() {
            self.dismiss_silent();
            timeout(CROWDED_TIMEOUT / 10, self.ended.notified()).await.ok();
        }
        let (dismiss, dismissed) = oneshot::channel();
        let serial = self.begun.fetch_add(1, Relaxed);
        self.in_progress().insert(serial, Entry { since: Instant::now(), dismiss: Some(dismiss) });
        IN_PROCESS.fetch_add(1, Relaxed);

        let verdict = timeout(TIMEOUT, dismissed);
        let dismissal = async {
            // The sender is dropped unused when the handshake ends.
            if let Ok(Err(_)) = verdict.await {
                pending().await
            }
        };
        (Handshake { port: self.clone(), serial }, Box::pin(dismissal))
    }

    /// Closes the oldest connection, unless it may still be a rank that is about to speak.
    pub fn dismiss_silent(&self) {
        if let Some(oldest) = self.in_progress().values_mut().next()
            && oldest.since.elapsed() >= CROWDED_TIMEOUT
            && let Some(dismiss) = oldest.dismiss.take()
        {
            dismiss.send(()).ok();
        }
    }

    /// A program may change its limit at any time, so it is read anew.
    fn is_crowded(&self) -> bool {
        self.in_progress().len() >= MIN_HANDSHAKES
            && getrlimit(Resource::RLIMIT_NOFILE)
                .is_ok_and(|(soft, _)| IN_PROCESS.load(Relaxed) >= soft / DESCRIPTORS_PER_HANDSHAKE)
    }

    fn in_progress(&self) -> MutexGuard<'_, BTreeMap<u64, Entry>> {
        self.in_progress.lock().expect("no holder panics")
    }
}

impl Handshake {
    /// Does nothing if it has ended already.
    pub fn end(&self) {
        if self.port.in_progress().remove(&self.serial).is_some() {
            IN_PROCESS.fetch_sub(1, Relaxed);
            self.port.ended.notify_one();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn only_a_handshake_that_has_not_ended_times_out() {
        let port = Arc::new(Handshakes::default());
        let ((_, silent), (finished, spared)) = (port.begin().await, port.begin().await);
        finished.end();
        let start = Instant::now();
        silent.await;
        assert_eq!(start.elapsed(), TIMEOUT);
        timeout(100 * TIMEOUT, spared).await.unwrap_err();
    }
}
