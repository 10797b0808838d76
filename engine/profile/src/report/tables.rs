//! The report's tables.

use maud::{Markup, html};

use super::plot::legend;
use crate::baseline::{Figure, JOB_FIGURES, RANK_FIGURES};
use crate::summary::{Cause, Job, Load, Rank};
use crate::units::{Unit, percent, ratio, time};

/// This many of [`RANK_FIGURES`], from the first on, say who is slow. The others are about traffic.
const TIMING_FIGURES: usize = 5;

fn label(cause: Cause) -> &'static str {
    match cause {
        Cause::LateStart => "late start",
        Cause::SlowLink => "slow link",
        Cause::Loss => "loss",
        Cause::Silent => "silent",
        _ => "",
    }
}

/// The table of where each rank's time went. Slow ranks come first.
pub fn timing(job: &Job, before: Option<&Job>) -> Markup {
    let slow = job.slow_ranks.iter().map(|slow| &job.ranks[slow.rank]);
    let ranks = slow.chain(job.ranks.iter().filter(|rank| !job.is_slow(rank.rank)));
    let figures = &RANK_FIGURES[..TIMING_FIGURES];
    html! {
        div.scroll { table.timing {
            thead { tr {
                th { "Rank" } th.text { "Address" } th.text { "Cause" }
                @for figure in figures { th { (figure.label) } }
                th.text { "Where its time went" }
            } }
            tbody { @for rank in ranks {
                @let finding = job.findings.iter().find(|finding| finding.rank == Some(rank.rank));
                tr.slow[job.is_slow(rank.rank)] {
                    th { (rank.rank) }
                    td.text { (rank.address) }
                    td.text.cause { (finding.map_or("", |finding| label(finding.cause))) }
                    (cells(figures, rank, before))
                    td { (time_split(job, rank)) }
                }
            } }
        } }
        (legend(&[("transfer", "transfer"), ("waiting", "waiting for other ranks"), ("idle", "idle: outside calls")]))
    }
}

pub fn traffic(job: &Job, before: Option<&Job>) -> Markup {
    let figures = &RANK_FIGURES[TIMING_FIGURES..];
    html! {
        div.scroll { table {
            thead { tr { th { "Rank" } @for figure in figures { th { (figure.label) } } } }
            tbody { @for rank in &job.ranks {
                tr.slow[job.is_slow(rank.rank)] { th { (rank.rank) } (cells(figures, rank, before)) }
            } }
        } }
    }
}

fn cells(figures: &[Figure<Rank>], rank: &Rank, before: Option<&Job>) -> Markup {
    let before = before.and_then(|job| job.ranks.get(rank.rank));
    html! {
        @for Figure { unit, value, .. } in figures {
            td {
                (unit.show(value(rank)))
                @if let Some(before) = before {
                    small { "was " (unit.show(value(before))) }
                    small { (unit.show_difference(value(rank) - value(before))) }
                }
            }
        }
    }
}

fn time_split(job: &Job, rank: &Rank) -> Markup {
    let parts = [("transfer", rank.transfer_s), ("waiting", rank.waiting_s), ("idle", rank.idle_s)];
    html! {
        div.split { @for (class, part) in parts {
            @let share = percent(ratio(part, job.duration_s));
            span class=(class) style={ "width:" (share) } title={ (class) ": " (time(part)) ", " (share) } {}
        } }
    }
}

pub fn comparison(job: &Job, before: &Job) -> Markup {
    html! {
        div.columns { @for figures in JOB_FIGURES.chunks(JOB_FIGURES.len().div_ceil(2)) {
            div.scroll { table {
                thead { tr { th {} th { "Baseline" } th { "Current" } th { "Difference" } } }
                tbody { @for Figure { label, unit, value, .. } in figures {
                    tr {
                        th { (label) }
                        td { (unit.show(value(before))) }
                        td { (unit.show(value(job))) }
                        td { (unit.show_difference(value(job) - value(before))) }
                    }
                } }
            } }
        } }
    }
}

pub fn loads(kind: &str, loads: &[Load], before: &[Load]) -> Markup {
    html! {
        @for load in loads {
            div {
                dt { (kind) " " (load.name) }
                dd { (percent(load.busy_share)) }
                @if let Some(before) = before.iter().find(|before| before.name == load.name) {
                    @let change = load.busy_share - before.busy_share;
                    dt { "was " (percent(before.busy_share)) ", " (Unit::Share.show_difference(change)) }
                }
            }
        }
    }
}
