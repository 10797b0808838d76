//! A rank's life in its job, from looking for the controllers until they know that it has left.
//!
//! ```text
//! Joining ──► Starting ──► Member ──► Lingering ──► Leaving ──► Gone
//!          it has      it has the   it has       all have
//!          formed      first plan   finished
//! ```
//!
//! Controllers may come and go in every stage, since they only introduce the ranks and pass their
//! messages on. The job's [`epochs`] and rank 0's [`coordinator`] choose its shares.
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
mod joining;
mod leaving;
mod name;
mod path_search;
mod probation;
mod probing;
mod reach;
mod system;
mod warnings;

use std::{sync::Arc, time::Duration};

pub use agreement::{Agreement, Destination, EMBEDDED_JOB, Server};
pub use config::Config;
use controller::Controller;
use controllers::Controllers;
use coordinator::Coordinator;
use discovery::Wants;
pub use discovery::{Found, QUIET_FOR};
use epochs::Epochs;
use joining::{Joining, Outcome};
use leaving::{Departures, Lingering};
pub use name::Name;
use swml_proto::{Cause, Ended, Order, job_news::News};
use swml_wire::{MAX_MTU, native};
pub use system::{Event, Miss, MissKind, Path, Paths, Route, Stream, System};
use warnings::Warnings;

use crate::{Calls, Error, printable};

