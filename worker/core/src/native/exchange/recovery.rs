//! When to ask about blocks that lack their results, to send them again, or to doubt the share.

use std::time::Duration;

use swml_wire::native::{Block, Header, Kind, RoundState, Ticket};

use super::{Exchange, Failure, LOSSY_BLOCKS, Plan, Transmit};

/// A share is in doubt once this many queries have brought nothing good, in at least this time.
/// The time alone could have passed while this thread did not run.
const DOUBT_QUERIES: u32 = 6;
pub const DOUBT_AFTER: Duration = Duration::from_secs(2);

/// Why a share is in doubt. A share that waits for a late rank says so, and is not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Symptom {
    Silence,
    /// It answers queries, which are short.
    DataLost,
    ResultsLost,
    /// The fault is this rank's own.
    NoSocket,
}

impl Exchange {
    #[inline]
    pub(super) fn is_repair_due(&mut self, now: Duration) -> bool {
        while let Some(&(number, due)) = self.lost.front() {
            if self.is_awaited(number) {
                return now >= due;
            }
            self.lost.pop_front();
        }
        false
    }

    /// A lost block has left the network, so it goes again whatever the window.
    pub(super) fn next_lost(&mut self) -> Option<u64> {
        let (number, _) = self.lost.pop_front()?;
        let slot = self.place(number).0;
        if std::mem::take(&mut self.sent[slot].is_refused) {
            return Some(number);
        }
        self.repairs += u64::from(!std::mem::replace(&mut self.sent[slot].is_repeated, true));
        self.statistics.retransmissions += 1;
        self.lossy_until = self.next + LOSSY_BLOCKS;
        self.reordering.on_loss();
        self.window.on_loss(number);
        Some(number)
    }

    /// Has the oldest block asked about, and any other below `end` that lacks its result. Every rank
    /// does so, and therefore the block that holds the job up is always asked about.
    fn ask(&mut self, end: u64, now: Duration) {
        self.unasked = self.oldest..end.max(self.oldest + 1);
        self.vain_queries = self.vain_queries.saturating_add(1);
        self.timer.on_query(now);
    }

    /// Asks about one block, and those after it in its run. The status has the time back.
    #[inline]
    pub(super) fn query(&mut self, now: Duration) -> Option<Transmit> {
        let number = self.unasked.clone().find(|&number| self.is_awaited(number));
        self.unasked.start = self.unasked.end;
        let (number, Plan { slots, run, payload, .. }) = (number?, self.plan);
        let (slot, round) = self.place(number);
        let in_run = (run - slot % run).min(slots - slot);
        let count = in_run.min((self.next - number) as usize).min(payload);
        self.unasked.start = number + count as u64;
        self.order += 1;
        self.statistics.queries += 1;
        let block =
            Block { call: self.order as u32, index: now.as_micros() as u32, ..Block::default() };
        let header = Header { kind: Kind::Query, ..self.header(slot, round, block) };
        Some(Transmit { header, number, is_new: false, len: count })
    }

    /// A second result shows that a block was sent again for nothing.
    pub(super) fn take_duplicate(&mut self, slot: usize, round: u64) {
        let sent = self.sent.get_mut(slot).filter(|sent| sent.round == round);
        if sent.is_some_and(|sent| std::mem::take(&mut sent.is_repeated)) {
            self.reordering.on_mistake(self.timer.round_trip());
            self.window.on_mistake();
        }
    }

    /// The switch has not taken the request for this block, and wants it again with `ticket`.
    pub(super) fn take_ticket(&mut self, ticket: Ticket, number: u64, now: Duration) {
        let slot = self.place(number).0;
        self.ticket = ticket;
        if self.sent[slot].order != u64::MAX {
            self.sent[slot].is_refused = true;
            self.lose(number, now);
        }
    }

