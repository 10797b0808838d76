//! The table of named jobs, and every change to it.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use swml_limits::{
    MAX_CONTROLLER_PORTS, MAX_JOB_NAME_LEN, MAX_NAMED_JOBS, MAX_RANKS, Refusal, RefusalKind,
    check_job_name, check_native_version, check_rank, refusal, require,
};
use swml_proto::{
    Admitted, Awaited, Cause, Claim, Ended, Formed, JobNews, Leave, Left, Offer, Portion, Report,
    Unanswered, job_news::News, join_step::Step,
};
use swml_switch::{Change, JobId, JobSpec, Layout, MemberSpec, Nanos, job_key, job_partition};
use swml_wire::{MAX_WORKERS, MacAddr, Transport, native};
use tokio::sync::mpsc;

use crate::{Event, Member, NamedJob, Silence, Switch, hosts, job::NEWS_CAPACITY, terms};

/// Two launches with one name may start together, and the first ranks to arrive would be a
/// mixture of both. So a job forms only after this time, in which a second claim can fail it.
pub const SETTLE_TIME: Duration = Duration::from_millis(100);
/// Why a rank is gone that has not said so.
pub const BROKEN_STREAM: &str = "its process has ended, or its host is unreachable";
const AWAITED_EVERY: Nanos = 1_000_000_000;
/// A rank's own account of why it left is cut to this many characters.
const MAX_ERROR_LEN: usize = 1000;

/// Stands for one `Join` call. It is void once that rank has left, or its job has ended.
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
}

impl NamedJobs {
    /// Keys come from `random`. One job's key must tell nothing of another's.
    pub fn new(mut random: impl FnMut() -> u64 + Send + 'static) -> Self {
        let launches = random() >> 32;
        Self { jobs: BTreeMap::new(), claims: 0, launches, random: Box::new(random) }
    }

    pub fn iter(&self) -> impl Iterator<Item = &NamedJob> {
        self.jobs.values()
    }

    /// Gives a rank its place in the forming job of its name, and returns the channel of its news.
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
        let rank = check_claimed_rank(claim)?;
        let is_sought = |job: &&NamedJob| {
            (job.port, &job.name, &job.launch) == (port, &claim.name, &claim.launch)
        };
        let forming = self.iter().filter(is_sought).find(|job| !job.has_formed());
        let id = match forming {
            Some(job) => check_agreement(job, claim).map(|()| job.id)?,
            None => self.start(port, claim, now, switch)?,
        };
        let job = self.jobs.get_mut(&id).expect("it has just been found or made");
        if let Some(first) = &job.members[usize::from(rank)] {
            let why = format!(
                "rank {rank} of job {:?} was claimed twice, from {} and from {peer}: give each \
                 worker its own rank, and each job that starts at the same time its own name",
                job.name, first.peer
            );
            self.end(id, &why, switch);
            return Err(refusal!(Taken, "{why}"));
        }

