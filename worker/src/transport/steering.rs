//! Finds source ports whose packets a switch's NIC gives to each of its cores.
//!
//! A NIC picks a queue by a hash of addresses and ports, and an echo names the core that its probe
//! arrived on. So a few tries spare the switch every hand-off, and the NIC needs no rules.

use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, ppoll};
use swml_wire::native::{self, Header, Kind};

use super::Probes;

/// With an even hash, this many tries for each core miss one in far fewer than 1% of joins.
const TRIES_PER_CORE: usize = 16;
const ECHO_TIMEOUT: Duration = Duration::from_millis(50);
const SEARCH_TIMEOUT: Duration = Duration::from_millis(300);
/// The path's search has used the rounds below this.
const FIRST_ROUND: u64 = 1 << 32;

/// A probe that is still to be sent.
pub struct Attempt(Header);

impl Attempt {
    /// Returns the core that `path` leads to, unless the probe or its echo is lost.
    pub fn core_of(self, probes: &mut impl Probes, path: usize) -> Option<usize> {
        probes.probe(path, &self.0.wrap(&[]));
        let (end, mut core) = (Instant::now() + ECHO_TIMEOUT, None);
        while core.is_none() {
            let readable =
                probes.descriptors().into_iter().map(|it| PollFd::new(it, PollFlags::POLLIN));
            let left = end.checked_duration_since(Instant::now())?;
            ppoll(&mut readable.collect::<Vec<_>>(), Some(left.into()), None).ok();
            probes.receive(&mut |_, datagram| {
                if let Some((echo, _)) = Header::parse(datagram)
                    && echo == (Header { kind: Kind::Echo, slot: echo.slot, ..self.0 })
                    && native::is_intact(datagram)
                {
                    core = Some(echo.slot.into());
                }
            });
        }
        core
    }
}

/// Returns a port for each of `cores`, where one is found. `try_another` picks a new port, and
/// returns it with its core.
pub fn search<Port>(
    cores: usize,
    key: u64,
    rank: u8,
    mut try_another: impl FnMut(Attempt) -> Option<(Port, usize)>,
) -> Vec<Option<Port>> {
    let mut found: Vec<_> = (0..cores).map(|_| None).collect();
    let deadline = Instant::now() + SEARCH_TIMEOUT;
    for round in (FIRST_ROUND..).take(TRIES_PER_CORE * cores) {
        if cores == 1 || found.iter().all(Option::is_some) || Instant::now() >= deadline {
            break;
        }
        let probe = Header { kind: Kind::Probe, key, rank, round, ..Header::default() };
        if let Some((port, core)) = try_another(Attempt(probe))
            && let Some(place) = found.get_mut(core)
        {
            place.get_or_insert(port);
        }
    }
    found
}
