//! Joins the state machine of named jobs to the cores and the log.

use std::io;

use swml_cores::Dataplane;
use swml_limits::MAX_NAMED_JOBS;
use swml_membership::{Event, NamedJob, NamedJobs, Switch};
use swml_switch::{Change, Nanos};

use crate::{JobName, Notice, jobs::Jobs, notice::Notices};

pub(crate) struct Daemon<'a> {
    dataplane: &'a Dataplane,
    notices: &'a Notices,
}

impl Switch for Daemon<'_> {
    fn apply(&mut self, changes: &[Change]) -> io::Result<()> {
        self.dataplane.apply(changes)
    }

    fn last_heard(&self, job: &NamedJob) -> Option<Nanos> {
        self.dataplane.read_ranks(job.id, &job.spec).last_heard()
    }

    fn record(&mut self, job: &NamedJob, event: Event<'_>) {
        let job = JobName::from(job);
        self.notices.post(match event {
            Event::Joined { rank, ip } => Notice::WorkerJoined { job, rank, ip },
            Event::Left { rank, ip, why, is_failure } => {
                Notice::WorkerLeft { job, rank, ip, why: why.into(), is_failure }
            }
            Event::Ended { why } => Notice::JobEnded { job, why: why.into() },
            Event::NoPlace => {
                return tracing::warn!(
                    "the daemon has {MAX_NAMED_JOBS} named jobs, which is its limit: job {job} and \
                     later ones get no share here until one ends"
                );
            }
        });
    }
}

impl Jobs {
    /// Runs `action` on the named jobs, with the time and what they act on.
    pub fn with_named<T>(
        &mut self,
        action: impl FnOnce(&mut NamedJobs, Nanos, &mut Daemon<'_>) -> T,
    ) -> T {
        let mut daemon = Daemon { dataplane: &self.dataplane, notices: &self.notices };
        action(&mut self.named, self.dataplane.clock().now(), &mut daemon)
    }
}
