//! Tries the paths to one share: which address works, with what MTU, or what blocks it.

use std::time::Duration;

use swml_wire::native::{HEADER_LEN, MIN_PAYLOAD, PAYLOAD_STEP};

use super::{Path, Paths, path_search::PathSearch};

/// Volleys are this far apart at least, so that one burst of loss does not hit all of them.
const MIN_PAUSE: Duration = Duration::from_millis(10);
const MAX_PAUSE: Duration = Duration::from_millis(100);
/// Once a path has answered, likelier ones have this long, as for finding a neighbour's MAC.
const GRACE: Duration = Duration::from_millis(100);

pub(super) struct Probing {
    paths: Vec<(Path, PathSearch)>,
    deadline: Duration,
    last_volley: Option<Duration>,
    /// The paths whose latest volley has not ended, and how long they have for that.
    awaited: Vec<usize>,
    pause: Duration,
    /// When a path first answered, and whether likelier ones have been given up since.
    first_echo: Option<Duration>,
    has_chosen: bool,
}

/// What is known of paths that have brought no echo.
pub(super) struct Blockage {
    paths: Vec<Path>,
    /// What the kernel has said against a probe.
    refusal: Option<&'static str>,
}

impl Probing {
    pub fn new(paths: Vec<Path>, key: u64, sender: u8, deadline: Duration) -> Self {
        let with_search = |path @ Path { mtu, most, overhead, .. }| {
            // Probes are whole steps below `most`, as payloads are.
            let excess = most.saturating_sub(mtu).next_multiple_of(PAYLOAD_STEP);
            let longest = most.saturating_sub(excess + overhead);
            // RoCE pads what is not whole words.
            let longest = (longest - longest % 4).max(HEADER_LEN);
            let steps = longest.saturating_sub(HEADER_LEN + MIN_PAYLOAD) / PAYLOAD_STEP;
            (path, PathSearch::new(key, sender, longest - steps * PAYLOAD_STEP, longest))
        };
        let paths = paths.into_iter().map(with_search).collect();
        Self {
            paths,
            deadline,
            last_volley: None,
            awaited: Vec::new(),
            pause: MIN_PAUSE,
            first_echo: None,
            has_chosen: false,
        }
    }

    pub fn handle(&mut self, id: usize, datagram: &[u8]) {
        if self.paths.iter_mut().any(|(path, search)| path.id == id && search.handle(datagram)) {
            self.awaited.retain(|&other| other != id);
        }
    }

    /// Returns whether it has ended.
    pub fn poll(&mut self, now: Duration, paths: &mut dyn Paths) -> bool {
        self.first_echo = self.first_echo.or(self.found().map(|_| now));
        self.has_chosen = self.first_echo.is_some_and(|time| now >= time + GRACE);
        if self.unsettled().next().is_none() {
            return true;
        } else if now < self.next_tick() {
            return false;
        } else if now >= self.deadline && self.last_volley.is_some() {
            return true;
        }
        if !self.awaited.is_empty() {
            self.pause = MAX_PAUSE.min(self.pause * 2);
        }
        let send = |(path, search): &mut (Path, PathSearch)| {
            search.volley().iter().for_each(|probe| paths.probe(path.id, probe));
            path.id
        };
        (self.awaited, self.last_volley) = (self.unsettled().map(send).collect(), Some(now));
        false
    }

    pub fn next_tick(&self) -> Duration {
        let pause = if self.awaited.is_empty() { MIN_PAUSE } else { self.pause };
        self.last_volley.map_or(Duration::ZERO, |time| time + pause)
    }

    /// Closes the paths. Returns the index of the first that works, and the longest IP packet that
    /// it carries both ways.
    pub fn finish(self, paths: &mut dyn Paths) -> Result<(usize, usize), Blockage> {
        let tried: Vec<_> = self.paths.iter().map(|&(path, _)| path).collect();
        let refusal = tried.iter().find_map(|path| paths.last_error(path.id));
        tried.iter().for_each(|path| paths.close(path.id));
        self.found().ok_or(Blockage { paths: tried, refusal })
    }

    fn found(&self) -> Option<(usize, usize)> {
        let mut paths = self.paths.iter().enumerate();
        paths.find_map(|(index, (path, search))| Some((index, search.best()? + path.overhead)))
    }

    /// The paths that still need probes. One that has answered rules out those after it.
    fn unsettled(&mut self) -> impl Iterator<Item = &mut (Path, PathSearch)> {
        let range = match self.found() {
            Some((index, _)) if self.has_chosen => index..index + 1,
            Some((index, _)) => 0..index + 1,
            None => 0..self.paths.len(),
        };
        self.paths[range].iter_mut().filter(|(_, search)| !search.is_over())
    }
}

impl Blockage {
    /// Says what is blocked, given whether the daemon has had any probe, if that is known.
    pub fn explain(&self, has_arrived: Option<bool>) -> String {
        let switch: Vec<_> = self.paths.iter().map(|path| path.to.to_string()).collect();
        let (own, switch, port) =
            (self.paths[0].from, switch.join(" or "), self.paths[0].to.port());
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
        self.refusal.map_or(what.clone(), |refusal| format!("{what} ({refusal})"))
    }
}
