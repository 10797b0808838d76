//! A *run* is consecutive frames of a burst that are of one flow, and for one stripe of slots.
//!
//! Whatever is checked or looked up for its first frame holds for the others, and they are counted
//! together at its end.

use swml_wire::{Burst, native, switchml};

use crate::{
    Steering, Verdict, Verdicts,
    arrival::Arrival,
    flows::{Headers, headers_of},
};

/// The slot in a UDP payload of either format, if it has a whole header.
#[inline(always)]
pub(crate) fn slot_of(payload: &[u8]) -> Option<u16> {
    match native::is_native(payload) {
        true => native::Header::parse(payload).map(|(header, _)| header.slot),
        false => switchml::Header::parse(payload).ok().map(|(header, _)| header.slot),
    }
}

/// Yields the UDP payloads of a run.
pub(crate) struct Run<'a> {
    first: &'a [u8],
    is_first_taken: bool,
    rest: Rest<'a>,
    /// Where a payload has its slot, and which bits of those two bytes tell the stripe.
    slot_at: usize,
    stripe_mask: u16,
}

enum Rest<'a> {
    /// A frame belongs to the run if it has `headers`. Its payload then begins at `start`.
    Frames {
        frames: &'a [&'a [u8]],
        headers: Headers,
        start: usize,
    },
    Payloads(&'a [u8]),
}

impl<'a> Run<'a> {
    /// The run that has only this frame.
    #[inline(always)]
    pub fn one(arrival: &Arrival<'a>) -> Self {
        let (first, rest) = (arrival.datagram.payload, Rest::Payloads(&[]));
        Self { first, is_first_taken: false, rest, slot_at: 0, stripe_mask: 0 }
    }

    /// `arrival` is the burst's first frame, and has a whole header of its format.
    #[inline(always)]
    pub fn new(arrival: &Arrival<'a>, burst: &'a Burst<'_>, steering: Steering) -> Self {
        let (first, start) = (arrival.datagram.payload, arrival.headers().len());
        let rest = match (burst, headers_of(arrival.frame)) {
            (Burst::Frames([_, frames @ ..]), Some((headers, _))) => {
                Rest::Frames { frames, headers, start }
            }
            (Burst::Merged { bytes, headers_len, payload_len }, _)
                if (*headers_len, *payload_len) == (start, first.len()) =>
            {
                Rest::Payloads(&bytes[start + first.len()..])
            }
            _ => Rest::Payloads(&[]),
        };
        let mask = if steering.cores == 1 { 0 } else { !(steering.stripe - 1) as u16 };
        let (slot_at, stripe_mask) = match native::is_native(first) {
            true => (native::SLOT_AND_ROUND, mask.to_le()),
            false => (switchml::POOL_INDEX, mask.to_be()),
        };
        Self { first, is_first_taken: false, rest, slot_at, stripe_mask }
    }
}

impl<'a> Iterator for Run<'a> {
    type Item = &'a [u8];

    #[inline(always)]
    fn next(&mut self) -> Option<&'a [u8]> {
        if !std::mem::replace(&mut self.is_first_taken, true) {
            return Some(self.first);
        }
        let payload = match &mut self.rest {
            Rest::Frames { frames, headers, start } => {
                let frame = frames.split_off_first()?;
                headers_of(frame).filter(|(theirs, _)| theirs.equals(headers))?;
                frame.get(*start..*start + self.first.len())?
            }
            // The first byte has the format and the size, and is part of a flow.
            Rest::Payloads(bytes) => {
                bytes.split_off(..self.first.len()).filter(|it| it.first() == self.first.first())?
            }
        };
        let slot =
            |payload: &[u8]| Some(u16::from_ne_bytes(*payload[self.slot_at..].first_chunk()?));
        (self.stripe_mask == 0 || (slot(payload)? ^ slot(self.first)?) & self.stripe_mask == 0)
            .then_some(payload)
    }
}

/// What became of a run's frames. Any verdict but these three ends a run.
#[derive(Clone, Copy, Default)]
pub(crate) struct Tally {
    pub added: u32,
    pub completed: u32,
    pub handed_off: u32,
    pub other: Option<Verdict>,
}

impl Tally {
    /// Returns whether the run may go on.
    #[inline(always)]
    pub fn count(&mut self, verdict: Verdict) -> bool {
        match verdict {
            Verdict::Added => self.added += 1,
            Verdict::Completed => self.completed += 1,
            _ => self.other = Some(verdict),
        }
        self.other.is_none()
    }

    #[inline(always)]
    pub fn frames(self) -> usize {
        (self.added + self.completed + self.handed_off) as usize + usize::from(self.other.is_some())
    }

    /// Counts all but the `other`.
    #[inline(always)]
    pub fn add_to(self, verdicts: &mut Verdicts) {
        verdicts.add(Verdict::Added, self.added);
        verdicts.add(Verdict::Completed, self.completed);
        verdicts.add(Verdict::HandedOff, self.handed_off);
    }

    /// The verdict of a run of one.
    pub fn only(self) -> Verdict {
        self.other.unwrap_or(match (self.added, self.completed) {
            (1.., _) => Verdict::Added,
            (_, 1..) => Verdict::Completed,
            _ => Verdict::HandedOff,
        })
    }
}

impl From<Verdict> for Tally {
    #[inline(always)]
    fn from(verdict: Verdict) -> Self {
        let mut tally = Self::default();
        tally.count(verdict);
        tally
    }
}
