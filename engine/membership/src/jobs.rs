//! The table of named jobs: which job a claim is for, and when a job ends.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use swml_limits::{
    MAX_CONTROLLER_PORTS, MAX_GUESTS, MAX_JOB_NAME_LEN, MAX_JOBS, MAX_NAMED_JOBS, MAX_RANKS,
    Refusal, RefusalKind, check_job_name, check_native_version, check_rank, refusal, require,
};
use swml_proto::{
    Claim, Ended, JobNews, Met, Offer, Over, Portion, Report, Unanswered, Withdrawn,
    job_news::News, join_step::Step,
};
use swml_switch::{Change, JobId, JobSpec, Layout, Nanos, job_key, job_partition};
use swml_wire::{MAX_MTU, MAX_WORKERS, Transport, native};
use tokio::sync::mpsc;

use crate::{
    Event, Loss, Member, NamedJob, Silence, Switch,
    departures::{LAST_LEFT, one_line},
    job::Told,
    terms,
};

pub const TICK_EVERY: Duration = Duration::from_millis(100);
/// Hosts that were switched off never come back, so their job's slots are kept this long at most.
const MAX_TIMEOUT_SECONDS: u32 = 3600;

/// Stands for one `Join` call. It is void once the rank has another, or its job has ended.
#[derive(Clone, Copy, Debug)]
pub struct Ticket {
    pub job: JobId,
    pub rank: u16,
    serial: u64,
}

pub struct NamedJobs {
    jobs: BTreeMap<JobId, NamedJob>,
    random: Box<dyn FnMut() -> u64 + Send>,
    claims: u64,
    /// Jobs take the ids in turn, so that an id and its RoCE partition keys rest for long.
    launches: u64,
    /// Why it takes no new job, once it drains.
    draining: Option<String>,
}

impl NamedJobs {
    /// Keys come from `random`. One job's key must tell nothing of another's.
    pub fn new(mut random: impl FnMut() -> u64 + Send + 'static) -> Self {
        let (launches, random) = (random() >> 32, Box::new(random));
        Self { jobs: BTreeMap::new(), claims: 0, launches, random, draining: None }
    }

    /// The jobs that have a place on the cores.
    pub fn iter(&self) -> impl Iterator<Item = &NamedJob> {
        self.jobs.values().filter(|job| !job.is_guest())
    }

    /// Gives a rank its place in its job, and returns the channel of its news.
    pub fn claim(
        &mut self,
        port: u16,
        claim: &Claim,
        peer: SocketAddr,
        now: Nanos,
        switch: &mut impl Switch,
    ) -> Result<(Ticket, mpsc::Receiver<JobNews>), Refusal> {
        check_native_version(claim.native_version, native::VERSION)?;
        check_job_name(&claim.name)?;
        require!(claim.launch.len() <= MAX_JOB_NAME_LEN, Invalid, "the launch's name is too long");
        check_claimed_rank(claim)?;
        let rank = claim.rank as u16;
        require!(
            claim.met.as_ref().is_none_or(|met| lists(
                met,
                claim.num_workers as usize,
                rank,
                claim.nonce
            )),
            Invalid,
            "the claim is for a job that lacks this rank"
        );
        let id = match self.find(port, claim) {
            Some(job) => check_agreement(job, claim).map(|()| job.id)?,
            None => self.start(port, claim, now, switch)?,
        };
        let job = self.jobs.get_mut(&id).expect("it has just been found or made");
        if let (None, Some(met)) = (&job.told.met, &claim.met) {
            job.meet(met.clone(), switch);
        }
        let first = job.members[usize::from(rank)].as_ref();
        if let Some(first) = first.filter(|first| first.nonce != claim.nonce) {
            let why = format!(
                "rank {rank} of job {:?} was claimed twice, from {} and from {peer}: give each \
                 worker its own rank, and each job that starts at the same time its own name",
                job.name, first.peer
            );
            self.end(id, &why, switch);
            return Err(refusal!(Taken, "{why}"));
        }
        self.claims += 1;
        let news = job.admit(claim, peer, self.claims, switch);
        Ok((Ticket { job: id, rank, serial: self.claims }, news))
    }

