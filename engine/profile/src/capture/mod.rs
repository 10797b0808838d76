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

pub use error::CaptureError;
use replay::Replay;
use request::{Decoder, Request};
use roster::Roster;
use swml_wire::Transport;

use crate::Profile;
use crate::analysis::{Analysis, SwitchLoad};
use crate::sample::Nanos;

pub fn profile(path: &Path) -> Result<Profile, CaptureError> {
    let mut roster = Roster::default();
    requests(path, |time, request| roster.add(time, request))?;
    let jobs = roster.assign_ranks()?;

    let mut analysis = Analysis::default();
    for (id, job) in (0..).zip(&jobs) {
        analysis.add_job(id, job.clone());
    }
    if jobs.iter().any(|job| job.transport == Transport::Udp) {
        analysis.note(
            "A capture holds no registrations, so UDP ranks are numbered in the order of their \
             addresses. They may differ from the job's own: go by the address."
                .into(),
        );
    }
    if jobs.iter().any(|job| job.transport == Transport::Roce) {
        analysis.note("RoCE ranks are read from the switch's queue pair numbers.".into());
    }

    let mut replays: Vec<_> = jobs.iter().map(|j| Replay::new(j.addresses.len())).collect();
    let (mut origin, mut duration) = (None, 0);
    requests(path, |time, request| {
        let Some((job, rank)) = roster.find(request) else { return };
        duration = time.saturating_sub(*origin.get_or_insert(time)).max(duration);
        if let Some(sample) = replays[job].follow(duration, rank, request) {
            analysis.add(job as u64, sample, 1);
        }
    })?;
    Ok(analysis.finish(path.display().to_string(), duration, SwitchLoad::default()))
}

fn requests(path: &Path, mut visit: impl FnMut(Nanos, &Request)) -> Result<(), CaptureError> {
    let mut decoder = Decoder::new();
    reader::read(path, |time, packet| decoder.decode(packet, |request| visit(time, &request)))
}
