//! Whether this host's packets get to a share and back. It probes until they do.

use std::{net::IpAddr, time::Duration};

use swml_wire::native;

use super::{
    Paths, Route,
    probing::{Blockage, Probing},
};
use crate::Error;

/// This outlasts ARP's three tries, and leaves time to ask the daemon within five seconds.
const FIRST_TRY: Duration = Duration::from_millis(4300);
/// A share that is missed gets a short try, and then a pause.
const LATER_TRY: Duration = Duration::from_millis(500);
const PAUSE: Duration = Duration::from_millis(1500);

/// Where probes go, and what they say.
pub(super) struct Target {
    /// There is at least one, the likeliest first.
    pub routes: Vec<Route>,
    pub port: u16,
    /// The longest IP packet that is of any use.
    pub mtu: usize,
    pub key: u64,
    pub sender: u8,
}

enum Finding {
    /// The longest IP packet that came back.
    Open(usize),
    Blocked(Blockage),
    NoPath(Error),
    /// Data has not got through.
    Doubted,
}

pub(super) struct Reach {
    pub target: Target,
    /// It is `None` during the first try.
    finding: Option<Finding>,
    /// The job's payload, once it has started.
    needed: usize,
    probing: Option<Probing>,
    next_try: Duration,
}

impl Reach {
    pub fn new(target: Target) -> Self {
        Self { target, finding: None, needed: 0, probing: None, next_try: Duration::ZERO }
    }

    pub fn handle(&mut self, path: usize, datagram: &[u8]) {
        self.probing.iter_mut().for_each(|probing| probing.handle(path, datagram));
    }

    /// `needed` is the job's payload, or 0. The first try ends by `deadline`.
    pub fn poll(
        &mut self,
        needed: usize,
        deadline: Duration,
        now: Duration,
        paths: &mut dyn Paths,
    ) {
        self.needed = needed;
        if self.probing.is_none() && self.next_tick().is_some_and(|time| now >= time) {
            let end =
                if self.has_tried() { now + LATER_TRY } else { deadline.min(now + FIRST_TRY) };
            self.begin(end, now, paths);
        }
        if let Some(probing) = self.probing.take_if(|probing| probing.poll(now, paths)) {
            let found = probing.finish(paths);
            found.iter().for_each(|&(route, _)| self.target.routes.swap(0, route));
            self.note(found.map_or_else(Finding::Blocked, |(_, mtu)| Finding::Open(mtu)), now);
        }
    }

    fn begin(&mut self, end: Duration, now: Duration, paths: &mut dyn Paths) {
        let (&Target { ref routes, port, mtu, key, sender }, mut opened) =
            (&self.target, Vec::new());
        match routes.iter().try_for_each(|&it| paths.open(it, port, mtu).map(|it| opened.push(it)))
        {
            Err(error) if opened.is_empty() => self.note(Finding::NoPath(error), now),
            _ => self.probing = Some(Probing::new(opened, key, sender, end)),
        }
    }

    fn note(&mut self, finding: Finding, now: Duration) {
        (self.finding, self.next_try) = (Some(finding), now + PAUSE);
    }

    /// The share counts as missed until a probe comes back. That is not tried at once, so that a
    /// path which passes only probes gets left out.
    pub fn doubt(&mut self, now: Duration) {
        self.note(Finding::Doubted, now);
    }

    pub fn close(self, paths: &mut dyn Paths) {
        self.probing.into_iter().for_each(|probing| _ = probing.finish(paths));
    }

    pub fn next_tick(&self) -> Option<Duration> {
        let next_try = self.mtu().is_none().then_some(self.next_try);
        self.probing.as_ref().map(Probing::next_tick).or(next_try)
    }

    pub fn has_tried(&self) -> bool {
        self.finding.is_some()
    }

    /// The longest IP packet that gets there and back, if that is long enough.
    pub fn mtu(&self) -> Option<usize> {
        match self.finding {
            Some(Finding::Open(mtu)) if mtu >= self.needed_mtu() => Some(mtu),
            _ => None,
        }
    }

    fn needed_mtu(&self) -> usize {
        self.needed + native::overhead(self.target.routes[0].to)
    }

    pub fn is_blocked(&self) -> bool {
        matches!(self.finding, Some(Finding::Blocked(_)))
    }

    /// What probes have found wrong, given whether the daemon has had any, if that is known.
    pub fn trouble(&self, has_arrived: Option<bool>) -> Option<Error> {
        Some(match self.finding.as_ref()? {
            Finding::Blocked(blockage) => Error::PathBlocked(blockage.explain(has_arrived)),
            Finding::NoPath(error) => error.clone(),
            &Finding::Open(mtu) if mtu < self.needed_mtu() => {
                too_narrow(self.target.routes[0].to, mtu, self.needed)
            }
            Finding::Open(_) | Finding::Doubted => return None,
        })
    }
}

pub(super) fn too_narrow(to: IpAddr, mtu: usize, payload: usize) -> Error {
    let needed = payload + native::overhead(to);
    let other = if native::payload_within(mtu) >= payload { ", or use IPv4" } else { "" };
    Error::PathBlocked(format!(
        "the MTU on the way to {to} is {mtu}, and the job's packets have {needed} bytes: raise \
         it{other}"
    ))
}
