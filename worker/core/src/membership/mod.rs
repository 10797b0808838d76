//! A rank's life in its job, from looking for the daemons until they know that it has left.
//!
//! ```text
//! Discovering ──► Forming ──► Embedding ──► Member ──► Leaving ──► Gone
//!      ▲             │            │
//!      └─────────────┴────────────┘ a controller is lost
//! ```
//!
//! Its owner gives it each [`Event`], and polls it after that, when the [`Calls`] wake it, and by
//! [`Membership::next_tick`]. Whatever fails, in joining or later, becomes the failure of the calls.

mod agreement;
mod config;
mod controllers;
mod discovery;
mod embedding;
mod forming;
mod path_search;
mod probing;
mod system;

use std::{sync::Arc, time::Duration};

pub use agreement::{Agreement, Destination, EMBEDDED_JOB, Server};
pub use config::Config;
use controllers::Controllers;
use discovery::Discovery;
pub use discovery::{Found, Name, QUIET_FOR};
use embedding::Embedding;
use forming::Forming;
use swml_proto::{Cause, Portion, Unanswered, join_step::Step};
pub use system::{Event, Path, Paths, Route, Stream, System};

use crate::{Account, Calls, Error, calls::Errands};

const REJOIN_PAUSE: Duration = Duration::from_millis(100);
/// How long a rank that has timed out waits for the daemons' diagnosis.
const INQUIRY_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a rank that leaves waits for the daemons to take note, so that it is not thought dead.
const LEAVE_TIMEOUT: Duration = Duration::from_millis(500);

/// How joining has ended well.
#[derive(Debug)]
pub enum Joined {
    Named(Agreement),
    /// The rank must set up as a stock worker does, with this controller. It has no stream then.
    Stock(Found),
}

enum Stage {
    Discovering(Discovery),
    Forming(Forming),
    Embedding(Box<Embedding>),
    /// The first `daemons` controllers serve the job's first shares.
    Member {
        daemons: usize,
        serves_share: bool,
    },
    /// Joining has failed, and the calls have yet to say so.
    Failed,
    /// Until this time, it waits for the controllers to close its streams.
    Leaving(Duration),
    Gone,
}

pub struct Membership {
    config: Config,
    calls: Arc<Calls>,
    stage: Stage,
    controllers: Controllers,
    /// Until then, it waits for the daemons to say why the job is stuck.
    inquiry: Option<Duration>,
}

impl Membership {
    pub fn new(config: Config, calls: Arc<Calls>, now: Duration) -> Self {
        let stage = Stage::Discovering(config.discovery(now));
        Self { config, calls, stage, controllers: Controllers::default(), inquiry: None }
    }

    pub fn handle(&mut self, event: Event, now: Duration, system: &mut dyn System) {
        match (event, &mut self.stage) {
            (Event::News(stream, news), _) => {
                let outcome = self.controllers.hear(&self.config.claim.name, stream, news);
                outcome.unwrap_or_else(|error| self.fail(error));
            }
            (Event::Closed(stream, error), _) => {
                let outcome = self.controllers.note_closed(stream, error);
                outcome.unwrap_or_else(|error| self.lose_controller(error, now, system));
            }
            (event, Stage::Discovering(discovery)) => discovery.handle(event, now, system),
            (event, Stage::Forming(forming)) => forming.handle(event),
            (event, Stage::Embedding(embedding)) => embedding.handle(event),
            _ => {}
        }
    }

    /// Does what is due. Unless joining fails, one poll returns its outcome.
    pub fn poll(&mut self, now: Duration, system: &mut dyn System) -> Option<Joined> {
        let joined = self.join(now, system).unwrap_or_else(|error| {
            self.fail(error);
            None
        });
        if let Stage::Member { .. } = self.stage {
            // Ranks follow a departure out, so only one controller's order tells the cause from those.
            for (index, controller) in self.controllers.joined.iter_mut().enumerate() {
                let departures = controller.heard.departures.drain(..);
                let causes = departures.filter(|(_, cause)| index == 0 || *cause == Cause::Died);
                causes.for_each(|(error, cause)| self.calls.note_departure(error, cause));
            }
        }
        self.run_errands(now, system);
        if let Stage::Leaving(until) = self.stage
            && (now >= until || self.controllers.closing.is_empty())
        {
            self.stage = Stage::Gone;
        }
        joined
    }

    pub fn next_tick(&self) -> Option<Duration> {
        self.inquiry.or(match &self.stage {
            Stage::Discovering(discovery) => Some(discovery.next_tick()),
            Stage::Forming(forming) => forming.next_tick().or(Some(self.config.deadline)),
            Stage::Embedding(embedding) => embedding.next_tick().or(Some(self.config.deadline)),
            Stage::Leaving(until) => Some(*until),
            Stage::Member { .. } | Stage::Failed | Stage::Gone => None,
        })
    }

    /// Whether it only waits for others, so that its owner may drop it.
    pub fn has_left(&self) -> bool {
        matches!(self.stage, Stage::Leaving(_) | Stage::Gone)
    }

    /// Whether it has nothing more to do. The rank's own share is needed until then.
    pub fn is_gone(&self) -> bool {
        matches!(self.stage, Stage::Gone)
    }

