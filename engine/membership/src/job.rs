//! One named job, and the places of its ranks.

use std::net::SocketAddr;

use swml_limits::{MAX_JOBS, Refusal, refusal};
use swml_proto::{
    Absent, Admitted, Claim, Formed, JobNews, Left, Met, Order, Withdrawn, job_news::News,
};
use swml_switch::{Change, JobId, JobSpec, MemberSpec, Nanos};
use swml_wire::MacAddr;
use tokio::sync::mpsc;

use crate::{
    Event, Member, Switch,
    member::{Link, NEWS_CAPACITY},
};

#[derive(Debug)]
pub struct NamedJob {
    /// A *guest* has one that the cores do not know. Its ranks only meet and talk here.
    pub id: JobId,
    /// The controller port on which its ranks meet.
    pub port: u16,
    pub name: String,
    /// It keeps launches that were given one name apart, where their launcher can.
    pub(crate) launch: String,
    /// Its workers are the senders, which may be fewer than the ranks.
    pub spec: JobSpec,
    pub embeds: bool,
    /// The part of a large call that this daemon gets, as rank 0 has last said.
    pub fraction: f32,
    pub started: Nanos,
    /// An entry for each rank, which is `None` while its place is free.
    pub members: Vec<Option<Member>>,
    /// The rank that last left before the ranks had met, and why, until that rank is claimed again.
    pub lost: Option<(u16, String)>,
    /// Whether no other launch can have its name.
    pub(crate) is_introduced: bool,
    pub last_offer: Nanos,
    /// Nobody waits for what its slots got before this time.
    pub epoch_began: Nanos,
    /// For how long it outlasts the silence of its ranks.
    pub(crate) timeout: Nanos,
    /// When its ranks were last told who is missing, and what they were told.
    pub(crate) awaited: (Nanos, String),
    pub(crate) told: Told,
}

/// What the ranks have been told, and what a rank that claims later must hear too.
#[derive(Debug, Default)]
pub(crate) struct Told {
    pub withdrawn: Option<Withdrawn>,
    pub met: Option<Met>,
    /// It lacks what differs between the hosts.
    pub formed: Option<Formed>,
    pub order: Option<Order>,
    /// The first departure, and the first failure if that is another.
    pub departures: Vec<Left>,
    pub absent: Vec<Left>,
}

impl NamedJob {
    pub fn has_formed(&self) -> bool {
        self.told.formed.is_some()
    }

    pub(crate) fn is_guest(&self) -> bool {
        usize::from(self.id) >= MAX_JOBS
    }

    /// The ranks that have claimed a place and not left it.
    pub fn present(&self) -> impl Iterator<Item = (u16, &Member)> {
        let members = (0..).zip(&self.members);
        members.filter_map(|(rank, member)| {
            Some((rank, member.as_ref().filter(|member| member.departure.is_none())?))
        })
    }

    pub(crate) fn member(&mut self, rank: u16) -> &mut Member {
        self.members[usize::from(rank)].as_mut().expect("a valid ticket has a member")
    }

    pub(crate) fn tell_all(&mut self, news: &News) {
        self.members.iter_mut().flatten().for_each(|member| member.tell(news));
    }

    pub(crate) fn apply(
        &self,
        changes: &[Change],
        switch: &mut impl Switch,
    ) -> Result<(), Refusal> {
        let outcome = if self.is_guest() { Ok(()) } else { switch.apply(changes) };
        outcome
            .map_err(|it| refusal!(Full, "the daemon cannot map memory for the job's slots: {it}"))
    }

    /// Makes a change that needs no memory.
    pub(crate) fn change(&self, change: Change, switch: &mut impl Switch) {
        self.apply(&[change], switch).expect("only a job's slots can fail");
    }

    pub(crate) fn record(&self, event: Event<'_>, switch: &mut impl Switch) {
        if !self.is_guest() {
            switch.record(self, event);
        }
    }

