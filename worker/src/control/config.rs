//! Turns a program's options into what its membership needs: where to meet, and under which name.

use std::{
    net::Ipv4Addr,
    time::{Duration, Instant},
};

use swml_proto::{Claim, DEFAULT_PORT};
use swml_wire::{Transport, native};
use swml_worker_core::{
    Error,
    membership::{Config, Name},
};

use super::MeetingPoint;
use crate::{
    options::Options,
    sys::launcher::{self, Joiner, Launch},
};

/// Jobs meet on a port that follows from their name, above those that Linux gives out.
const MEETING_PORTS: std::ops::Range<u16> = 61000..65000;
/// A program without a timeout expects to outlast an outage as TCP does, which is for this long.
const OUTAGE_TIMEOUT: Duration = Duration::from_secs(15 * 60);

/// Rank 0 opens the meeting point here, if the job embeds shares and has none.
pub fn configure(
    options: &Options,
    meeting_point: &mut Option<MeetingPoint>,
    is_cancelled: &dyn Fn() -> bool,
) -> Result<Config, Error> {
    let Options { rank, workers, timeout, .. } = *options;
    let names = Name::parse_list(&options.controller, DEFAULT_PORT)?;
    let (is_rendezvous, roce) = (names.is_empty(), options.transport == Transport::Roce);
    let rendezvous = options.rendezvous.clone().or_else(launcher::first_host);
    if names.len() > 1 && (options.tofino_format || roce) {
        let problem = "RoCE and the Tofino's format use one switch: name only one";
        return Err(Error::Invalid(problem.into()));
    } else if is_rendezvous && !(options.embed && rendezvous.is_some()) {
        return Err(options.nowhere());
    }

    let joiner = Joiner { rank, workers, timeout, began: Instant::now(), is_cancelled };
    let identity =
        if options.tofino_format { Ok(Default::default()) } else { identify(options, &joiner) };
    let ((name, launch), namelessness) = match identity {
        Err(error @ (Error::Invalid(_) | Error::Io { .. })) if !is_rendezvous => {
            (Default::default(), Some(error))
        }
        identity => (identity?, None),
    };
    let port = MEETING_PORTS.start
        + (crc32fast::hash(name.as_bytes()) % MEETING_PORTS.len() as u32) as u16;
    let may_meet = options.embed && !options.tofino_format && namelessness.is_none();
    let is_rendezvous_guessed = rendezvous.is_none();
    let rendezvous = rendezvous.unwrap_or(Ipv4Addr::LOCALHOST.to_string());
    let rendezvous =
        Name::parse_list(if may_meet || is_rendezvous { &rendezvous } else { "" }, port)?;
    let port = rendezvous.first().map(|name| name.port);
    if is_rendezvous && port.is_none() {
        return Err(options.nowhere());
    } else if rank == 0 && meeting_point.is_none() && is_rendezvous {
        *meeting_point = Some(MeetingPoint::open_on(port.unwrap_or(0), &name, false)?);
    } else if rank == 0 && meeting_point.is_none() && may_meet {
        // Once the ranks have met at a daemon, any port will do.
        let open = |port| MeetingPoint::open_on(port, &name, true).ok();
        *meeting_point = port.and_then(open).or_else(|| open(0));
    }
    let claim = Claim {
        name,
        launch,
        rank: rank as u32,
        num_workers: workers as u32,
        token: options.environment.token.clone().unwrap_or_default(),
        roce,
        embed: options.embed,
        native_version: native::VERSION,
        is_introduced: options.is_introduced,
        nonce: swml_io::random(),
        timeout_seconds: options.call_timeout().as_secs() as u32,
        ..Claim::default()
    };
    Ok(Config {
        names,
        rendezvous,
        is_rendezvous_guessed,
        meeting_point: meeting_point.as_ref().map(|it| (it.instance, it.port)),
        claim,
        namelessness,
        wants_tofino_format: options.tofino_format,
        has_own_address: options.interface.is_some() || options.ip.is_some(),
        deadline: if options.is_patient { options.call_timeout().max(timeout) } else { timeout },
        timeout,
        call_timeout: options.call_timeout(),
        outage_timeout: options.environment.timeout.clone()?.unwrap_or(OUTAGE_TIMEOUT),
    })
}

/// Returns the job's name, and the launcher's for the launch if that is another. Ranks meet if they
/// have both in common. Under torchrun this waits for the other ranks, and gives new names each time.
fn identify(options: &Options, joiner: &Joiner<'_>) -> Result<(String, String), Error> {
    let of_launch = |label| Launch::of_this_process().name(label, joiner);
    let (name, launch) = match options.chosen_job() {
        // A single rank can mix with nobody.
        None if options.workers == 1 => (Some(format!("single-{:016x}", swml_io::random())), None),
        None => (of_launch(None)?.or_else(|| options.fallback_job.clone()), None),
        // A variable stays set through restarts, and for the shell's next launch.
        Some(name) if options.job.is_none() && options.workers > 1 => {
            (Some(name.into()), of_launch(Some(name))?)
        }
        chosen => (chosen.map(String::from), None),
    };
    let name = name.ok_or_else(|| {
        Error::Invalid(format!(
            "this job has no name, and nothing tells its {} ranks from another launch's: draw \
             one for each launch, as with `SWML_JOB=$(cat /proc/sys/kernel/random/uuid)`, and \
             give it to all ranks in that variable or the option `job`. Ranks need none if \
             torchrun, srun or Open MPI 4's mpirun has started exactly these",
            options.workers
        ))
    })?;
    Ok((name, launch.unwrap_or_default()))
}