        self.claims += 1;
        let (channel, news) = mpsc::channel(NEWS_CAPACITY);
        let member = job.members[usize::from(rank)].insert(Member {
            peer,
            spec: MemberSpec::udp(claim.ipv4.into()),
            mac: MacAddr::from_u64(claim.mac),
            offer: None,
            // Until the job has formed, this serves only to count probes.
            sender: (rank % u16::from(job.spec.workers)) as u8,
            reach: None,
            departure: None,
            silence: None,
            serial: self.claims,
            channel: Some(channel),
        });
        apply(switch, Change::Member(id, member.sender, Some(member.spec.clone())));
        member.tell(News::Admitted(Admitted { key: job.spec.key.unwrap_or_default() }));
        job.lost.take_if(|(lost, _)| *lost == rank);
        switch.record(job, Event::Joined { rank, ip: claim.ipv4.into() });
        Ok((Ticket { job: id, rank, serial: self.claims }, news))
    }

    /// Makes a job that has no slots yet, but whose key already gets probes echoed.
    fn start(
        &mut self,
        port: u16,
        claim: &Claim,
        now: Nanos,
        switch: &mut impl Switch,
    ) -> Result<JobId, Refusal> {
        require!(
            self.jobs.len() < MAX_NAMED_JOBS,
            Full,
            "the daemon has {MAX_NAMED_JOBS} named jobs, which is its limit: wait for one to end, \
             or see them with `swml show jobs`"
        );
        let id = loop {
            self.launches += 1;
            let id = (MAX_CONTROLLER_PORTS as u64 + self.launches % MAX_NAMED_JOBS as u64) as JobId;
            if !self.jobs.contains_key(&id) {
                break id;
            }
        };
        let senders = (claim.num_workers as usize).min(MAX_WORKERS) as u8;
        let mut spec = JobSpec::native(senders, job_key(id, (self.random)()), Layout::default());
        spec.transport = if claim.roce { Transport::Roce } else { Transport::Udp };
        spec.partition = job_partition(id, self.launches / MAX_NAMED_JOBS as u64);
        switch.apply(&[Change::Job(id, Some(spec.clone()))]).map_err(no_memory)?;
        let job = NamedJob {
            id,
            port,
            name: claim.name.clone(),
            launch: claim.launch.clone(),
            embeds: claim.embed,
            fraction: 1.0,
            spec,
            window: None,
            started: now,
            members: (0..claim.num_workers).map(|_| None).collect(),
            lost: None,
            lingering: Vec::new(),
            has_failure: false,
            is_introduced: claim.is_introduced,
            last_offer: now,
            awaited: (now, String::new()),
        };
        self.jobs.insert(id, job);
        Ok(id)
    }

    /// Takes any step that follows a claim. Only the caller can answer an inquiry, by [`Self::report`].
    pub fn step(
        &mut self,
        ticket: Ticket,
        step: Step,
        mtu: usize,
        now: Nanos,
        switch: &mut impl Switch,
    ) {
        let Some(job) = self.job_of(ticket) else { return };
        match step {
            Step::Offer(offer) => self.offer(ticket, offer, mtu, now, switch),
            Step::Leave(Leave { error, lingers, is_mismatch }) => {
                let channel = job.member(ticket.rank).channel.clone().filter(|_| lingers);
                job.lingering
                    .extend(channel.filter(|_| job.has_formed()).map(|it| (ticket.serial, it)));
                self.depart(ticket, Some(&error), is_mismatch, switch);
            }
            Step::Reach(reach) if job.has_formed() && job.member(ticket.rank).reach.is_none() => {
                job.member(ticket.rank).reach = Some(reach);
                job.agree_if_ready();
            }
            Step::Portion(Portion { fraction }) if (0.0..=1.0).contains(&fraction) => {
                job.fraction = fraction
            }
            Step::Unanswered(Unanswered { milliseconds, account }) => {
                let since = now.saturating_sub(Nanos::from(milliseconds) * 1_000_000);
                let account = one_line(&account);
                job.member(ticket.rank).silence = Some(Silence { since, until: now, account });
            }
            _ => {}
        }
    }

    /// `mtu` is the smallest of the switch's ports. A rank whose offer cannot stand is sent away.
    pub fn offer(
        &mut self,
        ticket: Ticket,
        offer: Offer,
        mtu: usize,
        now: Nanos,
        switch: &mut impl Switch,
    ) {
        let Some(job) = self.job_of(ticket).filter(|job| !job.has_formed()) else { return };
        let (transport, member) = (job.spec.transport, job.member(ticket.rank));
        if let Err(Refusal { text, .. }) = terms::check(&offer, transport, mtu) {
            member.tell(News::Ended(Ended { reason: text.clone(), is_over_limit: false }));
            return self.leave(ticket, Some(&text), switch);
        }
        member.offer = Some(offer);
        job.last_offer = now;
        self.form_if_ready(ticket.job, now, switch);
    }

    pub fn report(&mut self, ticket: Ticket, report: Report) {
        let job = self.job_of(ticket);
        if let Some(member) = job.and_then(|job| job.members[usize::from(ticket.rank)].as_ref()) {
            member.mention(News::Report(report));
        }
    }

    /// `error` is what the rank said in leaving, or `None` if its stream simply broke.
    pub fn leave(&mut self, ticket: Ticket, error: Option<&str>, switch: &mut impl Switch) {
        // A rank that dies while it lingers takes its share with it.
        if let Some(job) = self.jobs.get_mut(&ticket.job)
            && job.lingering.iter().any(|(serial, _)| *serial == ticket.serial)
        {
            let (rank, address) =
                (ticket.rank.into(), job.member(ticket.rank).peer.ip().to_string());
            let reason = BROKEN_STREAM.into();
            job.announce(Left { rank, address, reason, cause: Cause::Died.into() });
        }
        self.depart(ticket, error, false, switch);
    }

    fn depart(
        &mut self,
        ticket: Ticket,
        error: Option<&str>,
        is_mismatch: bool,
        switch: &mut impl Switch,
    ) {
        let Some(job) = self.job_of(ticket) else { return };
        let Ticket { job: id, rank, .. } = ticket;
        let failure = if is_mismatch { Cause::Mismatched } else { Cause::Failed };
        let (cause, why) = match error {
            None => (Cause::Died, BROKEN_STREAM.into()),
            Some("") => (Cause::Finished, "it has finished".into()),
            Some(error) => (failure, format!("it failed: {}", one_line(error))),
        };
        let member = job.member(rank);
        let (ip, address, sender) = (member.ip(), member.peer.ip().to_string(), member.sender);
        (member.departure, member.channel) = (Some(why.clone()), None);
        if !job.has_formed() {
            job.members[usize::from(rank)] = None;
            job.lost = Some((rank, why.clone()));
            if !job.present().any(|(_, other)| other.sender == sender) {
                apply(switch, Change::Member(id, sender, None));
            }
        } else {
            job.announce(Left {
                rank: rank.into(),
                address,
                reason: why.clone(),
                cause: cause.into(),
            });
        }
        switch
            .record(job, Event::Left { rank, ip, why: &why, is_failure: cause != Cause::Finished });
        if job.present().next().is_none() {
            self.end(id, "its last rank left", switch);
        }
    }

    /// Ends a job for all of its ranks, and frees its slots.
    pub fn end(&mut self, id: JobId, why: &str, switch: &mut impl Switch) {
        self.end_with(id, Ended { reason: why.into(), is_over_limit: false }, switch);
    }

    fn end_with(&mut self, id: JobId, ended: Ended, switch: &mut impl Switch) {
        let (Some(job), why) = (self.jobs.remove(&id), &*ended.reason) else { return };
        apply(switch, Change::Job(id, None));
        for (rank, member) in job.present() {
            member.tell(News::Ended(ended.clone()));
            switch.record(&job, Event::Left { rank, ip: member.ip(), why, is_failure: false });
        }
        switch.record(&job, Event::Ended { why });
    }

    /// Forms the jobs that have settled, and tells the ranks of the others who is missing.
    pub fn tick(&mut self, now: Nanos, switch: &mut impl Switch) {
        let forming = self.iter().filter(|job| !job.has_formed());
        for id in forming.map(|job| job.id).collect::<Vec<_>>() {
            self.form_if_ready(id, now, switch);
        }
        for job in self.jobs.values_mut().filter(|job| !job.has_formed()) {
            if now >= job.awaited.0 + AWAITED_EVERY
                && let text = job.describe_wait()
                && !text.is_empty()
                && text != job.awaited.1
            {
                let news = News::Awaited(Awaited { text: text.clone() });
                job.present().for_each(|(_, member)| member.mention(news.clone()));
                job.awaited = (now, text);
            }
        }
    }

    fn form_if_ready(&mut self, id: JobId, now: Nanos, switch: &mut impl Switch) {
        let job = self.jobs.get_mut(&id).expect("the caller has found it");
        let is_ready =
            job.members.iter().all(|it| it.as_ref().is_some_and(|it| it.offer.is_some()));
        let has_settled = now >= job.last_offer + SETTLE_TIME.as_nanos() as Nanos;
        if is_ready
            && (has_settled || job.is_introduced || job.members.len() == 1)
            && let Err(refusal) = form(job, switch)
        {
            let is_over_limit = refusal.kind == RefusalKind::OverLimit;
            self.end_with(id, Ended { reason: refusal.text, is_over_limit }, switch);
        }
    }

    fn job_of(&mut self, Ticket { job, rank, serial }: Ticket) -> Option<&mut NamedJob> {
        let holds = |job: &&mut NamedJob| {
            let member = job.members.get(usize::from(rank)).and_then(Option::as_ref);
            member.is_some_and(|member| member.serial == serial && member.departure.is_none())
        };
        self.jobs.get_mut(&job).filter(holds)
    }
}

