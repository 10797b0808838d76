//! `swml profile`: which rank holds a job up, and why.

use std::{
    io::{self, IsTerminal},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};
use nix::sys::{
    signal::{SigSet, Signal},
    signalfd::{SfdFlags, SignalFd},
};
use swml_admin::{ClientError, Replies, Request};
use swml_profile::{
    Output, Profile, capture,
    live::{OBSERVATION_LEN, Recording, Tick},
};

use crate::output::{print_line, remark, remark_line};

#[derive(clap::Args)]
pub struct Args {
    /// How long to record. Ctrl-C ends it early
    #[arg(long, value_name = "N", default_value = "10", value_parser = duration)]
    seconds: Duration,
    /// The directory for summary.json, trace.json and report.html
    #[arg(long, value_name = "DIR", default_value = "swml-profile")]
    out: PathBuf,
    /// Only the jobs of this name, or else of this controller port
    #[arg(long, value_name = "J")]
    job: Option<String>,
    /// Compare with the --out directory of an earlier profile
    #[arg(long, value_name = "DIR")]
    baseline: Option<PathBuf>,
    /// Read a pcap or pcapng capture instead of recording
    #[arg(long, value_name = "FILE", conflicts_with_all = ["seconds", "job"])]
    pcap: Option<PathBuf>,
    /// The daemon's admin socket [default: /run/swml/admin.sock for root]
    #[arg(long, value_name = "PATH")]
    admin_socket: Option<PathBuf>,
    /// Print the summary as JSON
    #[arg(long)]
    json: bool,
}

fn duration(text: &str) -> Result<Duration, &'static str> {
    let duration = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.filter(|duration| !duration.is_zero()).ok_or("give a number of seconds above 0")
}

pub fn run(args: Args) -> Result<()> {
    let output = Output::prepare(&args.out, args.baseline.as_deref())?;
    let (mut profile, ending) = match &args.pcap {
        Some(path) => (capture::profile(path).context(format!("cannot profile {path:?}"))?, Ok(())),
        None => {
            let socket = args.admin_socket.unwrap_or_else(swml_config::default_admin_socket);
            record(&socket, args.job.clone(), args.seconds)?
        }
    };
    // The findings are worth having even if the disk is full.
    let written = output.write(&mut profile);
    if args.json {
        print_line(serde_json::to_string(&profile.summary)?)?;
    } else {
        print_line(profile.summary.to_string().trim_end())?;
    }
    written?;
    if !args.json {
        print_line(format_args!("\nThe report is {:?}.", output.report_path()))?;
    }
    ending.context("the recording ended early, and holds what came until then")
}

/// Once recording has begun there is a profile, whatever ends it.
fn record(
    socket: &Path,
    job: Option<String>,
    length: Duration,
) -> Result<(Profile, Result<(), ClientError>)> {
    let mut replies = Replies::to(socket, &Request::Profile { job })?;
    let mut recording = Recording::new(replies.read()?);
    let signals = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM]);
    signals.thread_block()?;
    let interrupts = SignalFd::with_flags(&signals, SfdFlags::SFD_NONBLOCK)?;
    remark_line(format_args!("Recording for {} s. Ctrl-C ends it early.", length.as_secs_f64()));

    let (mut ending, mut encoded) = (Ok(()), Vec::new());
    while recording.elapsed() < length && ending.is_ok() && interrupts.read_signal()?.is_none() {
        let before = recording.elapsed();
        ending = replies.read().and_then(|tick: Tick| {
            encoded.resize(tick.observations * OBSERVATION_LEN, 0);
            replies.read_bytes(&mut encoded)?;
            recording.add(&tick, &encoded);
            Ok(())
        });
        show_progress(&recording, before, length);
    }
    if io::stderr().is_terminal() {
        remark("\r\x1b[K");
    }
    if recording.elapsed() < length {
        recording
            .note(format!("The recording ended before its {} s were up.", length.as_secs_f64()));
    }
    Ok((recording.finish("a running daemon".into()), ending))
}

/// On a terminal one line is redrawn. A log gets a line every ten seconds.
fn show_progress(recording: &Recording, before: Duration, length: Duration) {
    let now = recording.elapsed().min(length);
    let (seconds, packets) = (now.as_secs_f64(), recording.packets());
    let state = format!("{seconds:.1} of {} s, {packets} packets", length.as_secs_f64());
    if io::stderr().is_terminal() {
        let bar = "#".repeat((now.div_duration_f64(length) * 30.0) as usize);
        remark(format_args!("\r[{bar:<30}] {state}"));
    } else if now.as_secs() / 10 > before.as_secs() / 10 {
        remark_line(format_args!("{state}"));
    }
}
