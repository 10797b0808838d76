//! Finds the longest datagram that reaches a share and comes back.
//!
//! Probes leave in *volleys*, longest first. Each ends with the shortest that could be of use, and
//! the echo of that says that the longer ones have had their chance.

use swml_wire::native::{self, HEADER_LEN, Header, Kind, PAYLOAD_STEP};

/// The probes between the known and the doubtful length, in each volley of a search.
const STEPS: usize = 8;
/// The longest probe must miss this many volleys before the path is taken not to carry it.
const MIN_VOLLEYS: u32 = 6;

#[derive(Debug)]
pub struct PathSearch {
    header: Header,
    shortest: usize,
    longest: usize,
    /// The longest that has come back.
    best: Option<usize>,
    /// No probe from this length on has come back, though a shorter one of its volley has.
    doubtful: usize,
    volley: Vec<usize>,
    answered_volleys: u32,
}

impl PathSearch {
    /// The lengths are those of datagrams, and multiples of [`PAYLOAD_STEP`] apart.
    pub fn new(key: u64, rank: u8, shortest: usize, longest: usize) -> Self {
        let header = Header { kind: Kind::Probe, key, rank, ..Header::default() };
        let (best, volley) = (None, Vec::new());
        Self { header, shortest, longest, best, doubtful: longest, volley, answered_volleys: 0 }
    }

    pub fn best(&self) -> Option<usize> {
        self.best
    }

    pub fn is_over(&self) -> bool {
        self.best.is_some_and(|best| {
            best == self.longest
                || (best + PAYLOAD_STEP >= self.doubtful && self.answered_volleys >= MIN_VOLLEYS)
        })
    }

    /// Begins a volley, and returns its datagrams.
    pub fn volley(&mut self) -> Vec<Vec<u8>> {
        let known = self.best.unwrap_or(self.shortest);
        // Nearly every path carries the longest, so the first volleys spare the network the rest.
        let steps = if self.answered_volleys < 2 { 1 } else { STEPS };
        let span = self.doubtful.saturating_sub(known) / PAYLOAD_STEP;
        let between = (0..steps).rev().map(|step| known + span * step / steps * PAYLOAD_STEP);
        self.volley = [self.longest].into_iter().chain(between).collect();
        self.volley.dedup();
        self.header.round += 1;
        self.volley.iter().map(|len| self.header.wrap(&vec![0; len - HEADER_LEN])).collect()
    }

    /// Takes in any datagram, and returns whether it ends the current volley.
    pub fn handle(&mut self, datagram: &[u8]) -> bool {
        let Some((echo, _)) = Header::parse(datagram) else { return false };
        let expected =
            Header { kind: Kind::Echo, round: echo.round, slot: echo.slot, ..self.header };
        if echo != expected || datagram.len() > self.longest || !native::is_intact(datagram) {
            return false;
        }
        let best = *self.best.insert(datagram.len().max(self.best.unwrap_or(0)));
        if best >= self.doubtful {
            self.doubtful = self.longest;
        }
        let is_last =
            (echo.round, self.volley.last()) == (self.header.round, Some(&datagram.len()));
        if is_last {
            self.answered_volleys += 1;
            self.doubtful =
                self.volley.drain(..).filter(|&len| len > best).fold(self.doubtful, usize::min);
        }
        is_last
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the length that is found, and how many volleys that took.
    fn search(limit: usize, mut is_lost: impl FnMut() -> bool) -> (Option<usize>, usize) {
        let mut search = PathSearch::new(7, 1, 168, 8968);
        for volleys in 1..100 {
            for probe in search.volley().iter().filter(|probe| probe.len() <= limit && !is_lost()) {
                let (header, body) = Header::parse(probe).unwrap();
                search.handle(&Header { kind: Kind::Echo, ..header }.wrap(body));
            }
            if search.is_over() {
                return (search.best(), volleys);
            }
        }
        (None, 100)
    }

    #[test]
    fn it_finds_any_limit_in_a_few_volleys() {
        assert_eq!(search(9000, || false), (Some(8968), 1));
        assert_eq!(search(167, || false).0, None);
        for limit in (168..8968).step_by(37) {
            let (found, volleys) = search(limit, || false);
            assert_eq!(found, Some(limit / 8 * 8));
            assert!(volleys <= 7, "{volleys} volleys for {limit}");
        }
    }

    #[test]
    fn loss_is_not_taken_for_a_smaller_mtu() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            assert_eq!(search(9000, || rng.f32() < 0.1).0, Some(8968));
        }
    }
}
