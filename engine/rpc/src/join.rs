//! The `Jobs` service: it follows each rank's `Join` stream, and keeps time for the jobs.

use std::{sync::Arc, time::Duration};

use swml_limits::{Refusal, check_job_name, refusal};
use swml_membership::{NamedJobs, SETTLE_TIME, TICK_EVERY, Ticket};
use swml_proto::{JobNews, JoinStep, jobs_server::Jobs, join_step::Step};
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};
use tokio_stream::{StreamExt, wrappers::ReceiverStream};
use tonic::{Request, Streaming, codegen::BoxStream};

use crate::{Client, Peer, Reply, Role, Venue, answer};

const CLAIM_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(crate) struct JoinService<V> {
    venue: V,
    changed: Arc<Notify>,
}

impl<V: Venue> JoinService<V> {
    pub fn new(venue: V) -> Self {
        Self { venue, changed: Arc::default() }
    }

    /// Never returns. Ticks rest until a rank comes or goes.
    pub async fn keep_time(self) {
        loop {
            self.changed.notified().await;
            while self.venue.read_jobs(NamedJobs::needs_ticks) {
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
        self.changed.notify_one();
        tokio::spawn(self.clone().follow_rank(ticket, steps, peer.client));
        Ok(Box::pin(ReceiverStream::new(news).map(Ok)))
    }

    async fn follow_rank(self, ticket: Ticket, mut steps: Streaming<JoinStep>, client: Client) {
        while let Ok(Some(JoinStep { step })) = steps.message().await {
            let Some(step) = step else { continue };
            let is_offer = matches!(step, Step::Offer(_));
            self.venue.step(ticket, step);
            if is_offer {
                tokio::spawn(tick_once_settled(self.venue.clone()));
            }
        }
        self.venue.lose(ticket, client.loss());
        self.changed.notify_one();
    }
}

#[tonic::async_trait]
impl<V: Venue> Jobs for JoinService<V> {
    type JoinStream = BoxStream<JobNews>;

    async fn join(&self, request: Request<Streaming<JoinStep>>) -> Reply<Self::JoinStream> {
        answer(&self.venue, request, |steps, peer| self.take_claim(steps, peer)).await
    }
}

/// The regular ticks would form the job too, but up to a period later.
async fn tick_once_settled(venue: impl Venue) {
    sleep(SETTLE_TIME).await;
    venue.tick();
}
