//! The running sums of one job.

use std::collections::BTreeMap;

use rustc_hash::FxHashSet;
use swml_switch::Verdict;

use super::bounded::{BLOCK_LEN, Distribution, Series, Sizes, Thinned};
use super::calls::{Calls, OpenCall};
use super::lateness::{ArrivalSpread, LatenessCounts, lower_median};
use super::losses::Losses;
use super::native_calls::NativeCalls;
use super::rounds::{Round, Rounds};
use super::timeline::{CallSpan, RoundSpan};
use crate::kind::Kind;
use crate::sample::{Counts, Format, JobInfo, Nanos, Sample, seconds};
use crate::spread::Spread;
use crate::units::ratio;

const CALLS_KEPT: usize = 64 * BLOCK_LEN;
const ROUNDS_KEPT: usize = 16 * BLOCK_LEN;

#[derive(Clone, Debug, Default)]
pub struct RankSums {
    /// What the rank sent to the slots that are followed.
    pub seen: Counts,
    /// What it sent to all slots. Only a running switch has counters for this.
    pub counted: Counts,
    pub bits: Series,
    pub packet_sizes: Sizes,
    pub message_sizes: Sizes,
    pub arrived_last: u64,
    pub missed_results: u64,
    pub transfer_s: f64,
    pub waiting_s: f64,
    pub delaying_s: f64,
    /// Slot time that it waited for each other rank.
    pub waited_for: Vec<f64>,
}

/// What is known of a job, apart from the rounds and calls that are under way.
#[derive(Debug, Default)]
pub struct JobSums {
    pub info: JobInfo,
    pub spread: Option<Spread>,
    /// The times of the first packet and of the latest.
    pub span: Option<(Nanos, Nanos)>,
    pub ranks: Vec<RankSums>,
    /// The number of rounds, scaled up from the followed slots to all of them.
    pub results: u64,
    pub slots_in_use: u64,
    /// The values of the longest packet.
    pub payload: u32,
    pub slots_waiting: Series,
    pub slot_latency: Distribution,
    pub rounds: Thinned<RoundSpan>,

    pub call_count: u64,
    pub call_bytes: u64,
    /// The same for one segment of each call, which is all that a packet can take from.
    pub segment_bytes: u64,
    /// The count and the bytes of each kind of call.
    pub kinds: BTreeMap<Kind, (u64, u64)>,
    pub busy: Nanos,
    /// The latest end of any call that has been added.
    busy_until: Nanos,
    pub call_duration: Distribution,
    pub calls: Thinned<CallSpan>,
    pub window_bytes: u64,
    /// How long the median rank took to send a call's first window.
    pub window_burst: Distribution,
    /// The time from one result of a slot to its next.
    pub round_trip: Distribution,

    /// These count who was late with the first packet of a call, with the end of its first window,
    /// and in the rounds after that.
    pub starts: LatenessCounts,
    pub first_windows: LatenessCounts,
    pub later_rounds: LatenessCounts,
    pub losses: Losses,
}

#[derive(Debug, Default)]
pub struct JobAnalysis {
    pub sums: JobSums,
    rounds: Rounds,
    /// A job uses the one for its format.
    calls: Calls,
    native_calls: NativeCalls,
    slots: FxHashSet<u16>,
    /// Packets that wait for the end of their RoCE message to say which call they belong to.
    unplaced_bytes: u64,
    unplaced_starts: Vec<Nanos>,
}

impl JobAnalysis {
    pub fn new(info: JobInfo) -> Self {
        let workers = info.addresses.len();
        let rank = RankSums { waited_for: vec![0.0; workers], ..RankSums::default() };
        let sums = JobSums {
            info,
            ranks: vec![rank; workers],
            starts: LatenessCounts::new(workers),
            first_windows: LatenessCounts::new(workers),
            later_rounds: LatenessCounts::new(workers),
            losses: Losses::new(workers),
            ..JobSums::default()
        };
        Self { sums, unplaced_starts: vec![Nanos::MAX; workers], ..Self::default() }
    }

