//! `trace.json`, in Chrome's trace event format: a process for each job, a thread for each rank.

use std::io::{self, Write};

use serde_json::{Value, json};

use crate::Profile;
use crate::analysis::{RoundSpan, Timeline};
use crate::sample::Nanos;
use crate::summary::Job;

pub fn write(profile: &Profile, out: &mut dyn Write) -> io::Result<()> {
    write!(out, r#"{{"displayTimeUnit":"ns","traceEvents":["#)?;
    let mut trace = Trace { out, process: 0, events: 0 };
    for (job, timeline) in profile.summary.jobs.iter().zip(&profile.timelines) {
        trace.process += 1;
        trace.tracks(job)?;
        trace.calls(job, timeline)?;
        trace.counters(job)?;
        timeline.rounds.iter().try_for_each(|round| trace.flow(round))?;
    }
    writeln!(trace.out, "\n]}}")
}

struct Trace<'a> {
    out: &'a mut dyn Write,
    process: usize,
    events: u64,
}

fn micros(time: Nanos) -> f64 {
    time as f64 / 1e3
}

impl Trace<'_> {
    fn event(&mut self, track: usize, mut event: Value) -> io::Result<()> {
        event["pid"] = self.process.into();
        // Viewers want thread ids that no other process, or thread of one, has.
        event["tid"] = (self.process * 1000 + track).into();
        let separator = if self.events == 0 { "" } else { "," };
        self.events += 1;
        write!(self.out, "{separator}\n{event}")
    }

    fn metadata(&mut self, track: usize, name: &str, args: Value) -> io::Result<()> {
        self.event(track, json!({"ph": "M", "name": name, "ts": 0, "args": args}))
    }

    fn tracks(&mut self, job: &Job) -> io::Result<()> {
        self.metadata(0, "process_name", json!({"name": format!("job {}", job.name)}))?;
        let ranks = job.ranks.iter().map(|rank| format!("rank {} {}", rank.rank, rank.address));
        for (track, name) in ranks.chain(["results".into()]).enumerate() {
            self.metadata(track, "thread_name", json!({"name": name}))?;
            self.metadata(track, "thread_sort_index", json!({"sort_index": track}))?;
        }
        Ok(())
    }

    fn calls(&mut self, job: &Job, timeline: &Timeline) -> io::Result<()> {
        let mut free_from = vec![0; job.workers];
        for (span, call) in timeline.calls.iter().zip(&job.calls) {
            for (rank, &start) in span.starts.iter().enumerate() {
                // Slices of one track must not overlap.
                let start = start.max(free_from[rank]);
                free_from[rank] = span.end.max(start);
                let args = json!({
                    "call": call.number,
                    "type": call.kind.r#type,
                    "bytes": call.bytes,
                    "bits_per_s": call.bits_per_s,
                    "after_first_rank_us": micros(start - span.start()),
                });
                let (ts, dur) = (micros(start), micros(free_from[rank] - start));
                let name = call.kind.collective;
                let slice = json!({
                    "ph": "X", "cat": "call", "name": name, "ts": ts, "dur": dur, "args": args,
                });
                self.event(rank, slice)?;
            }
        }
        Ok(())
    }

    fn counters(&mut self, job: &Job) -> io::Result<()> {
        let ranks = job.ranks.iter().map(|r| (format!("rank {} bit/s", r.rank), &r.bits_per_s));
        for (name, series) in ranks.chain([("slots waiting".into(), &job.slots_waiting)]) {
            for (step, value) in series.iter().chain([&0.0]).enumerate() {
                let ts = (job.start_s + step as f64 * job.interval_s) * 1e6;
                let args = json!({"value": value});
                self.event(0, json!({"ph": "C", "name": name, "ts": ts, "args": args}))?;
            }
        }
        Ok(())
    }

    /// An arrow through a slot's contributions, in their order, to its result.
    fn flow(&mut self, round: &RoundSpan) -> io::Result<()> {
        let mut points: Vec<_> = round.arrivals.iter().copied().zip(0..).collect();
        points.sort_unstable();
        let results_track = points.len();
        points.push((points[results_track - 1].0, results_track));

        let id = self.events;
        for (position, (time, track)) in points.into_iter().enumerate() {
            let (phase, name) = match position {
                0 => ("s", "contribution"),
                _ if track == results_track => ("f", "result"),
                _ => ("t", "contribution"),
            };
            // An arrow needs a slice to hold on to.
            let (ts, args) = (micros(time), json!({"slot": round.slot}));
            let slice =
                json!({"ph": "X", "cat": "slot", "name": name, "ts": ts, "dur": 0, "args": args});
            self.event(track, slice)?;
            let arrow =
                json!({"ph": phase, "cat": "slot", "name": "slot", "id": id, "ts": ts, "bp": "e"});
            self.event(track, arrow)?;
        }
        Ok(())
    }
}