    /// The ranks may have met elsewhere, and only some of them may know that yet.
    fn find(&self, port: u16, claim: &Claim) -> Option<&NamedJob> {
        let named =
            || self.jobs.values().filter(|job| (job.port, &job.name) == (port, &claim.name));
        let has_rank = |met: &Met| met.nonces.get(claim.rank as usize) == Some(&claim.nonce);
        let has_any_of = |job: &NamedJob, met: &Met| {
            let mut pairs = job.members.iter().zip(&met.nonces);
            pairs.any(|(member, &nonce)| member.as_ref().is_some_and(|it| it.nonce == nonce))
        };
        let is_sought = |job: &&NamedJob| match &claim.met {
            Some(met) => has_any_of(job, met),
            None => job.launch == claim.launch,
        };
        let met = named().find(|job| job.told.met.as_ref().is_some_and(has_rank));
        met.or_else(|| named().filter(|job| job.told.met.is_none()).find(is_sought))
    }

    /// Makes a job that has no slots yet, but whose key already gets probes echoed.
    fn start(
        &mut self,
        port: u16,
        claim: &Claim,
        now: Nanos,
        switch: &mut impl Switch,
    ) -> Result<JobId, Refusal> {
        // Its ranks try again, as they do while the daemon is down.
        self.draining.as_ref().map_or(Ok(()), |why| Err(refusal!(Full, "{why}")))?;
        let full = refusal!(
            Full,
            "the daemon has {MAX_NAMED_JOBS} named jobs, which is its limit: wait for one to end, \
             or see them with `swml show jobs`"
        );
        let mut guests = (MAX_JOBS as JobId..).take(if claim.roce { 0 } else { MAX_GUESTS });
        let id = self.free_id(switch).or_else(|| guests.find(|id| !self.jobs.contains_key(id)));
        let (id, senders) =
            (id.ok_or(full.clone())?, (claim.num_workers as usize).min(MAX_WORKERS));
        let key = job_key(id, (self.random)());
        let mut job = NamedJob {
            id,
            port,
            name: claim.name.clone(),
            launch: claim.launch.clone(),
            embeds: claim.embed,
            fraction: if claim.met.is_some() { 0.0 } else { 1.0 },
            spec: JobSpec::native(senders as u8, key, Layout::default()),
            started: now,
            members: (0..claim.num_workers).map(|_| None).collect(),
            lost: None,
            is_introduced: claim.is_introduced,
            last_offer: now,
            epoch_began: 0,
            timeout: Nanos::from(claim.timeout_seconds.min(MAX_TIMEOUT_SECONDS)) * 1_000_000_000,
            awaited: (now, String::new()),
            told: Told::default(),
        };
        job.spec.transport = if claim.roce { Transport::Roce } else { Transport::Udp };
        if job.is_guest() {
            job.told.withdrawn = Some(Withdrawn { reason: full.text, is_draining: false });
            if !self.jobs.values().any(NamedJob::is_guest) {
                switch.record(&job, Event::NoPlace);
            }
        } else {
            job.spec.partition = job_partition(id, self.launches / MAX_NAMED_JOBS as u64);
        }
        job.apply(&[Change::Job(id, Some(job.spec.clone()))], switch)?;
        self.jobs.insert(id, job);
        Ok(id)
    }

    /// A job whose ranks are all silent gives way if there is no other place.
    fn free_id(&mut self, switch: &mut impl Switch) -> Option<JobId> {
        if self.iter().count() == MAX_NAMED_JOBS {
            let silent = self.iter().find(|job| !job.has_ranks())?.id;
            self.remove(silent, "its ranks were silent, and another job needed its place", switch);
        }
        loop {
            self.launches += 1;
            let id = (MAX_CONTROLLER_PORTS as u64 + self.launches % MAX_NAMED_JOBS as u64) as JobId;
            if !self.jobs.contains_key(&id) {
                return Some(id);
            }
        }
    }