    pub(super) fn take_status(
        &mut self,
        header: &Header,
        states: &[u8],
        now: Duration,
    ) -> Result<(), Failure> {
        self.last_status.0 = now;
        let age = (self.order as u32).wrapping_sub(header.block.call);
        let asked_at = self.order.saturating_sub(age.into());
        let is_after_departure = self.abandoned_at.is_some_and(|order| order < asked_at);
        let took = (now.as_micros() as u32).wrapping_sub(header.block.index).saturating_sub(1);
        let took = Duration::from_micros(took.into());
        let asked_when = now.saturating_sub(took);
        self.reordering.on_status(took);
        let allowance = self.reordering.allowance(self.timer.round_trip());
        let (lost_before, mut is_waiting) = (self.lost.len(), false);
        for (slot, &code) in (usize::from(header.slot)..).zip(states) {
            let is_covered = self.awaited(slot, header.round).is_some_and(|it| it.order < asked_at);
            let Some(state) = RoundState::from_code(code).filter(|_| is_covered) else { continue };
            let number = self.number(slot, header.round);
            match state {
                _ if number != self.oldest => {}
                RoundState::Waiting => (self.last_good, self.vain_queries) = (now, 0),
                RoundState::Complete => self.last_status.1 = Symptom::ResultsLost,
                _ => self.last_status.1 = Symptom::DataLost,
            }
            match state {
                RoundState::Missing | RoundState::Waiting
                    if is_after_departure && number == self.oldest =>
                {
                    return Err(Failure::Abandoned);
                }
                RoundState::Waiting => is_waiting = true,
                // The query may have overtaken the data, and the status the result.
                RoundState::Missing if asked_when < self.sent[slot].left_at + allowance => {}
                RoundState::Complete => self.lose(number, now + allowance),
                // Data is answered with the result, or with how the ranks differ.
                RoundState::Missing | RoundState::Mismatched => self.lose(number, now),
            }
        }
        if self.lost.len() > lost_before && !self.is_hopeless() {
            self.timer.restart(now);
        } else if is_waiting {
            self.timer.on_late_peer();
        }
        Ok(())
    }

    fn lose(&mut self, number: u64, due: Duration) {
        let slot = self.place(number).0;
        self.sent[slot].order = u64::MAX;
        self.lost.insert(self.lost.partition_point(|it| it.1 <= due), (number, due));
    }

    /// What is wrong with the share, if it has brought nothing good for `patience`.
    pub fn symptom(&self, patience: Duration, now: Duration) -> Option<Symptom> {
        let (answered_at, symptom) = self.last_status;
        let is_due = self.vain_queries >= DOUBT_QUERIES && now >= self.last_good + patience;
        let has_answers = answered_at > self.last_good && now < answered_at + patience / 2;
        (is_due && !self.is_idle()).then_some(if has_answers { symptom } else { Symptom::Silence })
    }

    /// When [`Exchange::tick`] next has something to do.
    pub fn next_tick(&self) -> Option<Duration> {
        let query = (!self.is_idle()).then(|| self.timer.next_query(self.is_eager()));
        let data = self.window.pacer.wake().or(self.lost.front().map(|&(_, due)| due));
        query.into_iter().chain(data).min()
    }

    pub fn tick(&mut self, now: Duration) {
        if self.is_idle() {
            return;
        }
        let is_eager = self.is_eager();
        if now >= self.timer.next_query(is_eager) {
            self.ask(if is_eager { self.next } else { self.oldest }, now);
        } else if self.has_new_hole && self.timer.may_query(now) {
            self.ask(self.answered, now);
        }
        self.has_new_hole = false;
    }

    /// A path that loses every long packet is not helped by more of them.
    fn is_hopeless(&self) -> bool {
        self.vain_queries >= 2 * DOUBT_QUERIES
    }

    /// Whether it has sent its last block on a lossy path.
    fn is_eager(&self) -> bool {
        (self.next == self.submitted && self.next < self.lossy_until)
            && (self.timer.may_be_eager() && !self.is_hopeless())
    }
}
