//! Draining: the daemon takes no new job, so that it can stop once the running ones are over.

use swml_limits::{Refusal, require};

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
    /// Refuses new jobs from now on, and ends the named jobs that have not formed.
    pub fn start_draining(&self) {
        let jobs = &mut self.state().jobs;
        jobs.is_draining = true;
        let forming = jobs.named.iter().filter(|job| !job.has_formed());
        for id in forming.map(|job| job.id).collect::<Vec<_>>() {
            jobs.end(id, DRAINING);
        }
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
