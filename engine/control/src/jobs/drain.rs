//! Draining: the daemon takes no new job and asks its jobs to move, so that it can stop.

use swml_limits::{Refusal, require};
use swml_membership::NamedJob;

use crate::{
    Switch,
    jobs::{ACTIVE_FOR, Jobs},
};

const DRAINING: &str = "the daemon is draining, and takes no new job: use another, or wait until \
                        it has restarted";

impl Jobs {
    pub fn check_not_draining(&self) -> Result<(), Refusal> {
        require!(!self.is_draining, Unsuitable, "{DRAINING}");
        Ok(())
    }
}

impl Switch {
    /// Refuses new jobs from now on, and asks the named ones to go on without this daemon.
    pub fn start_draining(&self) {
        let jobs = &mut self.state().jobs;
        jobs.is_draining = true;
        jobs.with_named(|named, _, daemon| named.drain(DRAINING, daemon));
    }

    /// Whether any job may be about to move to its other shares.
    pub fn has_moving_jobs(&self) -> bool {
        self.state().jobs.named.iter().any(NamedJob::may_move)
    }

    pub fn is_draining(&self) -> bool {
        self.state().jobs.is_draining
    }

    /// Workers of a job without a name never say that they have finished, so it counts until idle.
    pub fn running_jobs(&self) -> usize {
        let jobs = &self.state().jobs;
        let active = jobs.registry.launches().filter(|&(id, _)| jobs.idle_time(id) < ACTIVE_FOR);
        jobs.named.iter().count() + active.count()
    }
}
