//! Profiles the traffic in a capture file, which may be a Tofino's.
//!
//! The file is read twice. The first pass finds the jobs and their ranks ([`roster`]), and the
//! second works out what the switch made of each request ([`replay`]).

mod error;
mod reader;
mod replay;
mod request;
mod roster;

use std::path::Path;

pub use error::{CaptureError, Problem};
use replay::Replay;
use request::{Decoder, Request};
use roster::RosterBuilder;
use swml_wire::Transport;

use crate::Profile;
use crate::analysis::Analysis;
use crate::sample::Nanos;

pub fn profile(path: &Path) -> Result<Profile, CaptureError> {
    analyse(path).map_err(|problem| CaptureError { path: path.into(), problem })
}

fn analyse(path: &Path) -> Result<Profile, Problem> {
    let mut builder = RosterBuilder::default();
    requests(path, |time, request| builder.add(time, request))?;
    let roster = builder.finish()?;

    let mut analysis = Analysis::default();
    for (id, job) in (0..).zip(&roster.jobs) {
        analysis.add_job(id, job.clone());
    }
    if roster.jobs.iter().any(|job| job.transport == Transport::Udp) {
        analysis.note(
            "A capture holds no registrations, so UDP ranks are numbered in the order of their \
             addresses. They may differ from the job's own: go by the address."
                .into(),
        );
    }
    if roster.jobs.iter().any(|job| job.transport == Transport::Roce) {
        analysis.note("RoCE ranks are read from the switch's queue pair numbers.".into());
    }

    let mut replays: Vec<_> = roster.jobs.iter().map(|j| Replay::new(j.addresses.len())).collect();
    let (mut origin, mut duration) = (None, 0);
    requests(path, |time, request| {
        let Some((job, rank)) = roster.find(request) else { return };
        duration = time.saturating_sub(*origin.get_or_insert(time)).max(duration);
        if let Some(sample) = replays[job].follow(duration, rank, request) {
            analysis.add(job as u64, sample, 1);
        }
    })?;
    Ok(analysis.finish(path.display().to_string(), duration, Vec::new(), Vec::new()))
}

fn requests(path: &Path, mut visit: impl FnMut(Nanos, &Request)) -> Result<(), Problem> {
    let mut decoder = Decoder::new();
    reader::read(path, |captured| {
        decoder.decode(captured.packet, |request| visit(captured.time, &request));
    })
}
