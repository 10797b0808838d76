//! A rank's part in choosing the job's shares: it says which it can use, and follows rank 0's orders.
//!
//! An *epoch* is the time for which the job has one set of shares and one count of threads. Between
//! two, all threads halt and give their gaps, and the next begins by redoing the union of those.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use swml_proto::{Formed, Halt, Order, Plan, Standing, Way};
use swml_wire::native;

use super::{
    Agreement, Config, Destination, Route, System,
    controller::{Controller, another_job},
    controllers::Controllers,
    coordinator::{Coordinator, View},
    embedding::Embedding,
    regrouping::Participant,
};
use crate::{Calls, Doubt, Error};

pub(super) struct Epochs {
    /// The current epoch's. It has no shares until the first plan.
    pub agreement: Arc<Agreement>,
    pub embedding: Embedding,
    /// The payload of the plans, which has room for the marks too.
    payload: Option<u32>,
    /// What the threads doubt, and since when.
    pub doubts: Vec<(Doubt, Duration)>,
    halted_for: u64,
    pub halt: Option<Halt>,
    pub participant: Participant,
    pub lacks_slots: bool,
    pub lacks_tracks: bool,
    standing: Standing,
    /// The shares that the next plan may name, even if this rank has lost them by then.
    listed: BTreeMap<u64, Destination>,
    /// Whether a rank has left.
    pub is_ending: bool,
}

impl Epochs {
    pub fn start(
        config: &Config,
        formed: &Formed,
        home: Route,
        controllers: &Controllers,
        system: &mut dyn System,
    ) -> Result<Self, Error> {
        let agreed = controllers
            .statement
            .met
            .as_ref()
            .and_then(|met| met.agreed)
            .ok_or_else(another_job)?;
        let agreement = Arc::new(Agreement::new(config, &agreed, formed));
        let embedding = match config.claim.embed {
            true => Embedding::start(
                config,
                &agreement,
                (&formed.hosts, agreed.secret),
                home,
                controllers,
                system,
            )?,
            false => Embedding::default(),
        };
        let (payload, doubts, halted_for, halt, standing, listed, is_ending) = Default::default();
        Ok(Self {
            agreement,
            embedding,
            payload,
            doubts,
            halted_for,
            halt,
            participant: Participant::default(),
            lacks_slots: false,
            lacks_tracks: false,
            standing,
            listed,
            is_ending,
        })
    }

    pub fn has_plan(&self) -> bool {
        self.payload.is_some()
    }

    pub fn is_halted(&self) -> bool {
        self.halted_for > self.agreement.epoch
    }

    /// One host has nothing to gain from the network.
    pub fn is_one_host(&self) -> bool {
        self.agreement.leaders.len() == 1
    }

    /// The job's payload once that is settled, or else 0. RoCE's never has to fit another path.
    pub fn needed_payload(&self) -> usize {
        let payload = self.payload.filter(|_| self.agreement.tofino.is_none());
        payload.map_or(0, |payload| payload as usize)
    }

    pub fn doubts(&self, id: u64) -> bool {
        self.doubts.iter().any(|(doubt, _)| doubt.share == id)
    }

    /// Whether a controller is likely to be there, and to know of all ranks.
    pub fn trusts(&self, controller: &Controller) -> bool {
        let has_share = controller.promising_key().is_some_and(|key| !self.doubts(key));
        has_share || (controller.reach.is_none() && !controller.is_draining())
    }

    /// The threads' doubts have changed. A daemon's answer over TCP helps to name the cause.
    pub fn note_doubts(
        &mut self,
        doubts: Vec<Doubt>,
        controllers: &mut Controllers,
        now: Duration,
        system: &mut dyn System,
    ) {
        let is_new = |id| doubts.iter().any(|it| it.share == id) && !self.doubts(id);
        controllers
            .all
            .iter_mut()
            .filter(|it| it.key.is_some_and(is_new))
            .for_each(|it| it.inquire(system));
        let since = |doubt: &Doubt| {
            self.doubts.iter().find(|it| it.0.share == doubt.share).map_or(now, |it| it.1)
        };
        self.doubts = doubts.iter().map(|doubt| (*doubt, since(doubt))).collect();
    }

