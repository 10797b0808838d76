//! The report's drawings.

use maud::{Markup, html};

use super::plot::{HALF, Plot, WIDE, largest, legend, tidy};
use crate::analysis::{BLOCK_LEN, CallSpan};
use crate::sample::seconds;
use crate::summary::{Bucket, Job, Percentiles, Rank, SizeCount};
use crate::units::{Unit, count, percent, rate, ratio, size, time};

/// A block of consecutive calls from the middle of the recording, with a row for each rank.
pub fn timeline(job: &Job, calls: &[CallSpan]) -> Markup {
    let block = calls.chunks(BLOCK_LEN).nth(calls.len() / BLOCK_LEN / 2).unwrap_or_default();
    let (Some(first), Some(last)) = (block.first(), block.last()) else { return html! {} };
    let rows = job.workers as f64;
    let row_height = (400.0 / rows).clamp(4.0, 24.0);
    let plot =
        Plot::new(WIDE, rows * row_height, (seconds(first.start()), seconds(last.end)), rows);
    let label_every = (14.0 / row_height).ceil() as usize;

    let drawing = html! {
        (plot.time_axis())
        @for rank in 0..job.workers {
            @let y = (rows - rank as f64 - 0.85, rows - rank as f64 - 0.15);
            @if rank % label_every == 0 {
                (plot.label_beside(y.0 + 0.35, &format!("rank {rank}"), job.is_slow(rank)))
            }
            @for call in block {
                @let [start, joined, end] = [call.starts[rank], call.all_started(), call.end].map(seconds);
                @let hint = format!(
                    "rank {rank}, call {}, {}: {}, began {} after the first rank",
                    call.number, call.kind, size(call.bytes as f64), time(start - seconds(call.start()))
                );
                @if start < joined { (plot.bar("waiting", (start, joined), y, &hint)) }
                (plot.bar("transfer", (joined, end), y, &hint))
            }
        }
    };
    html! {
        figure {
            figcaption {
                "Calls " (first.number) " to " (last.number) ", from " (time(seconds(first.start())))
                " into the recording. For the rest, open trace.json in Perfetto."
            }
            (plot.draw("Calls of each rank over time", drawing))
            (legend(&[("waiting", "waiting for other ranks to start"), ("transfer", "all ranks in the call")]))
        }
    }
}

/// Every listed call, as a bar as tall as it was long.
pub fn call_durations(job: &Job) -> Markup {
    let longest = largest(job.calls.iter().map(|call| call.duration_s));
    let plot = Plot::new(WIDE, 70.0, (job.start_s, job.start_s + job.duration_s), longest);
    let drawing = html! {
        (plot.time_axis()) (plot.value_axis(Unit::Seconds))
        @for call in &job.calls {
            @let hint = format!(
                "call {}, {}: {} in {}, {}",
                call.number, call.kind, size(call.bytes as f64), time(call.duration_s), rate(call.bits_per_s)
            );
            @let x = (call.start_s, call.start_s + call.duration_s * 0.85);
            (plot.bar("transfer", x, (0.0, call.duration_s), &hint))
        }
    };
    html! {
        figure {
            figcaption { "The duration of each call, from the job's first packet to its last." }
            (plot.draw("Duration of each call", drawing))
        }
    }
}

pub fn bandwidth(job: &Job, before: Option<&Job>) -> Markup {
    let jobs = || before.into_iter().chain([job]);
    let rates = jobs().flat_map(|job| &job.ranks).flat_map(|rank| &rank.bits_per_s);
    let end = largest(jobs().map(|job| job.slots_waiting.len() as f64 * job.interval_s));
    let plot = Plot::new(WIDE, 150.0, (0.0, end), largest(rates.copied()));
    let line = |class, job: &Job, rank: &Rank, hint: &str| {
        let steps = (0_u32..).map(|step| f64::from(step) * job.interval_s);
        let corners = steps.zip(&rank.bits_per_s);
        plot.line(class, corners.flat_map(|(x, &y)| [(x, y), (x + job.interval_s, y)]), hint)
    };
    // Slow ranks are drawn last, on top.
    let mut ranks: Vec<_> = job.ranks.iter().collect();
    ranks.sort_by_key(|rank| job.is_slow(rank.rank));

    let drawing = html! {
        (plot.time_axis()) (plot.value_axis(Unit::BitsPerSecond))
        @if let Some((before, rank)) = before.and_then(|job| Some((job, job.ranks.first()?))) {
            (line("before", before, rank, "rank 0 in the baseline"))
        }
        @for rank in ranks {
            @let class = if job.is_slow(rank.rank) { "slow" } else { "" };
            (line(class, job, rank, &format!("rank {}", rank.rank)))
        }
    };
    let mut entries = vec![("transfer", "a rank")];
    entries.extend((!job.slow_ranks.is_empty()).then_some(("more", "a slow rank")));
    entries.extend(before.map(|_| ("before", "rank 0 in the baseline")));
    html! { (plot.draw("Bandwidth of each rank over time", drawing)) (legend(&entries)) }
}