/// Gives the job its slots, and tells its ranks. All of them have offered.
fn form(job: &mut NamedJob, switch: &mut impl Switch) -> Result<(), Refusal> {
    let offers: Vec<_> = job.present().filter_map(|(_, member)| member.offer.clone()).collect();
    let (hosts, places) = hosts::group(&offers)?;
    let terms = terms::settle(&offers, hosts.len(), job.spec.transport);
    job.spec.workers = hosts.len() as u8;
    job.spec = terms::formed_spec(&job.spec, terms).with_ranks(offers.len());
    job.window = Some(terms.window as usize);
    for ((member, offer), &place) in job.members.iter_mut().flatten().zip(&offers).zip(&places) {
        (member.sender, member.spec.rkey) = (place, offer.rkey);
        member.spec.queue_pairs = terms::queue_pairs(offer, job.spec.queues);
    }
    let mut changes = vec![Change::Job(job.id, Some(job.spec.clone()))];
    for (place, leader) in (0..).zip(&hosts) {
        changes.push(Change::Member(
            job.id,
            place,
            Some(job.member(leader.leader as u16).spec.clone()),
        ));
    }
    switch.apply(&changes).map_err(no_memory)?;

    let formed = Formed {
        terms: Some(terms),
        partition: job.spec.partition.into(),
        daemons: hosts::common_daemons(&offers),
        launch: offers.iter().fold(0, |all, offer| all ^ offer.launch),
        secret: offers.iter().fold(0, |all, offer| all ^ offer.secret),
        hosts: if job.embeds { hosts } else { Vec::new() },
        ..Formed::default()
    };
    for (_, member) in job.present() {
        let local_ranks = (0..).zip(&places).filter(|(_, place)| **place == member.sender);
        let local_ranks = local_ranks.map(|(rank, _)| rank).collect();
        member.tell(News::Formed(Formed {
            host: member.sender.into(),
            local_ranks,
            ..formed.clone()
        }));
    }
    Ok(())
}

fn check_claimed_rank(
    &Claim { rank, num_workers, embed, roce, .. }: &Claim,
) -> Result<u16, Refusal> {
    if !embed {
        return check_rank(rank, num_workers).map(|(rank, _)| rank.into());
    }
    require!(!roce, Invalid, "only a job over UDP can embed shares");
    require!(
        rank < num_workers && num_workers as usize <= MAX_RANKS,
        OverLimit,
        "there is no rank {rank} of {num_workers}: ranks count from 0, and a job has up to {MAX_RANKS}"
    );
    Ok(rank as u16)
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

fn apply(switch: &mut impl Switch, change: Change) {
    switch.apply(&[change]).expect("only a new job's memory can fail");
}

fn no_memory(cause: std::io::Error) -> Refusal {
    refusal!(Full, "the daemon cannot map memory for the job's slots: {cause}")
}

/// Makes a rank's own words fit for the log and for other ranks.
fn one_line(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { ' ' } else { c }).take(MAX_ERROR_LEN).collect()
}
