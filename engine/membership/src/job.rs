//! One named job and its ranks.

use std::net::{Ipv4Addr, SocketAddr};

use swml_proto::{Cause, JobNews, Left, Offer, Reach, job_news::News};
use swml_switch::{JobId, JobSpec, MemberSpec, Nanos};
use swml_wire::MacAddr;
use tokio::sync::mpsc;

/// A rank's channel holds this much news. Half is kept for what must arrive, of which a rank gets
/// six items at most.
pub(crate) const NEWS_CAPACITY: usize = 16;

/// A rank that has claimed its place.
#[derive(Debug)]
pub struct Member {
    /// Where its `Join` call came from.
    pub peer: SocketAddr,
    pub spec: MemberSpec,
    pub mac: MacAddr,
    /// It offers once its probes have come back.
    pub offer: Option<Offer>,
    /// What its packets give as their rank. Ranks on one host of a job that embeds shares have the same.
    pub sender: u8,
    pub(crate) reach: Option<Reach>,
    /// Why it left, if it has. A job that has formed keeps it, with its counters.
    pub departure: Option<String>,
    pub silence: Option<Silence>,
    /// Tells it from other claims to the same rank.
    pub(crate) serial: u64,
    /// Dropping this ends its call.
    pub(crate) channel: Option<mpsc::Sender<JobNews>>,
}

/// A time in which, by its own account, a rank was in a call and got nowhere.
#[derive(Clone, Debug)]
pub struct Silence {
    pub since: Nanos,
    pub until: Nanos,
    /// What it waits for. This is empty if it has one share, and gets no packet from that.
    pub account: String,
}

impl Member {
    pub(crate) fn tell(&self, news: News) {
        if let Some(channel) = &self.channel {
            // A call that has ended is about to be reported as a departure.
            channel.try_send(JobNews { news: Some(news) }).ok();
        }
    }

    /// Tells it something that a rank which is not reading can do without.
    pub(crate) fn mention(&self, news: News) {
        if self.channel.as_ref().is_some_and(|channel| channel.capacity() > NEWS_CAPACITY / 2) {
            self.tell(news);
        }
    }

    pub(crate) fn ip(&self) -> Ipv4Addr {
        self.spec.ip
    }
}

#[derive(Debug)]
pub struct NamedJob {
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
    /// Packets that a rank may have in flight, once the job has formed.
    pub window: Option<usize>,
    pub started: Nanos,
    /// An entry for each rank, which is `None` while its place is free.
    pub members: Vec<Option<Member>>,
    /// The rank that last left the forming job, and why, until that rank is claimed again.
    pub lost: Option<(u16, String)>,
    /// The ranks that have finished, and serve their shares until the job ends, by their serials.
    pub(crate) lingering: Vec<(u64, mpsc::Sender<JobNews>)>,
    /// Whether the ranks have been told that one of them has failed.
    pub(crate) has_failure: bool,
    /// Whether no other launch can have its name.
    pub(crate) is_introduced: bool,
    pub last_offer: Nanos,
    /// When its ranks were last told who is missing, and what they were told.
    pub(crate) awaited: (Nanos, String),
}

impl NamedJob {
    pub fn has_formed(&self) -> bool {
        self.window.is_some()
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

    /// Once every rank has said which embedded shares it reaches, tells them what all do.
    pub(crate) fn agree_if_ready(&mut self) {
        let reaches = self.members.iter().map(|member| member.as_ref()?.reach.as_ref());
        let Some(reaches) = reaches.collect::<Option<Vec<_>>>() else { return };
        let is_reached = |host| reaches.iter().all(|reach| reach.hosts.get(host) == Some(&true));
        let agreed = Reach {
            hosts: (0..self.spec.workers.into()).map(is_reached).collect(),
            payload: reaches.iter().map(|reach| reach.payload).min().unwrap_or_default(),
        };
        self.present().for_each(|(_, member)| member.tell(News::Agreed(agreed.clone())));
    }

    /// Tells the others of the first departure, and of the first failure. Later ones are mostly
    /// their consequence.
    pub(crate) fn announce(&mut self, left: Left) {
        let has_failed = left.cause() != Cause::Finished;
        let is_first = self.present().count() + 1 == self.members.len();
        if !self.has_failure && (is_first || has_failed) {
            self.has_failure = has_failed;
            self.present().for_each(|(_, other)| other.tell(News::Left(left.clone())));
        }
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
        let absent = ranks(Option::is_none).map(|ranks| format!("{ranks} to start"));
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