    /// `sample` stands for `weight` packets.
    pub fn add(&mut self, mut sample: Sample, weight: u64) {
        let sums = &mut self.sums;
        if sample.rank >= sums.ranks.len() {
            return;
        }
        if sample.verdict == Verdict::Probed {
            return self.rounds.note_ticket(sample.slot);
        }
        // Cores hand in their samples at slightly different moments, and a capture's clock can step.
        let (origin, latest) = sums.span.get_or_insert((sample.time, sample.time));
        sample.time = sample.time.max(*latest);
        *latest = sample.time;
        let origin = *origin;
        sums.ranks[sample.rank].add_packet(&sample, origin, weight);
        if sample.verdict == Verdict::SequenceViolation {
            return;
        }
        sums.payload = sums.payload.max(sample.bytes);
        let is_native = sums.info.format == Format::Native;
        if is_native && sample.verdict.is_retransmission() {
            sums.losses.add_native_retransmission(&sample);
        }
        if self.slots.insert(sample.slot) {
            sums.slots_in_use += weight;
        }

        let Some(round) = self.rounds.add(&sample, sums.ranks.len()) else { return };
        sums.add_round(&round, origin, weight);
        self.unplaced_bytes += u64::from(round.bytes) * weight;
        for (start, &arrival) in self.unplaced_starts.iter_mut().zip(round.arrivals) {
            *start = arrival.min(*start);
        }
        if !sample.ends_message {
            return;
        }

        let place = match sums.info.format {
            Format::Tofino => self.calls.place(&round, sums.info.transport),
            Format::Native => self.native_calls.place(&round),
        };
        let (call, bytes) = (place.call, std::mem::take(&mut self.unplaced_bytes));
        call.bytes += bytes;
        call.end = sample.time;
        for (rank, start) in call.ranks.iter_mut().zip(&mut self.unplaced_starts) {
            rank.start = rank.start.min(std::mem::replace(start, Nanos::MAX));
            call.start = call.start.min(rank.start);
        }

        let ready = place.released.unwrap_or(call.start);
        let spread = ArrivalSpread::of(round.arrivals, Some(ready), 0);
        let is_lost = match sums.info.format {
            Format::Tofino => sums.losses.add(&round, spread, place.send_order, call.slots),
            Format::Native => sums.losses.add_native(&round, spread, place.send_order, weight),
        };
        call.cycles += sample.time - ready;
        for (rank, &arrival) in call.ranks.iter_mut().zip(round.arrivals) {
            rank.waiting += sample.time - arrival;
            rank.delaying += spread.lag(arrival);
            if arrival <= call.first_result {
                rank.sent_ahead = rank.sent_ahead.max(arrival);
            }
            if place.released.is_none() && !is_lost {
                rank.window_sent = rank.window_sent.max(arrival);
            }
        }
        if place.released.is_none() {
            call.window_bytes += bytes;
        } else if !is_lost {
            sums.round_trip.record(sample.time - ready);
            let in_step = if round.is_alone { weight.min(call.slots) } else { call.slots };
            sums.later_rounds.add(round.arrivals, spread, 1.0 / in_step as f64);
        }
        if let Some(closed) = place.closed {
            sums.add_call(&closed);
        }
    }

    /// Ends what is under way, because packets were missed or no more will come.
    pub fn interrupt(&mut self) {
        self.rounds = Rounds::default();
        self.unplaced_bytes = 0;
        self.unplaced_starts.fill(Nanos::MAX);
        let native = std::mem::take(&mut self.native_calls).into_open();
        for call in std::mem::take(&mut self.calls).into_open().chain(native) {
            self.sums.add_call(&call);
        }
    }
}

impl RankSums {
    fn add_packet(&mut self, sample: &Sample, origin: Nanos, weight: u64) {
        self.seen.packets += 1;
        self.seen.bytes += u64::from(sample.bytes);
        self.seen.retransmissions += u64::from(sample.verdict.is_retransmission());
        self.seen.sequence_violations += u64::from(sample.verdict == Verdict::SequenceViolation);
        self.bits.add(sample.time - origin, (u64::from(sample.bytes) * 8 * weight) as f64);
        if sample.bytes == 0 && sample.operation.pattern.is_gather() {
            return;
        }
        self.packet_sizes.add(sample.bytes, weight);
        if let Some(length) = sample.opens_message {
            self.message_sizes.add(length, weight);
        }
    }
}

