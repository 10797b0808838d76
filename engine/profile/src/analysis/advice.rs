//! Turns figures into findings: what is wrong, how we know, and what to do.

mod loss;

use loss::{loses_results, loss_everywhere, lossy_path};
use swml_wire::native::MXFP8_GROUP;

use super::job::JobSums;
use super::lateness::Lateness;
use crate::sample::seconds;
use crate::summary::{Cause, Collective, Finding, Format, Job, Load, SlowRank};
use crate::units::{count, percent, rate, ratio, size, time};

/// A rank that costs less than this share of the time in calls is not worth a look.
const MIN_WAIT_SHARE: f64 = 0.03;
/// A port or core is saturated from this busy share on.
const SATURATED: f64 = 0.9;
/// A window below this is unusually small. It is a quarter of the stock worker's default.
const MODEST_WINDOW: u64 = 64;
/// The largest payload of the stock worker.
const FULL_PAYLOAD: u64 = 1024;

/// The load on the ports and cores, which all jobs share. A capture tells nothing of it.
#[derive(Debug, Default)]
pub struct SwitchLoad {
    pub ports: Vec<Load>,
    pub cores: Vec<Load>,
}

/// Fills in the job's findings and slow ranks, the costliest first.
pub fn advise(job: &mut Job, sums: &JobSums, switch: &SwitchLoad) {
    let mut ranks: Vec<_> = job.ranks.iter().collect();
    ranks.sort_by(|a, b| b.others_waited_s.total_cmp(&a.others_waited_s));

    let (mut findings, mut slow_ranks) = (Vec::new(), Vec::new());
    for rank in ranks {
        let mut matters = rank.others_waited_s > MIN_WAIT_SHARE * job.busy_s;
        let mut causes = if matters { late_rank(job, sums, rank.rank) } else { Vec::new() };
        let loss = lossy_path(job, sums, rank.rank, !causes.is_empty());
        if loss.is_some() && (job.format == Format::Native || loses_results(job, sums, rank.rank)) {
            // Its repairs make it late within calls, and its losses slow the others without a wait.
            causes.retain(|finding| finding.cause != Cause::SlowLink);
            matters = true;
        }
        causes.extend(loss);
        if let Some(finding) = causes.first().filter(|_| matters) {
            slow_ranks.push(SlowRank {
                rank: rank.rank,
                cause: finding.cause,
                arrived_last: rank.arrived_last,
                arrived_last_share: rank.arrived_last_share,
                others_waited_s: rank.others_waited_s,
            });
        }
        findings.extend(causes);
        findings.extend((rank.counts.packets == 0).then(|| silent(rank.rank)));
    }

    if findings.iter().all(|finding| finding.cause != Cause::Loss) {
        findings.extend(loss_everywhere(job, sums));
    }
    findings.extend(switch.ports.iter().filter_map(saturated_port));
    findings.extend(switch.cores.iter().filter_map(|core| saturated_core(core, job, sums)));
    // Any of the above stretches the round trip, and a larger window is no cure for them.
    if findings.is_empty() {
        findings.extend(small_window(job, sums, switch));
    }
    findings.extend(small_packets(job, sums));
    (job.findings, job.slow_ranks) = (findings, slow_ranks);
}

fn late_rank(job: &Job, sums: &JobSums, rank: usize) -> Vec<Finding> {
    let start = sums.starts.of_rank(rank);
    // Calls of one window have no later rounds. There a slow link starts on time and falls behind.
    let throughout = (sums.later_rounds.of_rank(rank))
        .or_else(|| sums.first_windows.of_rank(rank).filter(|_| start.is_none()));
    // A slow link delays the first packet as it does the others.
    let start =
        start.filter(|start| throughout.is_none_or(|later| start.lag_s > 3.0 * later.lag_s));

    let has_later_rounds = sums.later_rounds.trials >= 1.0;
    let start = start.map(|lateness| late_start(job, rank, lateness, has_later_rounds));
    start.into_iter().chain(throughout.map(|lateness| slow_link(job, rank, lateness))).collect()
}

fn cost(job: &Job, rank: usize) -> String {
    let waited_s = job.ranks[rank].others_waited_s;
    let share = percent(ratio(waited_s, job.busy_s));
    format!("The others waited {} for it, {share} of the time in calls.", time(waited_s))
}

fn late_start(job: &Job, rank: usize, lateness: Lateness, has_later_rounds: bool) -> Finding {
    let caveat = match has_later_rounds {
        true => "",
        false => " These calls fit in one window, so a long path would look the same.",
    };
    Finding {
        cause: Cause::LateStart,
        rank: Some(rank),
        headline: format!("Rank {rank} starts late, which points to slow compute."),
        evidence: format!(
            "In {} of {} calls its first packet came late, by {} on average. {}",
            count(lateness.late as u64),
            count(lateness.trials as u64),
            time(lateness.lag_s),
            cost(job, rank)
        ),
        advice: format!(
            "Look at what it does between calls: its share of the work, its input, and what else \
             runs on its host.{caveat}"
        ),
    }
}

fn slow_link(job: &Job, rank: usize, lateness: Lateness) -> Finding {
    Finding {
        cause: Cause::SlowLink,
        rank: Some(rank),
        headline: format!("Rank {rank} is slow throughout its calls, which points to a slow link."),
        evidence: format!(
            "After a call had begun, it was late in {} of the round trips, by {} on average. {}",
            percent(lateness.late / lateness.trials),
            time(lateness.lag_s),
            cost(job, rank)
        ),
        advice: "Check its link's speed, other traffic on its path, and whether its sending \
                 threads have cores to themselves."
            .into(),
    }
}

