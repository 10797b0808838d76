//! The venue without a switch, at which the ranks of a job that embeds shares meet without a daemon.

use std::{
    io,
    net::{IpAddr, TcpListener},
    os::fd::BorrowedFd,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use swml_limits::{Refusal, require};
use swml_membership::{Event, Loss, NamedJob, NamedJobs, Ticket};
use swml_proto::{Claim, DescribeResponse, join_step::Step};
use swml_switch::{Change, Nanos};
use swml_wire::{MAX_MTU, native};
use tokio::{
    sync::Notify,
    time::{Instant, timeout},
};
use tonic::service::Routes;

use crate::{Peer, Place, Venue, serve, token_matches};

/// Ranks that are still in the job when it closes have this long to hear why rank 0 has left.
const LAST_NEWS: Duration = Duration::from_millis(100);

pub type Admit = fn(BorrowedFd<'_>) -> Result<(), Refusal>;

/// Serves the ranks that have this `job` name and `token`, on the current Tokio runtime.
///
/// `admit` sees each connection first. After `stopped`, this returns as soon as no rank is left,
/// or those that are have had time for their last news. Connections close with the runtime.
pub async fn serve_meeting_point(
    listener: TcpListener,
    job: String,
    token: String,
    instance: u64,
    admit: Admit,
    stopped: impl Future<Output = ()>,
) {
    let point = Arc::new(MeetingPoint {
        job,
        token,
        admit,
        instance,
        opened: Instant::now(),
        jobs: Mutex::new(NamedJobs::new(swml_io::random)),
        changed: Notify::new(),
    });
    match serve(listener, point.clone(), Routes::default()) {
        Ok(serving) => tokio::select! {
            () = serving => {}
            () = stopped => {}
        },
        Err(cause) => tracing::error!("cannot listen for the other ranks: {cause}"),
    }
    timeout(LAST_NEWS, point.emptied()).await.ok();
}

struct MeetingPoint {
    job: String,
    token: String,
    admit: Admit,
    instance: u64,
    opened: Instant,
    jobs: Mutex<NamedJobs>,
    changed: Notify,
}

impl MeetingPoint {
    fn jobs(&self) -> MutexGuard<'_, NamedJobs> {
        self.jobs.lock().expect("no holder panics")
    }

    fn change<T>(&self, action: impl FnOnce(&mut NamedJobs, Nanos, &mut NoSwitch) -> T) -> T {
        let now = self.opened.elapsed().as_nanos() as Nanos;
        let outcome = action(&mut self.jobs(), now, &mut NoSwitch);
        self.changed.notify_one();
        outcome
    }

    async fn emptied(&self) {
        while self.jobs().iter().next().is_some() {
            self.changed.notified().await;
        }
    }
}

impl Venue for Arc<MeetingPoint> {
    fn port(&self) -> u16 {
        0
    }

    fn admit(&self, socket: BorrowedFd<'_>, _: IpAddr) -> Result<(), Refusal> {
        (self.admit)(socket)
    }

    fn describe(&self, _: &Peer) -> DescribeResponse {
        DescribeResponse {
            native_version: native::VERSION,
            instance: self.instance,
            is_meeting_point: true,
            ..Default::default()
        }
    }

    fn claim(&self, claim: &Claim, peer: &Peer) -> Result<Place, Refusal> {
        require!(
            claim.name == self.job && claim.embed,
            Forbidden,
            "it is rank 0 of another job: give all ranks one job name and have all embed shares, \
             or give this job another port to meet on"
        );
        require!(
            token_matches(&self.token, &claim.token),
            Forbidden,
            "SWML_TOKEN is not rank 0's: give all ranks the same"
        );
        self.change(|jobs, now, effects| jobs.claim(self.port(), claim, peer.address, now, effects))
    }

    fn step(&self, ticket: Ticket, step: Step) {
        self.change(|jobs, now, effects| jobs.step(ticket, step, MAX_MTU, now, effects));
    }

    fn lose(&self, ticket: Ticket, loss: Loss) {
        self.change(|jobs, now, effects| jobs.lose(ticket, loss, now, effects));
    }

    fn tick(&self) {
        self.change(|jobs, now, effects| jobs.tick(now, effects));
    }

    fn read_jobs<T>(&self, read: impl FnOnce(&NamedJobs) -> T) -> T {
        read(&self.jobs())
    }
}

/// There are no cores to change, and the ranks have logs of their own.
struct NoSwitch;

impl swml_membership::Switch for NoSwitch {
    fn apply(&mut self, _: &[Change]) -> io::Result<()> {
        Ok(())
    }

    fn record(&mut self, _: &NamedJob, _: Event<'_>) {}
}