/// How joining has ended well.
#[derive(Debug)]
pub enum Joined {
    /// The owner must start the threads with this first agreement. They get later ones from the calls.
    Named(Arc<Agreement>),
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
    warnings: Warnings,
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
            warnings: Warnings::default(),
            awaited: String::new(),
            inquiry: None,
            polled_at: now,
            config,
        }
    }

    pub fn handle(&mut self, event: Event, now: Duration, system: &mut dyn System) {
        let Self { config, controllers, epochs, stage, .. } = self;
        let mut outcome = Ok(());
        match event {
            Event::News(stream, news) => outcome = self.hear(stream, news, system),
            Event::Closed(stream, miss) => controllers.note_closed(stream, miss, now, system),
            Event::Host(host) => {
                if let Stage::Joining(joining) = stage {
                    joining.host = Some(host);
                }
            }
            Event::Echo(path, datagram) => {
                let daemons = controllers.all.iter_mut().filter_map(|it| it.reach.as_mut());
                let embedded =
                    epochs.iter_mut().flat_map(|it| it.embedding.reaches().map(|it| it.1));
                daemons.chain(embedded).for_each(|reach| reach.handle(path, &datagram));
            }
            Event::Resolved(..) | Event::Described(..) => {
                if let Event::Described(address, Err(Miss { kind: MissKind::Stopped, .. })) = event
                {
                    outcome = controllers.note_stopped(config, address, system);
                }
                controllers.discovery.handle(event, now);
            }
        }
        outcome.unwrap_or_else(|error| self.fail(error));
    }

    /// The end of the job is an error.
    fn hear(&mut self, stream: Stream, news: News, system: &mut dyn System) -> Result<(), Error> {
        let Some(controller) = self.controllers.of_stream(stream) else { return Ok(()) };
        let address = controller.address;
        match news {
            // The Tofino's format cannot move to other slots.
            News::Admitted(new)
                if self.config.claim.roce
                    && self.epochs.is_some()
                    && controller.key != Some(new.key) =>
            {
                return Err(Error::SwitchStopped { address });
            }
            News::Admitted(admitted) => controller.note_admitted(admitted, system.paths()),
            News::Withdrawn(withdrawn) => controller.note_withdrawn(withdrawn, system.paths()),
            News::Met(met) => {
                controller.note_met();
                joining::note_met(&self.config, &mut self.controllers, met)?;
            }
            News::Formed(formed) => controller.note_formed(formed, self.config.claim.embed)?,
            News::Standing(standing) => {
                self.coordinator.iter_mut().for_each(|it| it.hear(standing.clone()))
            }
            News::Order(order) if order.serial > self.order.serial => self.order = order,
            News::Report(report) => controller.report = Some(report),
            News::Absent(absent) => controller.absent = absent.ranks,
            News::Left(left) if left.rank != self.config.claim.rank => self.departures.hear(&left),
            News::Over(_) => self.is_over = true,
            News::Awaited(awaited) if awaited.text != self.awaited && self.epochs.is_none() => {
                let job = &self.config.claim.name;
                tracing::info!("job {job:?} at {address} waits for {}", printable(&awaited.text));
                self.awaited = awaited.text;
            }
            News::Order(_) | News::Left(_) | News::Awaited(_) => {}
            News::Ended(Ended { reason, is_over_limit }) => {
                let reason = format!("{} (at {address})", printable(&reason));
                self.is_over = true;
                return Err(match is_over_limit {
                    true => Error::OverLimit(reason),
                    false => Error::JobEnded(format!("the daemon has ended the job: {reason}")),
                });
            }
        }
        Ok(())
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
        let others = [self.inquiry, self.controllers.next_tick(), self.warnings.next_tick()];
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
                    joining::note_meeting_point(
                        formed.hosts.first().and_then(|it| it.location),
                        controllers,
                    );
                    self.epochs = Some(Epochs::start(config, &formed, home, controllers, system)?);
                    self.stage = Stage::Starting;
                }
                None => {}
            }
        }
        if matches!(self.stage, Stage::Outside | Stage::Leaving(_) | Stage::Gone) {
            return Ok(None);
        }
        self.follow_epochs(now, system)?;
        self.prepare_offers(system);
        self.move_away(now, system);
        let wants = self.wants(now);
        self.controllers.discovery.poll(wants, now, system);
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

    fn follow_epochs(&mut self, now: Duration, system: &mut dyn System) -> Result<(), Error> {
        let Self { config, calls, controllers, epochs: Some(epochs), order, coordinator, .. } =
            self
        else {
            return Ok(());
        };
        let deadline = if epochs.has_plan() { Duration::MAX } else { config.deadline };
        controllers.claim_found(config, now, system)?;
        controllers.poll(epochs.needed_mtu(), deadline, now, system);
        epochs.embedding.poll(epochs.needed_mtu(), deadline, now, system.paths());
        epochs.is_ending =
            self.departures.first().is_some() || controllers.statement.leave.is_some();
        let before = epochs.agreement.clone();
        epochs.poll((config.claim.rank, coordinator.as_mut()), order, controllers, calls, now)?;
        if !Arc::ptr_eq(&before, &epochs.agreement) {
            self.warnings.note_plan(&before, epochs, controllers);
        }
        Ok(())
    }

    /// A controller that comes after the proposal gets an offer that fits the job's packets.
    fn prepare_offers(&mut self, system: &mut dyn System) {
        let Some(terms) = self.controllers.statement.proposal.and_then(|it| it.terms) else {
            return;
        };
        let most = if self.config.claim.roce {
            MAX_MTU
        } else {
            terms.payload as usize + native::OVERHEAD
        };
        self.controllers.all.iter_mut().for_each(|it| _ = it.prepare_offer(most, system.paths()));
    }

    /// Leaves the daemons that drain once the job does not need them, and all if it is on one host.
    fn move_away(&mut self, now: Duration, system: &mut dyn System) {
        let (has_met, is_local) = (self.controllers.statement.met.is_some(), self.is_local());
        let running = self.epochs.as_ref().filter(|epochs| epochs.has_plan());
        let is_needed = |it: &Controller| match running {
            Some(epochs) => it.key.is_some_and(|key| epochs.agreement.share(key).is_some()),
            None => has_met,
        };
        let is_spare =
            |it: &Controller| it.is_daemon() && (is_local || (it.is_draining() && !is_needed(it)));
        self.controllers.move_from(is_spare, now, system);
    }

    /// Whether the job is on one host, and has its meeting point in place of any daemon.
    fn is_local(&self) -> bool {
        self.epochs.as_ref().is_some_and(|epochs| epochs.has_plan() && epochs.is_one_host())
            && self.controllers.meeting_point().is_some_and(|it| it.formed.is_some())
    }

    fn wants(&self, now: Duration) -> Wants {
        let controllers = &self.controllers;
        if let (Stage::Joining(joining), None) = (&self.stage, &controllers.statement.met) {
            return joining.wants(&self.config, controllers, now);
        }
        let lacks =
            |instance: &u64| controllers.daemons().all(|it| it.description.instance != *instance);
        let is_eager = self.config.claim.rank == 0
            || self.order.daemons.iter().any(lacks)
            || !controllers.troubles().is_empty()
            || self.epochs.as_ref().is_some_and(|epochs| !epochs.doubts.is_empty());
        let has_meeting_point = controllers
            .statement
            .met
            .iter()
            .any(|it| it.agreed.is_some_and(|it| it.meeting_point.is_some()));
        let rendezvous = has_meeting_point && controllers.meeting_point().is_none();
        Wants { daemons: !self.is_local(), rendezvous, is_eager }
    }

    /// Why a rank that is joining must give up, if it must.
    fn obstacle(&self, now: Duration) -> Option<Error> {
        let Self { config, controllers, epochs, order, .. } = self;
        let blocked = epochs.as_ref().and_then(|epochs| epochs.embedding.trouble());
        let troubles = || controllers.troubles().into_iter().map(|(_, miss)| miss);
        if order.is_stranded && !controllers.discovery.has_daemons() {
            let general =
                "no host's share is reached by all others: let UDP pass between the hosts";
            return Some(blocked.unwrap_or(Error::PathBlocked(general.into())));
        } else if let Some(miss) = troubles().next()
            && order.is_stranded
            && !troubles().any(|miss| miss.may_pass())
        {
            return Some(miss.error);
        }
        // A path that is being probed gets to say what blocks it.
        let is_probing = controllers.open().any(|it| it.reach.is_some() && it.is_unsettled())
            || epochs.as_ref().is_some_and(|epochs| epochs.embedding.is_unsettled());
        self.departures.obstacle().or_else(|| {
            let is_cut_off = order.is_stranded || controllers.open().next().is_none();
            let trouble = troubles().map(|miss| miss.error).chain(blocked);
            let (workers, waited, diagnosis) = (config.ranks(), config.timeout, String::new());
            let missing = Error::RanksMissing { workers, waited, diagnosis };
            let error = trouble.filter(|_| is_cut_off).chain([missing]).next();
            error.filter(|_| now >= config.deadline && !is_probing)
        })
    }

    /// Tells the calls and the user what has become of the other ranks and of the network.
    fn watch(&mut self, now: Duration) {
        let Self { config, calls, controllers, epochs: Some(epochs), order, warnings, .. } = self
        else {
            return;
        };
        for left in self.departures.take_new() {
            calls.note_departure(leaving::error_of(left), left.cause(), left.calls);
        }
        let is_cut_off = !controllers.open().any(|it| epochs.trusts(it));
        // A daemon that drains still serves a job that has nowhere to go.
        let is_served = |id| controllers.open().any(|it| it.key == Some(id) && it.is_draining());
        let is_served =
            epochs.agreement.shares.iter().all(|it| is_served(it.id)) && epochs.doubts.is_empty();
        let is_stranded = (order.is_stranded && !is_served)
            || (controllers.open().next().is_none() && epochs.embedding.all().next().is_none());
        let is_waiting = !epochs.doubts.is_empty()
            || epochs.is_halted()
            || matches!(self.stage, Stage::Lingering(_));
        let absent = controllers.absent(|it| epochs.trusts(it));
        let has_outage = is_stranded || absent.is_some() || (is_cut_off && is_waiting);
        let patience = config.patience(calls.timeout().unwrap_or(config.call_timeout));
        calls.set_outage(has_outage.then_some(config.outage_timeout));
        if let Stage::Lingering(lingering) = &mut self.stage {
            lingering.update(self.departures.has_failure(), has_outage.then_some(patience), now);
        }
        // What goes wrong once the job is over is of no interest.
        if !(self.is_over || self.departures.has_failure()) {
            if epochs.agreement.tofino.is_none() {
                warnings.poll(epochs, controllers, now);
            }
            if !controllers.all.iter().any(Controller::is_unsettled) {
                warnings.note_outage(is_stranded, absent, patience);
            }
        }
    }

    fn fail(&mut self, error: Error) {
        if matches!(self.stage, Stage::Joining(_) | Stage::Starting) {
            self.stage = Stage::Outside;
        }
        self.calls.end(error);
    }
}
