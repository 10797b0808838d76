//! A rank's life in its job, from looking for the controllers until they know that it has left.
//!
//! ```text
//! Joining ──► Starting ──► Member ──► Lingering ──► Leaving ──► Gone
//!          it has      it has the   it has       all have
//!          formed      first plan   finished
//! ```
//!
//! Controllers may come and go in every stage, since they only introduce the ranks and pass their
//! messages on. The job's [`epochs`] and rank 0's [`coordinator`] choose its shares,
//! and a [`regrouping`] changes its count of threads.
//!
//! Its owner gives it each [`Event`], and polls it after that, when the [`Calls`] wake it, and by
//! [`Membership::next_tick`]. Whatever fails, in joining or later, becomes the failure of the calls.

mod agreement;
mod config;
mod controller;
mod controllers;
mod coordinator;
mod discovery;
mod embedding;
mod epochs;
mod errands;
mod events;
mod joining;
mod leaving;
mod name;
mod outages;
mod path_search;
mod probation;
mod probing;
mod reach;
mod regrouping;
mod stalls;
mod statement;
mod system;
mod tuner;
mod upkeep;
mod warnings;

use std::{sync::Arc, time::Duration};

pub use agreement::{Agreement, Destination, EMBEDDED_JOB, Room, Server};
pub use config::Config;
use controller::Controller;
use controllers::Controllers;
use coordinator::Coordinator;
pub use discovery::{Found, QUIET_FOR};
use epochs::Epochs;
use joining::{Joining, Outcome};
use leaving::{Departures, Lingering, Settled};
pub use name::Name;
use stalls::Stalls;
use swml_proto::{Cause, Order};
pub use system::{Event, Miss, MissKind, Path, Paths, Route, Stream, System};
use warnings::Warnings;

use crate::{Calls, Error};

/// What the owner has to do for a rank that has joined.
#[derive(Debug)]
pub enum Joined {
    /// The owner must start the threads with this first agreement. They get later ones from the calls.
    Named(Arc<Agreement>),
    /// The owner must replace the threads with those that it has [recruited](System::recruit).
    Regrouped(Arc<Agreement>),
    /// The rank must set up as a stock worker does, with this controller. It has no stream then.
    Stock(Found),
}

enum Stage {
    Joining(Box<Joining>),
    Starting,
    Member,
    Lingering(Lingering),
    /// The rank is in no named job, and the calls have yet to end.
    Outside,
    /// Until this time, it waits for the controllers to close its streams.
    Leaving(Duration),
    Gone,
}

pub struct Membership {
    config: Config,
    calls: Arc<Calls>,
    stage: Stage,
    controllers: Controllers,
    /// It is there once the job has formed.
    epochs: Option<Epochs>,
    /// Rank 0's latest order, and on rank 0 what gives those.
    order: Order,
    coordinator: Option<Coordinator>,
    departures: Departures,
    /// Whether a controller has said that all ranks have left.
    is_over: bool,
    /// Only a job without embedded shares counts these, since only that can lose all controllers.
    settled: Settled,
    warnings: Warnings,
    stalls: Stalls,
    /// What a controller last said of who is missing.
    awaited: String,
    /// Until then, it waits for the daemons to say why the job is stuck.
    inquiry: Option<Duration>,
    polled_at: Duration,
}

impl Membership {
    pub fn new(config: Config, calls: Arc<Calls>, now: Duration) -> Self {
        Self {
            calls,
            stage: Stage::Joining(Box::new(Joining::new(now))),
            controllers: Controllers::new(&config, now),
            epochs: None,
            order: Order::default(),
            coordinator: (config.claim.rank == 0).then(|| Coordinator::new(config.ranks())),
            departures: Departures::default(),
            is_over: false,
            settled: Settled::default(),
            warnings: Warnings::default(),
            stalls: Stalls::default(),
            awaited: String::new(),
            inquiry: None,
            polled_at: now,
            config,
        }
    }

    /// Does what is due. Unless joining fails, one poll returns its outcome.
    pub fn poll(&mut self, now: Duration, system: &mut dyn System) -> Option<Joined> {
        self.polled_at = now;
        self.run_errands(now, system);
        let joined = self.advance(now, system).unwrap_or_else(|error| {
            self.fail(error);
            None
        });
        self.controllers.tell(system);
        self.leave_when_due(now, system);
        joined
    }

