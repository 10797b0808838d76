//! Tries data paths while a rank joins: which address works, with what MTU, or what blocks it.

use std::time::Duration;

use swml_wire::native::{HEADER_LEN, MIN_PAYLOAD, PAYLOAD_STEP};

use super::{Path, Paths, path_search::PathSearch};

/// This outlasts ARP's three tries, and leaves time to ask the daemon within five seconds.
const PROBE_TIMEOUT: Duration = Duration::from_millis(4300);
/// Volleys are this far apart at least, so that one burst of loss does not hit all of them.
const MIN_PAUSE: Duration = Duration::from_millis(10);
const MAX_PAUSE: Duration = Duration::from_millis(100);

/// A share, and the paths that may lead to it.
pub(super) struct Target(Vec<(Path, PathSearch)>);

impl Target {
    pub fn new(paths: Vec<Path>, key: u64, sender: u8) -> Self {
        let with_search = |path @ Path { mtu, most, overhead, .. }| {
            // Probes are whole steps below `most`, as payloads are.
            let excess = most.saturating_sub(mtu).next_multiple_of(PAYLOAD_STEP);
            let longest = most.saturating_sub(excess + overhead);
            // RoCE pads what is not whole words.
            let longest = (longest - longest % 4).max(HEADER_LEN);
            let steps = longest.saturating_sub(HEADER_LEN + MIN_PAYLOAD) / PAYLOAD_STEP;
            (path, PathSearch::new(key, sender, longest - steps * PAYLOAD_STEP, longest))
        };
        Self(paths.into_iter().map(with_search).collect())
    }

    /// The index of the first path that works, and the longest IP packet that it carries both ways.
    pub fn found(&self) -> Option<(usize, usize)> {
        let mut paths = self.0.iter().enumerate();
        paths.find_map(|(index, (path, search))| Some((index, search.best()? + path.overhead)))
    }

    /// The paths that still need probes. Once one has answered, it is the only one.
    fn unsettled(&mut self) -> impl Iterator<Item = &mut (Path, PathSearch)> {
        let range = self.found().map_or(0..self.0.len(), |(index, _)| index..index + 1);
        self.0[range].iter_mut().filter(|(_, search)| !search.is_over())
    }

    /// Says what is blocked, given whether the daemon has had any probe, if that is known.
    pub fn explain(&self, has_arrived: Option<bool>, paths: &dyn Paths) -> String {
        let switch: Vec<_> = self.0.iter().map(|(path, _)| path.to.to_string()).collect();
        let (own, switch, port) = (self.0[0].0.from, switch.join(" or "), self.0[0].0.to.port());
        let what = match has_arrived {
            Some(true) => format!(
                "this rank's packets reach the switch at {switch}, but its replies do not come back \
                 to {own}: let UDP from port {port} in, through this host's firewall and any on the way"
            ),
            Some(false) => format!(
                "packets from {own} do not reach the switch at {switch}: let UDP to port {port} \
                 through this host's firewall, the switch's and any on the way, and publish that \
                 port if the daemon is in a container"
            ),
            None => format!(
                "{switch} does not answer UDP from {own}: check its host, the link and any firewall"
            ),
        };
        let refusal = self.0.iter().find_map(|(path, _)| paths.last_error(path.id));
        refusal.map_or(what.clone(), |refusal| format!("{what} ({refusal})"))
    }
}

/// Probes all of its targets at once.
pub(super) struct Probing {
    pub targets: Vec<Target>,
    deadline: Duration,
    last_volley: Option<Duration>,
    /// The paths whose latest volley has not ended, and how long they have for that.
    awaited: Vec<usize>,
    pause: Duration,
}

impl Probing {
    pub fn new(targets: Vec<Target>, now: Duration, deadline: Duration) -> Self {
        let deadline = deadline.min(now + PROBE_TIMEOUT);
        Self { targets, deadline, last_volley: None, awaited: Vec::new(), pause: MIN_PAUSE }
    }

    pub fn handle(&mut self, id: usize, datagram: &[u8]) {
        let mut paths = self.targets.iter_mut().flat_map(|target| &mut target.0);
        if paths.any(|(path, search)| path.id == id && search.handle(datagram)) {
            self.awaited.retain(|&other| other != id);
        }
    }

    /// Returns whether it has ended.
    pub fn poll(&mut self, now: Duration, paths: &mut dyn Paths) -> bool {
        if self.targets.iter_mut().flat_map(Target::unsettled).next().is_none() {
            return true;
        } else if now < self.next_tick() {
            return false;
        } else if now >= self.deadline && self.last_volley.is_some() {
            return true;
        }
        if !std::mem::take(&mut self.awaited).is_empty() {
            self.pause = MAX_PAUSE.min(self.pause * 2);
        }
        for (path, search) in self.targets.iter_mut().flat_map(Target::unsettled) {
            search.volley().iter().for_each(|probe| paths.probe(path.id, probe));
            self.awaited.push(path.id);
        }
        self.last_volley = Some(now);
        false
    }

    pub fn next_tick(&self) -> Duration {
        let pause = if self.awaited.is_empty() { MIN_PAUSE } else { self.pause };
        self.last_volley.map_or(Duration::ZERO, |time| time + pause)
    }
}