impl JobSums {
    fn add_round(&mut self, round: &Round<'_>, origin: Nanos, weight: u64) {
        let (first, last) = (round.first_arrival, round.last.time);
        self.results += weight;
        self.slot_latency.record(last - first);
        self.slots_waiting.add_span(first - origin, last - origin, weight as f64);
        let span = || RoundSpan { slot: round.last.slot, arrivals: round.arrivals.to_vec() };
        self.rounds.offer(ROUNDS_KEPT, span);

        for (rank, sums) in self.ranks.iter_mut().enumerate() {
            sums.missed_results += weight * u64::from(round.missed_result >> rank & 1 == 1);
        }

        // Ranks of one burst have the same time. Which of them was read last means nothing.
        let last_ranks = || (0..round.arrivals.len()).filter(|&rank| round.arrivals[rank] == last);
        let tied = last_ranks().count();
        if tied == 1 && first < last {
            self.ranks[round.last.rank].arrived_last += weight;
        }
        for (rank, &arrival) in self.ranks.iter_mut().zip(round.arrivals) {
            if arrival < last {
                let part = ((last - arrival) * weight) as f64 / tied as f64;
                last_ranks().for_each(|other| rank.waited_for[other] += part);
            }
        }
    }

    fn add_call(&mut self, call: &OpenCall) {
        // Native calls can be in flight together, and the time that they share counts once.
        let from = match self.info.format {
            Format::Tofino => call.start,
            Format::Native => self.busy_until.clamp(call.start, call.end),
        };
        self.busy_until = self.busy_until.max(call.end);
        let duration = call.end - from;
        // Slots wait side by side, so their time is scaled down to wall-clock time.
        let to_wall = |time: Nanos| seconds(duration) * ratio(time as f64, call.cycles as f64);
        for (sums, rank) in self.ranks.iter_mut().zip(&call.ranks) {
            let present = seconds(call.end - rank.start.max(from));
            let waiting = to_wall(rank.waiting).min(present);
            sums.waiting_s += waiting;
            sums.transfer_s += present - waiting;
            sums.delaying_s += to_wall(rank.delaying);
        }

        let starts: Vec<_> = call.ranks.iter().map(|rank| rank.start).collect();
        if call.is_whole {
            let sent: Vec<_> = call.ranks.iter().map(|r| r.window_sent.max(r.start)).collect();
            let burst = lower_median(sent.iter().zip(&starts).map(|(sent, start)| sent - start));
            let opening = match self.info.format {
                Format::Tofino => burst,
                Format::Native => opening_burst(call),
            };
            self.starts.add(&starts, ArrivalSpread::of(&starts, call.ready, opening), 1.0);
            self.first_windows.add(&sent, ArrivalSpread::of(&sent, call.ready, burst), 1.0);
            self.window_burst.record(burst);
        }

        let (number, kind) = (self.call_count, Kind::of(call.operation, self.info.format));
        let (count, bytes) = self.kinds.entry(kind.clone()).or_default();
        (*count, *bytes) = (*count + 1, *bytes + call.bytes);
        self.calls.offer(CALLS_KEPT, || CallSpan {
            number,
            kind,
            starts,
            end: call.end,
            bytes: call.bytes,
        });
        self.call_count += 1;
        self.call_bytes += call.bytes;
        self.segment_bytes += call.bytes / u64::from(call.operation.pattern.segments());
        self.busy += duration;
        self.call_duration.record(call.end - call.start);
        self.window_bytes = self.window_bytes.max(call.window_bytes);
    }
}

/// How long the median rank sent before it needed a result. A congestion window may be smaller than
/// the slots, and the rest of the first window then includes the wait for the last rank to start.
fn opening_burst(call: &OpenCall) -> Nanos {
    let mut ranks = call.ranks.clone();
    ranks.sort_by_key(|rank| rank.start);
    ranks.truncate((ranks.len() - 1).max(1));
    lower_median(ranks.iter().map(|rank| rank.sent_ahead.saturating_sub(rank.start)))
}
