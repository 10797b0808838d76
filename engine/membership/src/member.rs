//! One rank of a named job, and its stream.

use std::net::SocketAddr;

use swml_proto::{JobNews, Offer, Standing, job_news::News};
use swml_switch::{MemberSpec, Nanos};
use swml_wire::MacAddr;
use tokio::sync::mpsc;

/// A rank's channel holds this much news, and rank 0's also the others' standings.
pub(crate) const NEWS_CAPACITY: usize = 32;
/// Its news may be this long on average, in bytes.
const MEAN_NEWS_LEN: usize = 32 << 10;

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
    /// Why it is gone, if it is. A job whose ranks have met keeps it, with its counters.
    pub departure: Option<String>,
    pub silence: Option<Silence>,
    /// The first tells its process from others, and the second its stream.
    pub(crate) nonce: u64,
    pub(crate) serial: u64,
    pub(crate) link: Link,
    /// The bytes of news since its channel was last empty.
    pub(crate) backlog: usize,
    /// Whether it has left the job, and not only this controller.
    pub(crate) has_left: bool,
    pub(crate) standing: Option<Standing>,
}

/// What has become of a rank's stream. Whatever that is, the same process may claim again.
#[derive(Debug)]
pub(crate) enum Link {
    /// Dropping the channel ends the stream.
    Open(mpsc::Sender<JobNews>),
    /// Its host closed it at this time. Unless the rank claims again at once, it is dead.
    Closed(Nanos),
    Dead(Nanos),
    /// TCP gave it up at this time.
    Silent(Nanos),
    /// The rank has said that it goes, or the controller has sent it away.
    Ended,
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
    /// A rank that has fallen too far behind loses its stream, and catches up by claiming again.
    pub(crate) fn tell(&mut self, news: &News) {
        let Link::Open(channel) = &self.link else { return };
        let (room, most) = (channel.capacity(), channel.max_capacity());
        self.backlog = news.encoded_len() + if room < most { self.backlog } else { 0 };
        if room == 0 || self.backlog > most * MEAN_NEWS_LEN {
            self.link = Link::Ended;
        } else {
            // If the stream has just closed, its owner is about to say so.
            channel.try_send(JobNews { news: Some(news.clone()) }).ok();
        }
    }

    /// Tells it something that a rank which is not reading can do without.
    pub(crate) fn mention(&mut self, news: &News) {
        if matches!(&self.link, Link::Open(it) if it.capacity() > it.max_capacity() / 2) {
            self.tell(news);
        }
    }

    pub(crate) fn is_connected(&self) -> bool {
        matches!(self.link, Link::Open(_))
    }
}
