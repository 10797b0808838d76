//! Tries data paths while a rank joins: which address works, with what MTU, or what blocks it.

use std::time::{Duration, Instant};

use swml_wire::native::{HEADER_LEN, MIN_PAYLOAD, PAYLOAD_STEP};

use crate::{
    Error,
    datapath::{Probes, wait_until_readable},
    protocol::native::probe::PathSearch,
};

/// This outlasts ARP's three tries, and leaves time to ask the daemon within five seconds.
const PROBE_TIMEOUT: Duration = Duration::from_millis(4300);
/// Volleys are this far apart at least, so that one burst of loss does not hit all of them.
const MIN_PAUSE: Duration = Duration::from_millis(10);
const MAX_PAUSE: Duration = Duration::from_millis(100);

/// A switch, and the paths that may lead to it.
pub struct Target<P> {
    paths: Vec<(P, PathSearch)>,
}

impl<P: Probes> Target<P> {
    /// `most` is the longest IP packet that is of any use.
    pub fn new(paths: Vec<P>, key: u64, sender: u8, most: usize) -> Self {
        let with_search = |path: P| {
            // Probes are whole steps below `most`, as payloads are.
            let excess = most.saturating_sub(path.mtu()).next_multiple_of(PAYLOAD_STEP);
            let longest = most.saturating_sub(excess + path.overhead());
            // RoCE pads what is not whole words.
            let longest = (longest - longest % 4).max(HEADER_LEN);
            let steps = longest.saturating_sub(HEADER_LEN + MIN_PAYLOAD) / PAYLOAD_STEP;
            (path, PathSearch::new(key, sender, longest - steps * PAYLOAD_STEP, longest))
        };
        Self { paths: paths.into_iter().map(with_search).collect() }
    }

    /// The index of the first path that works, and the longest IP packet that it carries both ways.
    pub fn found(&self) -> Option<(usize, usize)> {
        let mut paths = self.paths.iter().enumerate();
        paths.find_map(|(index, (path, search))| Some((index, search.best()? + path.overhead())))
    }

    /// The paths that still need probes. Once one has answered, it is the only one.
    fn unsettled(&mut self) -> impl Iterator<Item = &mut (P, PathSearch)> {
        let chosen = self.found().map(|(index, _)| index);
        let paths = self
            .paths
            .iter_mut()
            .enumerate()
            .filter(move |(index, _)| chosen.is_none_or(|it| it == *index));
        paths.map(|(_, path)| path).filter(|(_, search)| !search.is_over())
    }

    /// Says what is blocked, given whether the switch has had any probe, if that is known.
    pub fn explain(&self, has_arrived: Option<bool>) -> String {
        let ends: Vec<_> = self.paths.iter().map(|(path, _)| path.ends()).collect();
        let switch: Vec<_> = ends.iter().map(|(_, switch)| switch.to_string()).collect();
        let (own, switch, port) = (ends[0].0, switch.join(" or "), ends[0].1.port());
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
        let refusal = self.paths.iter().find_map(|(path, _)| path.last_error());
        refusal.map_or(what.clone(), |errno| format!("{what} ({})", errno.desc()))
    }
}

/// Probes all targets at once. `pause_until` waits between two volleys, and may give up.
pub fn probe<P: Probes>(
    targets: &mut [Target<P>],
    deadline: Instant,
    mut pause_until: impl FnMut(Instant) -> Result<(), Error>,
) -> Result<(), Error> {
    let (deadline, mut pause) = (deadline.min(Instant::now() + PROBE_TIMEOUT), MIN_PAUSE);
    loop {
        let began = Instant::now();
        let mut awaited: Vec<_> = targets.iter_mut().flat_map(Target::unsettled).collect();
        for (path, search) in &mut awaited {
            search.volley().iter().for_each(|probe| path.send(probe));
        }
        let end = Instant::now() + pause;
        while let Some(left) =
            end.checked_duration_since(Instant::now()).filter(|_| !awaited.is_empty())
        {
            let descriptors: Vec<_> =
                awaited.iter().flat_map(|(path, _)| path.descriptors()).collect();
            wait_until_readable(&descriptors, left);
            awaited.retain_mut(|(path, search)| {
                let mut has_ended = false;
                path.receive(&mut |echo| has_ended |= search.handle(echo) || search.is_over());
                !has_ended
            });
        }
        pause = if awaited.is_empty() { pause } else { MAX_PAUSE.min(pause * 2) };
        if targets.iter_mut().flat_map(Target::unsettled).next().is_none()
            || Instant::now() >= deadline
        {
            return Ok(());
        }
        pause_until(began + MIN_PAUSE)?;
    }
}