fn silent(rank: usize) -> Finding {
    Finding {
        cause: Cause::Silent,
        rank: Some(rank),
        headline: format!("Rank {rank} sent nothing."),
        evidence: "Other ranks sent packets, and no slot completes without it.".into(),
        advice: "`swml show waiting` says what is known of it. A capture must hold every rank."
            .into(),
    }
}

fn saturated_port(port: &Load) -> Option<Finding> {
    (port.busy_share >= SATURATED).then(|| Finding {
        cause: Cause::SaturatedPort,
        rank: None,
        headline: format!("Port {} is saturated.", port.name),
        evidence: format!("Under traffic it ran at {} of its speed.", percent(port.busy_share)),
        advice: "Workers on one port share its speed. Give the switch more ports, or faster ones."
            .into(),
    })
}

fn saturated_core(core: &Load, job: &Job, sums: &JobSums) -> Option<Finding> {
    // A native payload fills its path's MTU unless it was told not to.
    let could_be_larger = job.format == Format::Tofino || has_small_packets(job, sums);
    let last_resort = if could_be_larger { "use larger packets" } else { "run fewer jobs at once" };
    (core.busy_share >= SATURATED).then(|| Finding {
        cause: Cause::SaturatedCore,
        rank: None,
        headline: format!("Poll core {} is saturated.", core.name),
        evidence: format!("Under traffic it was busy {} of the time.", percent(core.busy_share)),
        advice: format!(
            "Give the daemon more cores with --cores, keep other work off them, or {last_resort}."
        ),
    })
}

fn small_window(job: &Job, sums: &JobSums, switch: &SwitchLoad) -> Option<Finding> {
    // A window holds back only calls that are several times as long.
    if sums.later_rounds.trials < 3.0 * job.call_count as f64 {
        return None;
    }
    // An all-gather's requests leave at once, and the link then fills with results, which go unseen.
    let gathers = job.kinds.iter().filter(|total| total.kind.collective == Collective::AllGather);
    if 4 * gathers.map(|total| total.bytes).sum::<u64>() > sums.call_bytes {
        return None;
    }
    // After a loss, or while slots are to spare, the congestion window holds a native job back.
    let has_losses = job.ranks.iter().any(|rank| rank.losses > 0);
    if job.format == Format::Native && (has_losses || 2 * job.window < job.slots_in_use) {
        return None;
    }
    let round_trip = |quantile| sums.round_trip.quantile(quantile).map(seconds);
    let (short, usual, long) = (round_trip(0.1)?, round_trip(0.5)?, round_trip(0.9)?);
    let busiest = |loads: &[Load]| loads.iter().map(|load| load.busy_share).reduce(f64::max);
    let sending = sums.window_burst.quantile(0.5).map(|burst| ratio(seconds(burst), usual));
    let on_the_wire = sending.into_iter().chain(busiest(&switch.ports)).reduce(f64::max);
    let used = on_the_wire.or(busiest(&switch.cores))?;

    // Hosts that are short of CPU also leave the wire idle. Unlike a long path, they do so
    // unevenly, so a window of a usual size is reported only if the round trip is steady.
    let switch_busy = busiest(&switch.cores).unwrap_or(used * job.workers as f64);
    let is_long_path = used < 0.1 && switch_busy < 0.25 && long < 1.25 * short;
    let is_small = if job.window < MODEST_WINDOW { used < 0.5 } else { is_long_path };
    is_small.then(|| Finding {
        cause: Cause::SmallWindow,
        rank: None,
        headline: "The window is too small for the round trip.".into(),
        evidence: format!(
            "With a window of {} packets and a round trip of {}, a rank cannot exceed {}. It \
             sends for {} of each round trip, and waits for the rest.",
            count(job.window),
            time(usual),
            rate(ratio(sums.window_bytes as f64 * 8.0, usual)),
            percent(used)
        ),
        advice: format!(
            "Try a window of {}: {}--window.",
            count((job.window * 4).max(MODEST_WINDOW)),
            match job.format {
                Format::Tofino => "max_outstanding_packets in switchml.cfg, or ",
                Format::Native => "give every rank that ",
            }
        ),
    })
}

fn has_small_packets(job: &Job, sums: &JobSums) -> bool {
    let (payload, largest) = (job.payload(), u64::from(sums.info.largest_payload));
    let calls_fill_larger = sums.segment_bytes >= largest * job.call_count.max(1);
    // MXFP8 fills a payload only to within a group.
    payload + (MXFP8_GROUP as u64) < FULL_PAYLOAD && 2 * payload <= largest && calls_fill_larger
}

fn small_packets(job: &Job, sums: &JobSums) -> Option<Finding> {
    let (payload, largest) = (job.payload(), u64::from(sums.info.largest_payload));
    has_small_packets(job, sums).then(|| Finding {
        cause: Cause::SmallPackets,
        rank: None,
        headline: "The packets are small, and larger ones would fit.".into(),
        evidence: format!(
            "They carry {} of values, where the switch can take {}. That is {} times as many \
             packets for the same data.",
            size(payload as f64),
            size(largest as f64),
            largest / payload.max(1)
        ),
        advice: match job.format {
            Format::Tofino => {
                "Raise the payload: packet_numel in switchml.cfg counts values of 4 bytes. A \
                 Tofino needs its folded pipe for 1024 B."
            }
            Format::Native => {
                "Leave --payload out on every rank. If none has it, a rank's path has a small MTU: \
                 raise that."
            }
        }
        .into(),
    })
}
