//! `report.html`: one file, with no scripts and nothing to fetch. `maud` escapes all text.

mod charts;
mod plot;
mod tables;

use maud::{DOCTYPE, Markup, PreEscaped, html};

use crate::analysis::Timeline;
use crate::baseline::counterpart;
use crate::summary::{Job, Summary};
use crate::units::{Unit, count, rate, size, time};
use crate::{Profile, text};

pub fn render(profile: &Profile, baseline: Option<&Summary>) -> String {
    let summary = &profile.summary;
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { "swml profile" }
                style { (PreEscaped(include_str!("style.css"))) }
            }
            body {
                (heading(summary, baseline))
                @for (number, (job, timeline)) in summary.jobs.iter().zip(&profile.timelines).enumerate() {
                    article id={ "job-" (number) } {
                        (job_report(job, timeline, baseline.and_then(|all| counterpart(job, all))))
                    }
                }
                (footer(summary, baseline))
            }
        }
    };
    page.into_string()
}

fn heading(summary: &Summary, baseline: Option<&Summary>) -> Markup {
    html! {
        h1 { "Profile" }
        p.soft {
            (time(summary.duration_s)) " from " (summary.source) " · "
            (count(summary.sampling.packets_analysed)) " packets analysed"
            @if summary.sampling.sampled { " · " a href="#notes" { "sampled" } }
            @if let Some(baseline) = baseline { " · compared with a recording from " (baseline.source) }
        }
        @if summary.jobs.is_empty() { section { (text::NO_JOBS) } }
        @if summary.jobs.len() > 1 {
            nav { @for (number, job) in summary.jobs.iter().enumerate() {
                a href={ "#job-" (number) } { "Job " (job.name) ", from " (time(job.start_s)) }
            } }
        }
    }
}

fn job_report(job: &Job, timeline: &Timeline, before: Option<&Job>) -> Markup {
    html! {
        h2 { "Job " (job.name) }
        p.soft { (job.outline()) @if let Some(kinds) = job.kinds_text() { br; (kinds) } }
        section { h3 { "Findings" } (findings(job)) (tiles(job)) }
        section {
            h3 { "Slow ranks" }
            p.soft {
                "Some rank is always last. One is marked as slow only if it keeps falling further \
                 behind than read order or a shared core can explain."
            }
            (tables::timing(job, before))
        }
        @if let Some(before) = before {
            section {
                h3 { "Against the baseline" }
                p.soft {
                    "Its findings: "
                    @if before.findings.is_empty() { "none." }
                    @for finding in &before.findings { (finding.headline) " " }
                }
                (tables::comparison(job, before))
            }
        }
        @if !job.calls.is_empty() {
            section { h3 { "Timeline" } (charts::timeline(job, &timeline.calls)) br; (charts::call_durations(job)) }
        }
        section {
            h3 { "Bandwidth" }
            p.soft { "Values that each rank sent to the switch, in steps of " (time(job.interval_s)) "." }
            (charts::bandwidth(job, before))
            (tables::traffic(job, before))
        }
        section {
            h3 { "Who waited for whom" }
            p.soft { "A dark column is a rank that the others waited for. The deepest red is half of the time in calls." }
            div.columns { (matrices(job, before)) }
        }
        section {
            h3 { "Distributions" }
            p.soft { "Each bar reaches up to its label." @if before.is_some() { " Grey is the baseline." } }
            div.columns {
                (charts::times("Slot latency: first contribution to last", &job.slot_latency, before.map(|job| &job.slot_latency)))
                (charts::times("Call duration", &job.call_duration, before.map(|job| &job.call_duration)))
                (charts::sizes("Packet sizes", job, before, |rank| &rank.packet_sizes))
                (charts::sizes("Message sizes", job, before, |rank| &rank.message_sizes))
            }
        }
    }
}

fn findings(job: &Job) -> Markup {
    html! {
        @if job.slow_ranks.is_empty() {
            div.finding.fine[job.call_count > 0] { strong { (job.no_slow_rank_text()) } }
        }
        @for finding in &job.findings {
            div.finding."of-rank"[finding.rank.is_some()] {
                strong { (finding.headline) }
                p { (finding.evidence) }
                p.advice { (finding.advice) }
            }
        }
    }
}

fn tiles(job: &Job) -> Markup {
    let tiles = [
        ("Bandwidth in calls", rate(job.bits_per_s)),
        ("Median call", time(job.call_duration.p50_s)),
        ("Median slot latency", time(job.slot_latency.p50_s)),
        ("p99 slot latency", time(job.slot_latency.p99_s)),
        ("Payload", size(job.payload() as f64)),
        ("Window", count(job.window)),
        ("Slots in use", count(job.slots_in_use)),
    ];
    html! { dl.tiles { @for (label, value) in tiles { div { dt { (label) } dd { (value) } } } } }
}

fn matrices(job: &Job, before: Option<&Job>) -> Markup {
    // The scale is not the largest wait, or a healthy job's noise would look alarming.
    let waits =
        |caption, job: &Job| charts::heat_map(caption, &job.wait_matrix_s, job.busy_s / 2.0, time);
    let Some(before) = before else { return html! { (waits("Time waited", job)) div {} } };
    let subtract = |(now, before): (&Vec<f64>, &Vec<f64>)| {
        now.iter().zip(before).map(|(now, before)| now - before).collect()
    };
    let change: Vec<_> =
        job.wait_matrix_s.iter().zip(&before.wait_matrix_s).map(subtract).collect();
    let full_s = job.busy_s.max(before.busy_s) / 2.0;
    html! {
        (waits("Baseline", before))
        (waits("Current", job))
        (charts::heat_map("Difference", &change, full_s, |wait| Unit::Seconds.show_difference(wait)))
    }
}

fn footer(summary: &Summary, baseline: Option<&Summary>) -> Markup {
    html! {
        @if !summary.cores.is_empty() {
            section {
                h3 { "Load on the switch" }
                p.soft { "The median while jobs were sending. A port counts its busier direction." }
                dl.tiles {
                    (tables::loads("Poll core", &summary.cores, baseline.map_or(&[], |all| &all.cores)))
                    (tables::loads("Port", &summary.ports, baseline.map_or(&[], |all| &all.ports)))
                }
            }
        }
        @if !summary.notes.is_empty() {
            section #notes { h3 { "Notes" } ul { @for note in &summary.notes { li { (note) } } } }
        }
    }
}

impl Job {
    fn is_slow(&self, rank: usize) -> bool {
        self.slow_ranks.iter().any(|slow| slow.rank == rank)
    }
}