    /// Takes any step that follows a claim. Only the caller can answer an inquiry, by
    /// [`Self::report`]. `mtu` is the smallest of the switch's ports.
    pub fn step(
        &mut self,
        ticket: Ticket,
        step: Step,
        mtu: usize,
        now: Nanos,
        switch: &mut impl Switch,
    ) {
        let Some(job) = self.job_of(ticket).filter(|it| {
            it.members[usize::from(ticket.rank)].as_ref().is_some_and(Member::is_connected)
        }) else {
            return;
        };
        let (rank, has_met) = (ticket.rank, job.told.met.is_some());
        match step {
            Step::Offer(offer) if !job.has_formed() => {
                take_offer(job, rank, offer, mtu, now, switch)
            }
            Step::Met(met)
                if !has_met && lists(&met, job.members.len(), rank, job.member(rank).nonce) =>
            {
                // Ranks that name their daemons differently wait apart at a meeting point.
                if self.jobs.values().any(|other| other.told.met.as_ref() == Some(&met)) {
                    return self.remove(ticket.job, "its ranks have met elsewhere", switch);
                }
                self.jobs.get_mut(&ticket.job).expect("it has been found").meet(met, switch)
            }
            Step::Leave(leave) => job.take_leave(rank, leave, switch),
            Step::Standing(standing) if has_met => return job.pass_standing(rank, standing),
            Step::Order(order) if has_met && rank == 0 => return job.pass_order(order, now),
            Step::Portion(Portion { fraction }) if (0.0..=1.0).contains(&fraction) => {
                job.fraction = fraction
            }
            Step::Unanswered(Unanswered { milliseconds, account }) => {
                let since = now.saturating_sub(Nanos::from(milliseconds) * 1_000_000);
                let account = one_line(&account);
                job.member(rank).silence = Some(Silence { since, until: now, account });
            }
            _ => {}
        }
        self.review(ticket.job, now, switch);
    }

    pub fn report(&mut self, ticket: Ticket, report: Report) {
        if let Some(job) = self.job_of(ticket) {
            job.member(ticket.rank).mention(&News::Report(report));
        }
    }

    /// A rank's stream has ended, with or without a `Leave` step.
    pub fn lose(&mut self, ticket: Ticket, loss: Loss, now: Nanos, switch: &mut impl Switch) {
        let Some(job) = self.job_of(ticket) else { return };
        let member = job.member(ticket.rank);
        if member.is_connected() || member.departure.is_none() {
            job.lose(ticket.rank, loss, now, switch);
            self.review(ticket.job, now, switch);
        }
    }

    /// Asks all jobs to go on without this daemon, except those that are bound to it.
    pub fn drain(&mut self, why: &str, switch: &mut impl Switch) {
        self.draining = Some(why.into());
        for id in self.ids() {
            let job = self.jobs.get_mut(&id).expect("only this loop removes jobs");
            let is_bound = job.spec.transport == Transport::Roce && job.told.met.is_some();
            match job.has_ranks() {
                _ if is_bound => {}
                true => job.withdraw(why.into(), true),
                false => self.remove(id, why, switch),
            }
        }
    }

    /// Ends a job for all of its ranks, and frees its slots.
    pub fn end(&mut self, id: JobId, why: &str, switch: &mut impl Switch) {
        self.end_with(id, Ended { reason: why.into(), is_over_limit: false }, switch);
    }

    fn end_with(&mut self, id: JobId, ended: Ended, switch: &mut impl Switch) {
        self.jobs
            .get_mut(&id)
            .into_iter()
            .for_each(|job| job.tell_all(&News::Ended(ended.clone())));
        self.remove(id, &ended.reason, switch);
    }

    /// Closes the job's streams. Ranks that have been told nothing else claim again.
    fn remove(&mut self, id: JobId, why: &str, switch: &mut impl Switch) {
        let Some(job) = self.jobs.remove(&id) else { return };
        job.change(Change::Job(id, None), switch);
        for (rank, member) in job.present() {
            job.record(Event::Left { rank, ip: member.spec.ip, why, is_failure: false }, switch);
        }
        job.record(Event::Ended { why }, switch);
    }

    /// Whether time alone could change anything.
    pub fn needs_ticks(&self) -> bool {
        self.jobs.values().any(|job| !job.has_formed() || job.is_guest() || job.needs_attendance())
    }

    pub fn tick(&mut self, now: Nanos, switch: &mut impl Switch) {
        for id in self.ids() {
            let job = self.jobs.get_mut(&id).expect("only this loop removes jobs");
            job.take_attendance(now, switch);
            job.tell_awaited(now);
            self.review(id, now, switch);
        }
        // The ranks of a guest get a place that has come free by claiming again.
        let guest = self.jobs.values().find(|job| job.is_guest() && job.told.order.is_some());
        if let Some(guest) =
            guest.filter(|_| self.iter().count() < MAX_NAMED_JOBS && self.draining.is_none())
        {
            self.remove(guest.id, "a place has come free", switch);
        }
    }