    /// Gives a rank its place, in place of any earlier stream, and returns the channel of its news.
    pub(crate) fn admit(
        &mut self,
        claim: &Claim,
        peer: SocketAddr,
        serial: u64,
        switch: &mut impl Switch,
    ) -> mpsc::Receiver<JobNews> {
        let (rank, ip) = (claim.rank as u16, claim.ip.unwrap_or_default().into());
        let standings = if rank == 0 { 2 * self.members.len() } else { 0 };
        let (channel, news) = mpsc::channel(NEWS_CAPACITY + standings);
        let is_back = self.present().any(|(other, _)| other == rank);
        if self.has_formed() {
            let member = self.member(rank);
            (member.peer, member.serial, member.link) = (peer, serial, Link::Open(channel));
            member.departure.take_if(|_| !member.has_left);
        } else {
            // Until the job has formed, this serves only to count probes.
            let sender = (rank % u16::from(self.spec.workers)) as u8;
            self.change(Change::Member(self.id, sender, Some(MemberSpec::udp(ip))), switch);
            self.members[usize::from(rank)] = Some(Member {
                peer,
                spec: MemberSpec::udp(ip),
                mac: MacAddr::from_u64(claim.mac),
                offer: None,
                sender,
                departure: None,
                silence: None,
                nonce: claim.nonce,
                serial,
                link: Link::Open(channel),
                backlog: 0,
                has_left: false,
                standing: None,
            });
        }
        self.lost.take_if(|(lost, _)| *lost == rank);
        if !is_back {
            self.record(Event::Joined { rank, ip }, switch);
        }
        for news in self.news_so_far(rank) {
            self.member(rank).tell(&news);
        }
        news
    }

    fn news_so_far(&mut self, rank: u16) -> Vec<News> {
        let (sender, key) = (self.member(rank).sender, self.spec.key.unwrap_or_default());
        let admitted = Admitted { key, sender: sender.into() };
        let Told { withdrawn, met, order, departures, .. } = &self.told;
        let mut all = Vec::from_iter((!self.is_guest()).then_some(News::Admitted(admitted)));
        all.extend(withdrawn.clone().map(News::Withdrawn));
        all.extend(met.clone().map(News::Met));
        all.extend(self.told.formed.clone().map(News::Formed));
        all.extend(order.clone().map(News::Order));
        let others = self.members.iter().flatten().filter(|_| rank == 0);
        all.extend(others.filter_map(|it| it.standing.clone().map(News::Standing)));
        all.extend(departures.iter().cloned().map(News::Left));
        // The others hear of its return with the next tick, as many ranks may come back at once.
        let absent = self.told.absent.iter().filter(|left| left.rank != u32::from(rank));
        let ranks: Vec<_> = absent.cloned().collect();
        all.extend((!ranks.is_empty()).then_some(News::Absent(Absent { ranks })));
        all
    }

    pub(crate) fn withdraw(&mut self, reason: String, is_draining: bool) {
        let withdrawn = self.told.withdrawn.insert(Withdrawn { reason, is_draining }).clone();
        self.tell_all(&News::Withdrawn(withdrawn));
    }

    /// Says why the job has not formed.
    pub(crate) fn describe_wait(&self) -> String {
        let ranks = |wanted: fn(&Option<Member>) -> bool| {
            let all = (0..self.members.len()).filter(|&rank| wanted(&self.members[rank]));
            match all.collect::<Vec<_>>()[..] {
                [] => None,
                [rank] => Some(format!("rank {rank}")),
                ref ranks => Some(format!("ranks {}", rank_list(ranks))),
            }
        };
        let verb = if self.told.met.is_some() { "arrive" } else { "start" };
        let absent = ranks(Option::is_none).map(|ranks| format!("{ranks} to {verb}"));
        let probing = ranks(|member| member.as_ref().is_some_and(|it| it.offer.is_none()))
            .map(|ranks| format!("{ranks} to find a way for packets"));
        let awaited: Vec<_> = absent.into_iter().chain(probing).collect();
        let lost = self.lost.iter().map(|(rank, why)| format!("; rank {rank} has left: {why}"));
        format!("{}{}", awaited.join(", and "), lost.collect::<String>())
    }
}

/// Writes sorted ranks as ranges, such as `0,2-5`.
pub fn rank_list(ranks: &[usize]) -> String {
    let ranges = ranks.chunk_by(|a, b| a + 1 == *b).map(|range| match range {
        [first, .., last] => format!("{first}-{last}"),
        _ => range[0].to_string(),
    });
    ranges.collect::<Vec<_>>().join(",")
}