    /// Obeys `order`, and states this rank's standing. Rank 0 also gives the orders.
    pub fn poll(
        &mut self,
        (rank, mut coordinator): (u32, Option<&mut Coordinator>),
        order: &mut Order,
        controllers: &mut Controllers,
        calls: &Calls,
        now: Duration,
        system: &mut dyn System,
    ) -> Result<(), Error> {
        loop {
            let (had_plan, threads) = (self.has_plan(), self.agreement.threads);
            self.obey(order, controllers, calls, now)?;
            // The threads must be started before anything else can happen to them.
            let has_new_threads = self.has_plan() != had_plan || self.agreement.threads != threads;
            if has_new_threads || (!had_plan && self.embedding.is_unsettled()) {
                return Ok(());
            }
            let job = (&*self.agreement, &self.embedding);
            self.participant.follow(order.regrouping, job, calls, system);
            self.participant.poll(order.regrouping, calls, now);
            let usable = self.state(rank, order.serial, controllers);
            let Some(coordinator) = &mut coordinator else { return Ok(()) };
            controllers.statement.standing.take().into_iter().for_each(|own| coordinator.hear(own));
            let draining = controllers.all.iter().filter(|it| it.is_draining());
            let view = View {
                usable: &usable,
                agreement: &self.agreement,
                draining: draining.filter_map(|it| it.key).collect(),
                daemons: controllers.daemons().map(|it| it.description.instance).collect(),
                is_ending: self.is_ending,
                may_move: self.agreement.tofino.is_none(),
            };
            if !coordinator.poll(view, now) {
                return Ok(());
            }
            order.clone_from(controllers.statement.order.insert(coordinator.order.clone()));
        }
    }

    fn obey(
        &mut self,
        order: &Order,
        controllers: &mut Controllers,
        calls: &Calls,
        now: Duration,
    ) -> Result<(), Error> {
        let is_new = |plan: &&Plan| !self.has_plan() || plan.epoch > self.agreement.epoch;
        if let Some(plan) = order.plan.as_ref().filter(is_new) {
            let needs_threads = !self.has_plan() || plan.threads as usize != self.agreement.threads;
            self.agreement = Arc::new(self.agreement_for(plan).ok_or_else(another_job)?);
            (self.payload, self.halt) = (Some(plan.payload), None);
            self.listed.clear();
            calls.agree(self.agreement.clone());
            if needs_threads {
                return Ok(());
            }
        }
        if self.has_plan() && order.epoch > self.halted_for {
            self.halted_for = order.epoch;
            calls.halt(order.epoch);
            // The threads cannot tell any longer whether a share is back, so probes take over.
            let daemons = controllers.all.iter_mut().filter_map(|it| it.key.zip(it.reach.as_mut()));
            let is_doubted = |id| self.doubts.iter().any(|(doubt, _)| doubt.share == id);
            daemons
                .chain(self.embedding.reaches())
                .filter(|it| is_doubted(it.0))
                .for_each(|(_, it)| it.doubt(now));
        }
        Ok(())
    }

    fn agreement_for(&self, plan: &Plan) -> Option<Agreement> {
        let shares: Vec<_> =
            plan.shares.iter().map(|id| self.listed.get(id).cloned()).collect::<Option<_>>()?;
        let most = self.agreement.terms.payload as usize;
        let payload = (plan.payload as usize).clamp(native::MIN_PAYLOAD, most);
        let payload = if self.embedding.is_in_parts {
            native::payload_beside_marks(payload)
        } else {
            payload
        };
        let threads = plan.threads as usize;
        let is_whole = !shares.is_empty() && (plan.epoch == 0 || plan.gaps.len() == threads);
        let has_threads =
            threads == self.agreement.threads || self.participant.recruits == Some(threads);
        let Plan { epoch, first_round, gaps, speeds, has_all_slots, has_tracks, .. } = plan.clone();
        let before = Agreement::clone(&self.agreement);
        let next = Agreement {
            epoch,
            first_round,
            gaps,
            speeds,
            shares,
            payload,
            has_all_slots,
            has_tracks,
            ..before
        };
        next.with_threads(threads).filter(|_| is_whole && has_threads)
    }

    /// Brings the statement's standing up to date, and returns the shares that it lists.
    fn state(&mut self, rank: u32, heard: u64, controllers: &mut Controllers) -> Vec<Destination> {
        let daemons = || controllers.all.iter().filter(|_| !self.is_one_host());
        let all =
            daemons().filter_map(|it| it.share(&self.agreement)).chain(self.embedding.usable());
        let most = self.agreement.terms.payload;
        let fits = |(share, payload): &(Destination, u32)| {
            Some(*payload) >= self.payload && !self.doubts(share.id)
        };
        let (usable, ways): (Vec<_>, _) = all
            .filter(fits)
            .map(|(share @ Destination { id, .. }, payload)| {
                (share, Way { id, payload: payload.min(most) })
            })
            .unzip();
        let pending =
            daemons().filter(|it| it.formed.is_none()).filter_map(Controller::promising_key);
        let pending = pending.filter(|_| !self.has_plan()).collect();
        let standing = Standing {
            rank,
            serial: self.standing.serial,
            heard,
            ways,
            pending,
            halt: self.halt.clone(),
            is_busy: self.participant.is_busy,
            pause: self.participant.pause,
            lacks_slots: self.lacks_slots,
            lacks_tracks: self.lacks_tracks,
        };
        if standing != self.standing || standing.serial == 0 {
            self.listed.extend(usable.iter().map(|share| (share.id, share.clone())));
            self.standing = Standing { serial: standing.serial + 1, ..standing };
            controllers.statement.standing = Some(self.standing.clone());
        }
        usable
    }
}