    /// Forms a job that is ready, and removes one that nobody needs.
    fn review(&mut self, id: JobId, now: Nanos, switch: &mut impl Switch) {
        let job = self.jobs.get_mut(&id).expect("the caller has found it");
        if job.is_over() {
            job.tell_all(&News::Over(Over {}));
            self.remove(id, LAST_LEFT, switch);
        } else if !job.has_ranks() {
            let why = job.describe_end();
            // Its packets may still pass, although its streams do not.
            let is_heard = || switch.last_heard(job).is_some_and(|time| now < time + job.timeout);
            match job.expiry() {
                None => self.remove(id, why, switch),
                Some(expiry) if now >= expiry && !is_heard() => {
                    self.remove(id, "its ranks stayed silent", switch)
                }
                Some(_) => {}
            }
        } else if let Err(Refusal { kind, text }) = job.advance(now, switch) {
            let is_over_limit = kind == RefusalKind::OverLimit;
            self.end_with(id, Ended { reason: text, is_over_limit }, switch);
        }
    }

    fn ids(&self) -> Vec<JobId> {
        self.jobs.keys().copied().collect()
    }

    fn job_of(&mut self, Ticket { job, rank, serial }: Ticket) -> Option<&mut NamedJob> {
        let holds = |job: &&mut NamedJob| {
            let member = job.members.get(usize::from(rank)).and_then(Option::as_ref);
            member.is_some_and(|member| member.serial == serial)
        };
        self.jobs.get_mut(&job).filter(holds)
    }
}

/// A rank whose offer cannot stand is sent away, unless its job may be running elsewhere.
fn take_offer(
    job: &mut NamedJob,
    rank: u16,
    mut offer: Offer,
    mtu: usize,
    now: Nanos,
    switch: &mut impl Switch,
) {
    offer.embedding.take_if(|_| !job.embeds);
    match terms::check(&offer, job.spec.transport, if job.is_guest() { MAX_MTU } else { mtu }) {
        Ok(()) => (job.member(rank).offer, job.last_offer) = (Some(offer), now),
        Err(Refusal { text, .. }) if job.told.met.is_some() => job.withdraw(text, false),
        Err(Refusal { text, .. }) => {
            job.member(rank)
                .tell(&News::Ended(Ended { reason: text.clone(), is_over_limit: false }));
            job.free_place(rank, &format!("it failed: {text}"), true, switch);
        }
    }
}

/// Whether `met` is of a job with this many ranks, in which the process with `nonce` is `rank`.
fn lists(met: &Met, ranks: usize, rank: u16, nonce: u64) -> bool {
    met.nonces.len() == ranks && met.nonces[usize::from(rank)] == nonce
}

fn check_claimed_rank(
    &Claim { rank, num_workers, embed, roce, .. }: &Claim,
) -> Result<(), Refusal> {
    if !embed {
        return check_rank(rank, num_workers).map(drop);
    }
    require!(!roce, Invalid, "only a job over UDP can embed shares");
    require!(
        rank < num_workers && num_workers as usize <= MAX_RANKS,
        OverLimit,
        "there is no rank {rank} of {num_workers}: ranks count from 0, and a job has up to {MAX_RANKS}"
    );
    Ok(())
}

fn check_agreement(job: &NamedJob, claim: &Claim) -> Result<(), Refusal> {
    let describe = |workers, is_roce, embeds| {
        let transport = if is_roce { "RoCE" } else { "UDP" };
        format!(
            "{workers} workers over {transport}{}",
            if embeds { " with embedded shares" } else { "" }
        )
    };
    let ours = describe(job.members.len(), job.spec.transport == Transport::Roce, job.embeds);
    let theirs = describe(claim.num_workers as usize, claim.roce, claim.embed);
    require!(
        ours == theirs,
        Invalid,
        "job {:?} is forming with {ours}, and this rank has {theirs}: make all ranks alike, or \
         give this job another name",
        job.name
    );
    Ok(())
}