    fn join(&mut self, now: Duration, system: &mut dyn System) -> Result<Option<Joined>, Error> {
        let Self { config, controllers, stage, .. } = self;
        let agreement = loop {
            match stage {
                Stage::Discovering(discovery) => {
                    let Some(found) = discovery.poll(&config.names, now, system)? else {
                        return Ok(None);
                    };
                    if config.wants_tofino_format || found.iter().all(|it| it.1.is_none()) {
                        *stage = Stage::Member { daemons: 0, serves_share: false };
                        return Ok(Some(Joined::Stock(found[0])));
                    }
                    config.namelessness.clone().map_or(Ok(()), Err)?;
                    let found = if config.claim.roce { &found[..1] } else { &found };
                    *stage = Stage::Forming(Forming::claim(config, found, controllers, system)?);
                }
                Stage::Forming(forming) => {
                    let Some(formed) = forming.poll(config, controllers, now, system)? else {
                        return config.wait(forming.next_tick(), now);
                    };
                    let agreement = Agreement::new(config, &controllers.joined, &formed);
                    if !config.claim.embed {
                        break agreement;
                    }
                    let first = &controllers.joined[0];
                    let embedding =
                        Embedding::start(config, agreement, &formed, first, now, system)?;
                    *stage = Stage::Embedding(Box::new(embedding));
                }
                Stage::Embedding(embedding) => {
                    match embedding.poll(&controllers.joined[0], now, system)? {
                        Some(agreement) => break agreement,
                        None => return config.wait(embedding.next_tick(), now),
                    }
                }
                _ => return Ok(None),
            }
        };
        let daemons = agreement.shares.iter().filter(|share| !share.is_embedded()).count();
        *stage =
            Stage::Member { daemons, serves_share: config.claim.embed && agreement.place == 0 };
        Ok(Some(Joined::Named(agreement)))
    }

    fn is_joining(&self) -> bool {
        matches!(self.stage, Stage::Discovering(_) | Stage::Forming(_) | Stage::Embedding(_))
    }

    fn fail(&mut self, error: Error) {
        if self.is_joining() {
            self.stage = Stage::Failed;
        }
        self.calls.end(error);
    }

    /// A daemon may restart, and rank 0 may still have had the meeting point of its last job open.
    fn lose_controller(&mut self, error: Error, now: Duration, system: &mut dyn System) {
        let may_return = match error {
            Error::SwitchStopped { .. } | Error::Unreachable { .. } => true,
            Error::RankLeft { .. } => self.config.is_rendezvous && !self.config.claim.is_introduced,
            _ => false,
        };
        let (again, deadline) = (now + REJOIN_PAUSE, self.config.deadline);
        if !(self.is_joining() && may_return && again < deadline) {
            return self.fail(error);
        }
        if self.config.is_rendezvous {
            tracing::info!("joining again, since rank 0 has closed its meeting point");
        } else {
            tracing::warn!("joining again, since {error}");
        }
        self.controllers.leave(|_| true, Some(&error), false, system);
        system.start_over();
        self.stage = Stage::Discovering(self.config.discovery(again));
    }

    fn run_errands(&mut self, now: Duration, system: &mut dyn System) {
        let Errands { complaint, has_new_split, needs_diagnosis, farewell } =
            self.calls.take_errands();
        let farewell = farewell.filter(|_| !self.has_left());
        let Self { config, controllers, calls, .. } = self;
        if let Some(Account { waited, text: account }) = complaint {
            let milliseconds = waited.as_millis().try_into().unwrap_or(u32::MAX);
            let step = Step::Unanswered(Unanswered { milliseconds, account });
            controllers.daemons().for_each(|daemon| system.send(daemon.stream, step.clone()));
        }
        if let Stage::Member { daemons, .. } = self.stage
            && has_new_split
            && config.claim.rank == 0
        {
            let fractions =
                calls.fractions().into_iter().take(daemons).chain(std::iter::repeat(0.0));
            for (daemon, fraction) in controllers.daemons().zip(fractions) {
                system.send(daemon.stream, Step::Portion(Portion { fraction }));
            }
        }
        if needs_diagnosis {
            let until = *self.inquiry.get_or_insert_with(|| {
                controllers.daemons().for_each(|daemon| daemon.inquire(system));
                now + INQUIRY_TIMEOUT
            });
            if now >= until || controllers.daemons().all(|daemon| daemon.heard.report.is_some()) {
                // The calls then wake it again, to leave.
                calls.explain(&controllers.diagnosis());
                self.inquiry = None;
            }
        } else {
            self.inquiry = None;
        }
        if let Some(outcome) = farewell {
            // The other ranks may still lack results that only this rank's share has.
            let lingers =
                outcome.is_ok() && matches!(self.stage, Stage::Member { serves_share: true, .. });
            controllers.leave(|_| true, outcome.as_ref().err(), lingers, system);
            let call_timeout = calls.timeout().unwrap_or(config.call_timeout);
            let patience = if lingers { call_timeout } else { LEAVE_TIMEOUT };
            self.stage = Stage::Leaving(now + patience);
        }
    }
}
