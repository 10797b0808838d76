//! The `Jobs` service: it follows each rank's `Join` stream, and keeps time for the jobs that form.

use std::{sync::Arc, time::Duration};

use swml_limits::{Refusal, check_job_name, refusal};
use swml_membership::{NamedJob, SETTLE_TIME, Ticket};
use swml_proto::{JobNews, JoinStep, jobs_server::Jobs, join_step::Step};
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};
use tokio_stream::{StreamExt, wrappers::ReceiverStream};
use tonic::{Request, Streaming, codegen::BoxStream};

use crate::{Peer, Reply, Role, Venue, answer};

const CLAIM_TIMEOUT: Duration = Duration::from_secs(10);
const TICK_EVERY: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub(crate) struct JoinService<V> {
    venue: V,
    claimed: Arc<Notify>,
}

impl<V: Venue> JoinService<V> {
    pub fn new(venue: V) -> Self {
        Self { venue, claimed: Arc::default() }
    }

    /// Never returns. Only a job that is forming needs ticks, so they rest until the next claim.
    pub async fn tick_while_forming(self) {
        loop {
            self.claimed.notified().await;
            while !self.venue.read_jobs(|jobs| jobs.iter().all(NamedJob::has_formed)) {
                sleep(TICK_EVERY).await;
                self.venue.tick();
            }
        }
    }

    /// Takes a rank's claim, follows its further steps in a task, and returns its news.
    async fn take_claim(
        &self,
        mut steps: Streaming<JoinStep>,
        peer: Peer,
    ) -> Result<BoxStream<JobNews>, Refusal> {
        let Ok(Ok(Some(JoinStep { step: Some(Step::Claim(claim)) }))) =
            timeout(CLAIM_TIMEOUT, steps.message()).await
        else {
            return Err(refusal!(Invalid, "a Join stream must begin with a claim"));
        };
        let (port, rank) = (self.venue.port(), claim.rank);
        let name = check_job_name(&claim.name).map(|()| claim.name.clone());
        *peer.client.role() = name.ok().map(|name| Role { port, name: Some(name), rank });
        let (ticket, news) = self.venue.claim(&claim, &peer)?;
        self.claimed.notify_one();
        tokio::spawn(follow_rank(self.venue.clone(), ticket, steps));
        Ok(Box::pin(ReceiverStream::new(news).map(Ok)))
    }
}

#[tonic::async_trait]
impl<V: Venue> Jobs for JoinService<V> {
    type JoinStream = BoxStream<JobNews>;

    async fn join(&self, request: Request<Streaming<JoinStep>>) -> Reply<Self::JoinStream> {
        answer(&self.venue, request, |steps, peer| self.take_claim(steps, peer)).await
    }
}

async fn follow_rank(venue: impl Venue, ticket: Ticket, mut steps: Streaming<JoinStep>) {
    while let Ok(Some(JoinStep { step })) = steps.message().await {
        let Some(step) = step else { continue };
        let is_offer = matches!(step, Step::Offer(_));
        venue.step(ticket, step);
        if is_offer {
            tokio::spawn(tick_once_settled(venue.clone()));
        }
    }
    venue.leave(ticket);
}

/// The regular ticks would form the job too, but up to a period later.
async fn tick_once_settled(venue: impl Venue) {
    sleep(SETTLE_TIME).await;
    venue.tick();
}