/// A matrix of waits, or of their changes. A wait of `full_s` has the deepest colour.
pub fn heat_map(
    caption: &str,
    matrix: &[Vec<f64>],
    full_s: f64,
    unit: fn(f64) -> String,
) -> Markup {
    const LEFT: f64 = 58.0;
    const TOP: f64 = 22.0;
    let ranks = matrix.len() as f64;
    let width = (HALF - LEFT) / ranks;
    let height = width.min(34.0);
    let label_every = (22.0 / width).ceil() as usize;
    let x = |rank: usize, part: f64| tidy(LEFT + (rank as f64 + part) * width);
    let y = |rank: usize, part: f64| tidy(TOP + (rank as f64 + part) * height);
    let gap = if width > 12.0 { 2.0 } else { 0.0 };

    html! {
        figure {
            h4 { (caption) }
            svg viewBox={ "0 0 " (HALF) " " (y(matrix.len(), 0.0)) } role="img" aria-label=(caption) {
                rect.idle x=(LEFT) y=(TOP) width=(HALF - LEFT - gap) height=(ranks * height - gap) opacity="0.3" {}
                @for rank in (0..matrix.len()).step_by(label_every) {
                    text x=(x(rank, 0.5)) y=(TOP - 7.0) text-anchor="middle" {
                        @if width > 50.0 { "for " } (rank)
                    }
                    text x=(LEFT - 8.0) y=(y(rank, 0.5) + 3.0) text-anchor="end" { "rank " (rank) }
                }
                @for (waiter, row) in matrix.iter().enumerate() {
                    @for (awaited, &wait) in row.iter().enumerate().filter(|(_, wait)| **wait != 0.0) {
                        @let depth = ratio(wait.abs(), full_s).min(1.0);
                        rect class=(if wait < 0.0 { "less" } else { "more" })
                            x=(x(awaited, 0.0)) y=(y(waiter, 0.0)) opacity=(format!("{depth:.2}"))
                            width=(tidy(width - gap)) height=(tidy(height - gap)) {
                            title { (waiter) " for " (awaited) ": " (unit(wait)) }
                        }
                        @if width > 55.0 {
                            text.value.inverse[depth > 0.7] x=(x(awaited, 0.5)) y=(y(waiter, 0.5) + 3.0)
                                text-anchor="middle" { (unit(wait)) }
                        }
                    }
                }
            }
        }
    }
}

pub fn times(caption: &str, now: &Percentiles, before: Option<&Percentiles>) -> Markup {
    let buckets = |times: &Percentiles| {
        let exponent = |bucket: &Bucket| (bucket.up_to_s * 1e6).log2().round() as i32;
        times.histogram.iter().map(|bucket| (exponent(bucket), bucket.count)).collect::<Vec<_>>()
    };
    let label = |exponent| time(2_f64.powi(exponent) / 1e6);
    html! {
        figure {
            h4 { (caption) }
            (histogram(caption, &buckets(now), &before.map(buckets).unwrap_or_default(), label))
            figcaption {
                "median " (time(now.p50_s)) " · p90 " (time(now.p90_s)) " · p99 " (time(now.p99_s))
                " · longest " (time(now.max_s))
            }
        }
    }
}

/// The sizes of all ranks together.
pub fn sizes(
    caption: &str,
    job: &Job,
    before: Option<&Job>,
    of: fn(&Rank) -> &[SizeCount],
) -> Markup {
    let buckets = |job: &Job| {
        let bucket = |size: &SizeCount| (size.bytes.max(1).ilog2() as i32, size.count);
        job.ranks.iter().flat_map(of).map(bucket).collect::<Vec<_>>()
    };
    let label = |exponent| size(2_f64.powi(exponent));
    html! {
        figure {
            h4 { (caption) }
            (histogram(caption, &buckets(job), &before.map(buckets).unwrap_or_default(), label))
        }
    }
}

/// Draws shares of the whole, in buckets that are named by their power of two.
fn histogram(
    caption: &str,
    now: &[(i32, u64)],
    before: &[(i32, u64)],
    label: impl Fn(i32) -> String,
) -> Markup {
    let exponents = || now.iter().chain(before).map(|&(exponent, _)| exponent.clamp(0, 64));
    let (Some(low), Some(high)) = (exponents().min(), exponents().max()) else {
        return html! { p.soft { "Nothing was measured." } };
    };
    let margin = (7 - (high - low)).max(0) / 2;
    let range = (low - margin).max(0)..=high + margin;
    let share = |buckets: &[(i32, u64)], exponent| {
        let counts = |wanted: &dyn Fn(i32) -> bool| -> f64 {
            buckets.iter().filter(|bucket| wanted(bucket.0)).map(|bucket| bucket.1 as f64).sum()
        };
        let own = counts(&|other| other == exponent);
        (own, ratio(own, counts(&|_| true)))
    };
    let tallest = largest(range.clone().flat_map(|at| [share(now, at).1, share(before, at).1]));
    let edges = (f64::from(*range.start()) - 0.5, f64::from(*range.end()) + 0.5);
    let plot = Plot::new(HALF, 90.0, edges, tallest);
    let middle = if before.is_empty() { -0.42 } else { 0.0 };

    let drawing = html! {
        (plot.value_axis(Unit::Share))
        @for exponent in range.clone().step_by(range.clone().count().div_ceil(7)) {
            (plot.label_below(exponent.into(), &label(exponent)))
        }
        @for exponent in range {
            @for (class, buckets, x) in [("before", before, (-0.42, 0.0)), ("transfer", now, (middle, 0.42))] {
                @let (number, share) = share(buckets, exponent);
                @let at = f64::from(exponent);
                @let hint = format!("up to {}: {} ({})", label(exponent), count(number as u64), percent(share));
                @if number > 0.0 { (plot.bar(class, (at + x.0, at + x.1), (0.0, share), &hint)) }
            }
        }
    };
    plot.draw(caption, drawing)
}
