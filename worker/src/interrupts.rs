//! What other threads tell a worker's calls: the daemon's news, and cancellation.

use std::{
    os::fd::{AsFd, BorrowedFd},
    sync::{
        Arc, Mutex, MutexGuard, OnceLock, PoisonError,
        atomic::{AtomicBool, Ordering::SeqCst},
        mpsc::{SyncSender, sync_channel},
    },
};

use nix::sys::eventfd::{EfdFlags, EventFd};
use tokio::sync::{mpsc, watch};

use crate::{Error, controller::INQUIRY_TIMEOUT, engine::Account, error::failed_to};

/// What has happened since the driver last looked.
#[derive(Default)]
pub struct Pending {
    /// A rank has left. Calls that it had finished can still end well.
    pub departure: Option<Error>,
    pub end: Option<Error>,
}

/// What the calls have the thread that talks to the daemons do.
pub enum Errand {
    /// Say that a call has had no packet for this long, or else what it has waited for.
    Complain(Account),
    /// Fetch their diagnoses.
    Inquire(SyncSender<String>),
}

#[derive(Default)]
struct Activity {
    has_calls: bool,
    departure: Option<Error>,
}

pub struct Interrupts {
    doorbell: EventFd,
    is_rung: AtomicBool,
    pending: Mutex<Pending>,
    /// Once this rank is leaving, it holds the error for the other ranks, or an empty text.
    farewell: watch::Sender<Option<String>>,
    /// The part of a large call that each share gets.
    pub split: watch::Sender<Vec<f32>>,
    /// In a job that embeds shares, a rank that has finished waits for the others to leave.
    is_awaited: bool,
    activity: Mutex<Activity>,
    /// Only a named job has a thread for these.
    errands: OnceLock<mpsc::UnboundedSender<Errand>>,
}

impl Interrupts {
    pub fn new(is_awaited: bool) -> Result<Arc<Self>, Error> {
        let doorbell = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK);
        Ok(Arc::new(Self {
            doorbell: doorbell.map_err(failed_to("make an eventfd"))?,
            is_rung: AtomicBool::new(false),
            pending: Mutex::default(),
            farewell: watch::Sender::new(None),
            split: watch::Sender::default(),
            is_awaited,
            activity: Mutex::default(),
            errands: OnceLock::new(),
        }))
    }

    /// It is readable from [`Interrupts::ring`] until [`Interrupts::silence`].
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.doorbell.as_fd()
    }

    /// Wakes the driver.
    pub fn ring(&self) {
        if !self.is_rung.swap(true, SeqCst) {
            self.doorbell.write(1).expect("an eventfd counts further than anybody rings");
        }
    }

    pub fn silence(&self) {
        self.doorbell.read().ok();
    }

    /// Returns `None`, cheaply, unless somebody has rung since the last time.
    #[inline]
    pub fn take(&self) -> Option<Pending> {
        let is_rung = self.is_rung.load(SeqCst) && self.is_rung.swap(false, SeqCst);
        is_rung.then(|| std::mem::take(&mut *self.pending()))
    }

    pub fn report_departure(&self, error: Error) {
        self.pending().departure.get_or_insert(error.duplicate());
        self.ring();
        self.change_activity(|activity| _ = activity.departure.get_or_insert(error));
    }

    /// The driver says when it begins and ends its work.
    #[inline]
    pub fn set_has_calls(&self, has_calls: bool) {
        self.change_activity(|activity| activity.has_calls = has_calls);
    }

    /// A rank that has left cannot have finished a call that this one has not begun. So between
    /// calls this one needs no more results, and its leaving tells the shares' ranks so.
    #[inline]
    fn change_activity(&self, change: impl FnOnce(&mut Activity)) {
        if !self.is_awaited {
            return;
        }
        let mut activity = self.activity.lock().unwrap_or_else(PoisonError::into_inner);
        change(&mut activity);
        if let Activity { has_calls: false, departure: Some(error) } = &*activity {
            self.end(error.duplicate());
            self.leave(None);
        }
    }

    #[inline]
    pub fn publish_split(&self, fractions: &[f32]) {
        self.split.send_if_modified(|known| {
            (known != fractions).then(|| fractions.clone_into(known)).is_some()
        });
    }

    pub fn take_errands(&self) -> mpsc::UnboundedReceiver<Errand> {
        let (sender, errands) = mpsc::unbounded_channel();
        self.errands.get_or_init(|| sender);
        errands
    }

    /// With embedded shares, a rank also gets no packet while it waits for another on its host.
    pub fn complain(&self, account: Account) {
        let is_telling = !(self.is_awaited && account.text.is_empty());
        if let Some(errands) = self.errands.get().filter(|_| is_telling) {
            errands.send(Errand::Complain(account)).ok();
        }
    }

    /// Returns within a short time, with an empty text if no daemon has a diagnosis.
    pub fn ask_for_diagnosis(&self) -> String {
        let (reply, diagnosis) = sync_channel(1);
        let asked = self.errands.get().and_then(|it| it.send(Errand::Inquire(reply)).ok());
        asked.and_then(|()| diagnosis.recv_timeout(2 * INQUIRY_TIMEOUT).ok()).unwrap_or_default()
    }

    /// Makes every call fail, from now on.
    pub fn end(&self, error: Error) {
        self.pending().end.get_or_insert(error);
        self.ring();
    }

    /// Has the rank leave its job. Only the first reason counts.
    pub fn leave(&self, error: Option<&Error>) {
        self.farewell.send_modify(|farewell| {
            farewell.get_or_insert_with(|| error.map(Error::to_string).unwrap_or_default());
        });
    }

    /// Waits for [`Interrupts::leave`], and returns its reason.
    pub async fn farewell(&self) -> String {
        let mut receiver = self.farewell.subscribe();
        let farewell = receiver.wait_for(Option::is_some).await.expect("`self` has the sender");
        farewell.clone().unwrap_or_default()
    }

    fn pending(&self) -> MutexGuard<'_, Pending> {
        self.pending.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Stops a [`Worker`](crate::Worker) from any thread.
#[derive(Clone)]
pub struct Canceller(pub(crate) Arc<Interrupts>);

impl Canceller {
    /// Makes the worker's unfinished calls fail with [`Error::Cancelled`], or else its next. The
    /// worker leaves its job, so the other ranks' calls fail too.
    pub fn cancel(&self) {
        self.0.end(Error::Cancelled);
        self.0.leave(Some(&Error::Cancelled));
    }
}

impl std::fmt::Debug for Canceller {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("Canceller").finish_non_exhaustive()
    }
}
