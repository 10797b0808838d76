//! The ways in which a rank goes, and what the others are told of each.

use swml_proto::{Absent, Cause, Leave, Left, job_news::News};
use swml_switch::{Change, Nanos};

use crate::{Event, Member, NamedJob, Switch, member::Link};

/// Why a rank is gone that has not said so.
pub const BROKEN_STREAM: &str = "its process has ended";
const SILENT_HOST: &str = "its host is silent";
const MOVED: &str = "it goes on without this daemon";
pub(crate) const LAST_LEFT: &str = "its last rank left";
/// Something on the way may close a stream too. A rank that is alive claims again within this time.
const RETURN_TIME: Nanos = 500_000_000;
/// A rank's own words are cut to this many characters.
const MAX_TEXT_LEN: usize = 1000;

/// How a rank's stream has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    Closed,
    /// TCP has given it up.
    Silent,
}

impl NamedJob {
    pub(crate) fn take_leave(&mut self, rank: u16, leave: Leave, switch: &mut impl Switch) {
        let Leave { error, lingers, is_mismatch, moves, calls, has_joined, follows } = leave;
        let failure = if is_mismatch { Cause::Mismatched } else { Cause::Failed };
        let (cause, reason) = match &*error {
            _ if moves => (Cause::Finished, MOVED.into()),
            "" => (Cause::Finished, "it has finished".into()),
            error => (failure, format!("it failed: {}", one_line(error))),
        };
        let is_failure = cause != Cause::Finished;
        if self.told.met.is_none() {
            return self.free_place(rank, &reason, is_failure, switch);
        }
        self.record_departure(rank, &reason, is_failure, switch);
        let member = self.member(rank);
        member.has_left |= !moves;
        if !lingers {
            member.link = Link::Ended;
        }
        if !moves {
            let (rank, address) = (rank.into(), member.peer.ip().to_string());
            if let Some(first) = follows {
                let (address, reason) = (one_line(&first.address), one_line(&first.reason));
                self.announce(Left { address, reason, ..first });
            }
            self.announce(Left { rank, address, reason, cause: cause.into(), calls, has_joined });
        }
    }

    pub(crate) fn lose(&mut self, rank: u16, loss: Loss, now: Nanos, switch: &mut impl Switch) {
        match loss {
            Loss::Closed if self.told.met.is_some() => self.member(rank).link = Link::Closed(now),
            Loss::Closed => self.free_place(rank, BROKEN_STREAM, true, switch),
            Loss::Silent if self.told.met.is_some() => {
                self.member(rank).link = Link::Silent(now);
                self.record_departure(rank, SILENT_HOST, true, switch);
            }
            Loss::Silent => self.free_place(rank, SILENT_HOST, true, switch),
        }
    }

    /// Before the ranks have met, another process may take the place of one that is gone.
    pub(crate) fn free_place(
        &mut self,
        rank: u16,
        why: &str,
        is_failure: bool,
        switch: &mut impl Switch,
    ) {
        self.record_departure(rank, why, is_failure, switch);
        let sender = self.member(rank).sender;
        (self.members[usize::from(rank)], self.lost) = (None, Some((rank, why.into())));
        if !self.present().any(|(_, other)| other.sender == sender) {
            self.change(Change::Member(self.id, sender, None), switch);
        }
    }

    fn record_departure(
        &mut self,
        rank: u16,
        why: &str,
        is_failure: bool,
        switch: &mut impl Switch,
    ) {
        let member = self.member(rank);
        if member.departure.is_none() {
            let ip = member.spec.ip;
            member.departure = Some(why.into());
            self.record(Event::Left { rank, ip, why, is_failure }, switch);
        }
    }

    /// Tells the ranks of the first departure, and of the first failure. Later ones are mostly
    /// their consequence.
    fn announce(&mut self, left: Left) {
        let has_failed = |left: &Left| left.cause() != Cause::Finished;
        let told = &mut self.told.departures;
        if told.is_empty() || (has_failed(&left) && !told.iter().any(has_failed)) {
            told.push(left.clone());
            self.tell_all(&News::Left(left));
        }
    }

    /// Gives up the ranks that have not come back in time, and tells the others who is absent.
    pub(crate) fn take_attendance(&mut self, now: Nanos, switch: &mut impl Switch) {
        for rank in 0..self.members.len() {
            if let Some(Member { link: link @ Link::Closed(_), .. }) = &mut self.members[rank]
                && let Link::Closed(since) = *link
                && now >= since + RETURN_TIME
            {
                *link = Link::Dead(since);
                self.record_departure(rank as u16, BROKEN_STREAM, true, switch);
            }
        }
        self.update_absent();
    }

    fn update_absent(&mut self) {
        let absence = |(rank, member): (u32, &Option<Member>)| {
            let (since, cause, reason) = match member.as_ref()?.link {
                Link::Dead(since) => (since, Cause::Died, BROKEN_STREAM),
                Link::Silent(since) => (since, Cause::Silent, SILENT_HOST),
                _ => return None,
            };
            let (address, cause) = (member.as_ref()?.peer.ip().to_string(), cause.into());
            Some((since, Left { rank, address, reason: reason.into(), cause, ..Left::default() }))
        };
        let mut absent: Vec<_> = (0..).zip(&self.members).filter_map(absence).collect();
        absent.sort_by_key(|&(since, _)| since);
        let absent: Vec<_> = absent.into_iter().map(|(_, left)| left).collect();
        if absent != self.told.absent {
            self.told.absent.clone_from(&absent);
            self.tell_all(&News::Absent(Absent { ranks: absent }));
        }
    }

    /// Whether time alone could change who is absent, or what the ranks know of that.
    pub(crate) fn needs_attendance(&self) -> bool {
        let is_lost = |it: &Member| matches!(it.link, Link::Closed(_) | Link::Silent(_));
        let is_dead = |it: &&Member| matches!(it.link, Link::Dead(_));
        let mut members = self.members.iter().flatten();
        members.clone().filter(is_dead).count() != self.told.absent.len() || members.any(is_lost)
    }

    /// Says why a job that has no rank here is removed.
    pub(crate) fn describe_end(&self) -> &'static str {
        let has_moved = |it: &Member| it.departure.as_deref() == Some(MOVED);
        let is_running = self.told.departures.is_empty();
        if is_running && self.members.iter().flatten().any(has_moved) { MOVED } else { LAST_LEFT }
    }

    pub(crate) fn is_over(&self) -> bool {
        let is_gone = |it: &Member| it.has_left || matches!(it.link, Link::Dead(_));
        self.members.iter().all(|member| member.as_ref().is_some_and(is_gone))
    }

    /// Whether a rank is here, or may be about to return.
    pub(crate) fn has_ranks(&self) -> bool {
        self.members.iter().flatten().any(|it| matches!(it.link, Link::Open(_) | Link::Closed(_)))
    }

    /// If ranks are silent, returns until when their packets may come again after an outage.
    pub(crate) fn expiry(&self) -> Option<Nanos> {
        let since = self.members.iter().flatten().filter_map(|member| match member.link {
            Link::Silent(since) if !member.has_left => Some(since),
            _ => None,
        });
        // No job goes on without one of its ranks.
        let has_ended = !self.told.departures.is_empty()
            || self.members.iter().flatten().any(|it| matches!(it.link, Link::Dead(_)));
        Some(since.max().filter(|_| self.has_formed() && !has_ended)? + self.timeout)
    }
}

/// Makes a rank's own words fit for the log and for other ranks.
pub(crate) fn one_line(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { ' ' } else { c }).take(MAX_TEXT_LEN).collect()
}
