//! Profiles the traffic in a capture file, which may be a Tofino's.
//!
//! The file is read twice. The first pass finds the jobs and their ranks ([`roster`]), and the
//! second works out what the switch made of each request ([`replay`]). Both see it with
//! its timestamps mended ([`clock`]), and without the packets that it holds twice ([`copies`]).

mod clock;
mod copies;
mod error;
mod reader;
mod replay;
mod request;
mod roster;

use std::path::Path;

use clock::Clock;
use copies::Copies;
pub use error::CaptureError;
use replay::Replay;
use request::{Decoder, Request};
use roster::Roster;
use swml_wire::Transport;

use crate::Profile;
use crate::analysis::{Analysis, MAX_LAUNCHES, SwitchLoad};
use crate::sample::{Format, Nanos};

pub fn profile(path: &Path) -> Result<Profile, CaptureError> {
    let (mut roster, mut copies) = (Roster::default(), Copies::default());
    requests(path, &mut copies, |time, request| roster.add(time, request))?;
    let jobs = roster.assign_ranks()?;

    let mut analysis = Analysis::default();
    for (id, job) in (0..).zip(&jobs) {
        analysis.add_job(id, job);
    }
    if jobs.iter().any(|job| (job.transport, job.format) == (Transport::Udp, Format::Tofino)) {
        analysis.note(
            "A capture holds no registrations, so UDP ranks are numbered in the order of their \
             addresses. They may differ from the job's own: go by the address."
                .into(),
        );
    }
    if jobs.iter().any(|job| job.transport == Transport::Roce) {
        analysis.note("RoCE ranks are read from the switch's queue pair numbers.".into());
    }

    let shown = jobs.iter().take(MAX_LAUNCHES);
    let mut replays: Vec<_> = shown.map(|job| Replay::new(job.addresses.len())).collect();
    let mut copies = copies.rewind();
    let clock = requests(path, &mut copies, |time, request| {
        let Some((job, rank)) = roster.find(request) else { return };
        if let Some(sample) = replays.get_mut(job).and_then(|it| it.follow(time, rank, request)) {
            analysis.add(job as u64, sample, 1);
        }
    })?;
    copies.note().into_iter().chain(clock.notes()).for_each(|note| analysis.note(note));

    let mut profile =
        analysis.finish(path.display().to_string(), clock.elapsed(), SwitchLoad::default());
    if let Some(why) = why_unreliable(&roster, &clock) {
        profile.summary.notes.push(why.into());
        for job in &mut profile.summary.jobs {
            (job.findings, job.slow_ranks) = Default::default();
        }
    }
    Ok(profile)
}

fn why_unreliable(roster: &Roster, clock: &Clock) -> Option<&'static str> {
    if roster.handovers().any(|(end, start)| clock.steps_between(end, start)) {
        Some(
            "No finding is given, since the ranks come one after the other, as in several hosts' \
             files joined end to end. If those hosts' clocks agree, merge them by time with \
             `mergecap -w OUT FILES`. Otherwise capture at the switch.",
        )
    } else {
        clock.is_disordered().then_some(
            "No finding is given, since the packets are not in the order of their timestamps. \
             `reordercap IN OUT` sorts them.",
        )
    }
}

/// Shows `visit` each request once, with its time since the first.
fn requests(
    path: &Path,
    copies: &mut Copies,
    mut visit: impl FnMut(Nanos, &Request),
) -> Result<Clock, CaptureError> {
    let (mut decoder, mut clock) = (Decoder::new(), Clock::default());
    // A packet is held back until the next shows whether its timestamp is in line.
    let (mut held, mut decoded, mut held_at) = (Vec::new(), Vec::new(), None);
    let mut release = |held: &mut Vec<Request>, (stamp, point), next| {
        let time = clock.read(stamp, next);
        let originals = held.drain(..).filter(|request| !copies.is_copy(time, point, request));
        originals.for_each(|request| visit(time, &request));
    };
    reader::read(path, |stamp, point, packet| {
        decoder.decode(packet, |request| decoded.push(request));
        if !decoded.is_empty() {
            if let Some(at) = held_at.replace((stamp, point)) {
                release(&mut held, at, Some(stamp));
            }
            std::mem::swap(&mut held, &mut decoded);
        }
    })?;
    held_at.into_iter().for_each(|at| release(&mut held, at, None));
    Ok(clock)
}
