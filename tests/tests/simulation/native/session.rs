//! A process's dealings with one daemon: its claim, its probes and its offer.

use swml_proto::Formed;
use swml_switch::Nanos;
use swml_wire::native::{HEADER_LEN, MIN_PAYLOAD};
use swml_worker::protocol::native::probe::PathSearch;

use super::scenario::Launch;
use crate::scenario::MS;

const VOLLEY_PAUSE: Nanos = 10 * MS;

pub enum Stage {
    Claiming,
    Probing { key: u64, search: PathSearch, next_volley: Nanos },
    Offered { key: u64 },
    Formed { key: u64, formed: Formed },
}

pub struct Session {
    pub switch: usize,
    pub stage: Stage,
}

impl Session {
    pub fn admit(&mut self, key: u64, rank: usize, launch: &Launch) {
        let (shortest, longest) = (HEADER_LEN + MIN_PAYLOAD, HEADER_LEN + launch.payload);
        let search = PathSearch::new(key, rank as u8, shortest, longest);
        self.stage = Stage::Probing { key, search, next_volley: 0 };
    }

    /// The payload that its probes have found.
    pub fn payload(&self) -> Option<usize> {
        match &self.stage {
            Stage::Probing { search, .. } if search.is_over() => Some(search.best()? - HEADER_LEN),
            _ => None,
        }
    }

    pub fn due_probes(&mut self, now: Nanos) -> Vec<Vec<u8>> {
        match &mut self.stage {
            Stage::Probing { search, next_volley, .. }
                if now >= *next_volley && !search.is_over() =>
            {
                *next_volley = now + VOLLEY_PAUSE;
                search.volley()
            }
            _ => Vec::new(),
        }
    }

    pub fn note_offer(&mut self) {
        let Stage::Probing { key, .. } = self.stage else { panic!("it offers after its probes") };
        self.stage = Stage::Offered { key };
    }

    pub fn form(&mut self, formed: Formed) {
        let Stage::Offered { key } = self.stage else { panic!("a job formed without an offer") };
        self.stage = Stage::Formed { key, formed };
    }

    /// Its job's key and news.
    pub fn formed(&self) -> Option<(u64, &Formed)> {
        match &self.stage {
            Stage::Formed { key, formed } => Some((*key, formed)),
            _ => None,
        }
    }

    pub fn next_tick(&self) -> Option<Nanos> {
        match &self.stage {
            Stage::Probing { search, next_volley, .. } if !search.is_over() => Some(*next_volley),
            _ => None,
        }
    }
}
