//! Turns a job's running sums into its summary.

use std::cmp::Reverse;

use super::advice::{self, SwitchLoad};
use super::job::{JobSums, RankSums};
use super::timeline::{CallSpan, Timeline};
use crate::sample::seconds;
use crate::summary::{Call, Job, KindTotal, Rank};
use crate::units::ratio;

/// Returns `None` if the job sent no packet.
pub fn summarise(mut sums: JobSums, switch: &SwitchLoad) -> Option<(Job, Timeline)> {
    let (start, end) = sums.span?;
    let duration_s = seconds(end - start);
    let timeline = Timeline {
        calls: std::mem::take(&mut sums.calls).into_vec(),
        rounds: std::mem::take(&mut sums.rounds).into_vec(),
    };

    let ranks: Vec<_> = (sums.ranks.iter_mut().enumerate())
        .map(|(rank, own)| {
            // Calls that overlap would count some time twice.
            let fit = ratio(duration_s, own.transfer_s + own.waiting_s).min(1.0);
            (own.transfer_s, own.waiting_s) = (own.transfer_s * fit, own.waiting_s * fit);
            Rank {
                rank,
                address: sums.info.addresses[rank].clone(),
                counts: own.seen.combine(own.counted, u64::max),
                losses: sums.losses.counts[rank],
                arrived_last: own.arrived_last,
                arrived_last_share: ratio(own.arrived_last as f64, sums.results as f64),
                others_waited_s: own.delaying_s,
                transfer_s: own.transfer_s,
                waiting_s: own.waiting_s,
                idle_s: (duration_s - own.transfer_s - own.waiting_s).max(0.0),
                bits_per_s: own.bits.rates(end - start),
                packet_sizes: own.packet_sizes.counts(),
                message_sizes: own.message_sizes.counts(),
            }
        })
        .collect();

    let slots_waiting = sums.slots_waiting.rates(end - start);
    let mut job = Job {
        name: sums.info.name.clone(),
        port: sums.info.port,
        transport: sums.info.transport,
        format: sums.info.format,
        workers: ranks.len(),
        share: sums.spread.as_ref().map(|spread| spread.share),
        findings: Vec::new(),
        slow_ranks: Vec::new(),
        start_s: seconds(start),
        duration_s,
        busy_s: seconds(sums.busy),
        bits_per_s: ratio(sums.call_bytes as f64 * 8.0, seconds(sums.busy)),
        call_count: sums.call_count,
        kinds: kinds(&sums),
        slot_latency: sums.slot_latency.percentiles(),
        call_duration: sums.call_duration.percentiles(),
        slots_in_use: sums.slots_in_use,
        payload_bytes: sums.payload.into(),
        window: sums.window_bytes.div_ceil(sums.payload.max(1).into()),
        interval_s: seconds(sums.slots_waiting.interval()),
        slots_waiting,
        ranks,
        wait_matrix_s: sums.ranks.iter().map(waits).collect(),
        calls: timeline.calls.iter().map(call).collect(),
        comparison: Vec::new(),
    };
    advice::advise(&mut job, &sums, switch);
    Some((job, timeline))
}

/// A rank's waiting time, shared out among those that it waited for.
fn waits(rank: &RankSums) -> Vec<f64> {
    let total = rank.waited_for.iter().sum();
    rank.waited_for.iter().map(|&part| rank.waiting_s * ratio(part, total)).collect()
}

fn kinds(sums: &JobSums) -> Vec<KindTotal> {
    let mut kinds: Vec<_> = (sums.kinds.iter())
        .map(|(kind, &(count, bytes))| KindTotal { kind: kind.clone(), count, bytes })
        .collect();
    kinds.sort_by_key(|total| Reverse(total.bytes));
    kinds
}

fn call(span: &CallSpan) -> Call {
    let duration_s = seconds(span.end - span.start());
    Call {
        number: span.number,
        kind: span.kind.clone(),
        start_s: seconds(span.start()),
        duration_s,
        bytes: span.bytes,
        bits_per_s: ratio(span.bytes as f64 * 8.0, duration_s),
    }
}

impl Job {
    /// The size of a full packet's values. An older summary has it only as its commonest size.
    pub(crate) fn payload(&self) -> u64 {
        let sizes = self.ranks.iter().flat_map(|rank| &rank.packet_sizes);
        let commonest = || sizes.max_by_key(|size| size.count).map_or(0, |size| size.bytes);
        if self.payload_bytes > 0 { self.payload_bytes } else { commonest() }
    }
}
