//! Profiles the traffic in a capture file, which may be a Tofino's.
//!
//! The file is read twice: a [`roster`] of who is there, then a [`replay`] of what they sent.

mod reader;
mod replay;
mod request;
mod roster;

use std::io;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

use replay::Replay;
use request::{Decoder, Request};
use roster::Survey;
use swml_wire::{MAX_WORKERS, Transport};

use crate::Profile;
use crate::analysis::Analysis;
use crate::sample::Nanos;

#[derive(Debug, thiserror::Error)]
#[error("cannot profile {path:?}: {problem}")]
pub struct CaptureError {
    pub path: PathBuf,
    pub problem: Problem,
}

#[derive(Debug, thiserror::Error)]
pub enum Problem {
    #[error("{0}")]
    Io(#[from] io::Error),
    #[error("it is not a regular file. The capture is read twice, so save it to one first")]
    NotAFile,
    #[error(
        "it is not a pcap or pcapng capture, or its header is truncated. If it is compressed, \
         unpack it first"
    )]
    NotACapture,
    #[error(
        "the capture is truncated after {frames} whole packets. `editcap IN OUT` saves those to a \
         new file"
    )]
    Truncated { frames: u64 },
    #[error(
        "the capture is damaged after {frames} packets ({cause}). `editcap -r IN OUT 1-{frames}` \
         saves those to a new file"
    )]
    Damaged { frames: u64, cause: pcap_file::PcapError },
    #[error("its link type is {0:?}. Capture on an Ethernet interface, or on `any`")]
    LinkType(pcap_file::DataLink),
    #[error(
        "it holds no SwitchML requests (UDP to ports 48864 to 48879, or RoCE writes to a switch's \
         queue pairs). Capture what the workers send, with a snap length of 128 or more"
    )]
    NoRequests,
    #[error(
        "more than {MAX_WORKERS} workers seem to send to {0}. Filter the capture down to one job"
    )]
    TooManyWorkers(Ipv4Addr),
}

pub fn profile(path: &Path) -> Result<Profile, CaptureError> {
    analyse(path).map_err(|problem| CaptureError { path: path.into(), problem })
}

fn analyse(path: &Path) -> Result<Profile, Problem> {
    let mut survey = Survey::default();
    requests(path, |time, request| survey.add(time, request))?;
    let roster = survey.finish()?;

    let mut analysis = Analysis::default();
    for (id, job) in (0..).zip(&roster.jobs) {
        analysis.introduce(id, job.clone());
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