    pub fn next_tick(&self) -> Option<Duration> {
        let deadline = Some(self.config.deadline).filter(|&time| time > self.polled_at);
        let own = match &self.stage {
            Stage::Joining(joining) => joining.next_tick().into_iter().chain(deadline).min(),
            Stage::Starting => deadline,
            Stage::Member => None,
            Stage::Lingering(lingering) => Some(lingering.end()),
            Stage::Outside => return self.inquiry,
            Stage::Leaving(until) => return Some(*until),
            Stage::Gone => return None,
        };
        let embedding = self.epochs.as_ref().and_then(|epochs| epochs.embedding.next_tick());
        let coordinator = self.coordinator.as_ref().and_then(|it| it.next_tick(self.polled_at));
        let others = [
            self.inquiry,
            self.controllers.next_tick(),
            self.warnings.next_tick(),
            self.stalls.next_tick(),
            self.settled.next_tick(),
            self.epochs.as_ref().and_then(|epochs| epochs.participant.next_tick()),
        ];
        [own, embedding, coordinator].into_iter().chain(others).flatten().min()
    }

    /// Whether it only waits for others, so that its owner may drop it.
    pub fn has_left(&self) -> bool {
        matches!(self.stage, Stage::Lingering(_) | Stage::Leaving(_) | Stage::Gone)
    }

    /// Whether it has nothing more to do. The rank's own share and its threads are needed until
    /// then, and the owner must then [dismiss](Calls::dismiss) those.
    pub fn is_gone(&self) -> bool {
        matches!(self.stage, Stage::Gone)
    }

    fn advance(&mut self, now: Duration, system: &mut dyn System) -> Result<Option<Joined>, Error> {
        if let Stage::Joining(joining) = &mut self.stage {
            let Self { config, controllers, .. } = self;
            match joining.poll(config, controllers, now, system)? {
                Some(Outcome::Stock(found)) => {
                    self.stage = Stage::Outside;
                    return Ok(Some(Joined::Stock(found)));
                }
                Some(Outcome::Formed(formed, home)) => {
                    self.epochs = Some(Epochs::start(config, &formed, home, controllers, system)?);
                    self.stage = Stage::Starting;
                }
                None => {}
            }
        }
        if matches!(self.stage, Stage::Outside | Stage::Leaving(_) | Stage::Gone) {
            return Ok(None);
        }
        if let Some(agreement) = self.follow_epochs(now, system)? {
            return Ok(Some(Joined::Regrouped(agreement)));
        }
        self.keep_up(now, system);
        let is_trusted =
            |it: &Controller| self.epochs.as_ref().is_none_or(|epochs| epochs.trusts(it));
        let dead = self.controllers.absent(is_trusted).filter(|left| left.cause() == Cause::Died);
        dead.into_iter().for_each(|left| self.departures.hear(left));

        match (&self.stage, &self.epochs) {
            (Stage::Starting, Some(epochs)) if epochs.has_plan() => {
                self.stage = Stage::Member;
                Ok(Some(Joined::Named(epochs.agreement.clone())))
            }
            (Stage::Joining(_) | Stage::Starting, _) => self.obstacle(now).map_or(Ok(None), Err),
            _ => {
                self.watch(now);
                Ok(None)
            }
        }
    }

    /// Returns a new agreement if that has another count of threads.
    fn follow_epochs(
        &mut self,
        now: Duration,
        system: &mut dyn System,
    ) -> Result<Option<Arc<Agreement>>, Error> {
        let Self { config, calls, controllers, epochs: Some(epochs), order, coordinator, .. } =
            self
        else {
            return Ok(None);
        };
        let deadline = if epochs.has_plan() { Duration::MAX } else { config.deadline };
        controllers.needed_payload = epochs.needed_payload();
        controllers.claim_found(config, now, system)?;
        controllers.poll(deadline, now, system);
        epochs.embedding.poll(epochs.needed_payload(), deadline, now, system.paths());
        epochs.is_ending =
            self.departures.first().is_some() || controllers.statement.leave.is_some();
        let before = epochs.agreement.clone();
        epochs.poll(
            (config.claim.rank, coordinator.as_mut()),
            order,
            controllers,
            calls,
            now,
            system,
        )?;
        if !Arc::ptr_eq(&before, &epochs.agreement) {
            self.warnings.note_plan(&before, epochs, controllers);
        } else if order.is_stranded && !epochs.has_plan() {
            self.warnings.note_troubles(epochs, controllers);
        }
        Ok((epochs.agreement.threads != before.threads).then(|| epochs.agreement.clone()))
    }

    fn fail(&mut self, error: Error) {
        if matches!(self.stage, Stage::Joining(_) | Stage::Starting) {
            self.stage = Stage::Outside;
        }
        self.calls.end(error);
    }
}
