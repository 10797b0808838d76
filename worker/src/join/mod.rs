//! Finds out what the switches speak, and joins a job in that way.

mod embed;
mod lanes;
mod named;
mod path;
mod roce;
mod session;
mod steering;
mod threads;
mod tofino;

use std::{
    net::SocketAddr,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use swml_wire::Transport;

use crate::{
    Error, Options,
    discovery::{self, Found, Name},
    embedded::{EmbeddedShare, MeetingPoint},
    engine::{Engine, TofinoEngine},
    interrupts::Interrupts,
    membership::Watcher,
};

/// Jobs meet on a port that follows from their name, above those that Linux gives out.
const MEETING_PORTS: std::ops::Range<u16> = 61000..65000;
const REJOIN_PAUSE: Duration = Duration::from_millis(100);

pub struct Joined {
    pub engine: Box<dyn Engine>,
    pub agreement: Agreement,
    pub services: Services,
}

/// What the ranks have settled on.
#[derive(Debug)]
pub struct Agreement {
    pub payload: usize,
    pub window: usize,
    pub threads: usize,
    /// The address of each share, and whether it is embedded.
    pub shares: Vec<(SocketAddr, bool)>,
}

/// What runs beside a worker's calls. The watcher waits for those who need the others.
#[derive(Default)]
pub struct Services {
    _watcher: Option<Watcher>,
    _own_shares: Vec<Arc<EmbeddedShare>>,
    meeting_point: Option<MeetingPoint>,
}

pub fn join(options: &Options, interrupts: &Arc<Interrupts>) -> Result<Joined, Error> {
    let deadline = Instant::now() + options.timeout;
    let (controllers, rendezvous) = (options.controllers(), options.rendezvous());
    let (mut names, mut meeting_point) = (Name::parse_list(&controllers)?, None);
    // A Tofino has no names, so one is looked for only once it is needed.
    let mut known = None;
    let mut identify = || match &known {
        None => options.identify_job(deadline).inspect(|job| known = Some(job.clone())),
        Some(job) => Ok(job.clone()),
    };
    if names.is_empty() {
        let rendezvous =
            rendezvous.as_deref().filter(|_| options.embed).ok_or_else(|| nowhere(options))?;
        let job = identify()?.name;
        let port = MEETING_PORTS.start
            + (crc32fast::hash(job.as_bytes()) % MEETING_PORTS.len() as u32) as u16;
        names.push(Name::parse(rendezvous.trim(), port)?);
        meeting_point =
            (options.rank == 0).then(|| MeetingPoint::open_on(names[0].port, &job)).transpose()?;
    } else if names.len() > 1 && (options.tofino_format || options.transport == Transport::Roce) {
        return Err(Error::Invalid(
            "RoCE and the Tofino's format use one switch: name only one".into(),
        ));
    }

    loop {
        let mut found =
            discovery::find(&names, options, deadline).map_err(|error| match error {
                Error::Unreachable { address, reason } if controllers.trim().is_empty() => {
                    let reason = format!(
                        "{reason}; with no daemon named, that is rank 0, so start it and make the \
                     rendezvous its address"
                    );
                    Error::Unreachable { address, reason }
                }
                error => error,
            })?;
        let is_meeting_point = found[0].switch.is_some_and(|switch| switch.is_meeting_point);
        let has_own_address = options.interface.is_some() || options.ip.is_some();
        if is_meeting_point && options.rank == 0 && names.len() > 1 && !has_own_address {
            // It reaches all of its own addresses, and must not offer one that the others do not.
            names = vec![Name { host: "127.0.0.1", port: found[0].controller.address.port() }];
            continue;
        }
        let is_native =
            |found: &Found| found.switch.is_some_and(|switch| switch.native_version > 0);
        if options.tofino_format || !found.iter().any(is_native) {
            return join_unnamed(options, &found[0]);
        }
        for old in found.extract_if(.., |found| !is_native(found)) {
            tracing::warn!(
                "the switch at {} is left out, as it has only the Tofino's format",
                old.controller.address
            );
        }
        match named::join(options, &identify()?, found, interrupts) {
            Err(error @ (Error::SwitchStopped { .. } | Error::Unreachable { .. }))
                if Instant::now() + REJOIN_PAUSE < deadline =>
            {
                tracing::warn!("joining again, since {error}");
                thread::sleep(REJOIN_PAUSE);
            }
            Err(error) => return Err(error),
            Ok(mut joined) => {
                joined.services.meeting_point = meeting_point;
                return Ok(joined);
            }
        }
    }
}

fn nowhere(options: &Options) -> Error {
    Error::Invalid(if options.embed {
        "without a daemon, the ranks need rank 0's address to meet at: give it as the rendezvous, \
         or in SWML_RENDEZVOUS"
            .into()
    } else {
        "no controller is named: give HOST or HOST:PORT, set SWML_CONTROLLER, or embed shares"
            .into()
    })
}

fn join_unnamed(options: &Options, Found { controller, switch }: &Found) -> Result<Joined, Error> {
    let limitation = match switch {
        _ if options.tofino_format => "this worker was told to use that format",
        None => "this switch has no other: use a swml daemon",
        Some(_) => "this daemon is too old for another: upgrade it",
    };
    let named = options.chosen_job().map(|name| format!("named jobs, such as {name:?}"));
    let needs_shares = options.embed && !options.is_embed_optional;
    if let Some(lack) = named.or(needs_shares.then(|| "embedded shares".into())) {
        return Err(Error::Invalid(format!(
            "the Tofino's set-up has no {lack}; {limitation}, or do without"
        )));
    }
    // Embedded shares would have allowed more ranks.
    Options { embed: false, ..options.clone() }.check()?;
    let (path, plan) = tofino::join(options, controller, switch.as_ref())?;
    let reducer = tofino::reducer(options, switch.as_ref(), plan);
    Ok(Joined {
        engine: Box::new(TofinoEngine::new(path, reducer, limitation)),
        agreement: tofino::agreement(plan, controller.address),
        services: Services::default(),
    })
}
