//! A *run* is consecutive frames of a burst that are of one flow, and for rising slots of one core.
//!
//! Whatever is checked or looked up for its first frame holds for the others, and they are counted
//! together. No slot comes twice in it, so its replies can wait until all of it has been summed.

use arrayvec::ArrayVec;
use swml_wire::{Burst, native, switchml};

use crate::{
    Steering, Verdict, Verdicts,
    arrival::{Arrival, IpVersion},
    flows::Pattern,
};

/// A [`Tally`] has a bit for each frame.
const MAX_RUN: usize = u64::BITS as usize;

/// The UDP payloads of a run, which have one length.
pub(crate) type Run<'a> = ArrayVec<&'a [u8], MAX_RUN>;

/// The slot in a UDP payload of either format, if it has one.
#[inline(always)]
pub(crate) fn slot_of(payload: &[u8]) -> Option<u16> {
    match native::is_native(payload) {
        true => native::slot_of(payload),
        false => switchml::Header::parse(payload).ok().map(|(header, _)| header.slot),
    }
}

/// `run` has the payload of `arrival`, which is the burst's first frame. This adds the others.
#[inline(never)]
pub(crate) fn extend<'a>(
    run: &mut Run<'a>,
    arrival: &Arrival<'a, impl IpVersion>,
    burst: &'a Burst<'_>,
    steering: Steering,
) {
    let (first, start) = (arrival.datagram.payload, arrival.headers().len());
    let Some(mut latest) = slot_of(first) else { return };
    let last = if steering.cores > 1 { latest | (steering.stripe - 1) as u16 } else { u16::MAX };
    let mut follows = |payload: &&[u8]| {
        slot_of(payload)
            .is_some_and(|slot| std::mem::replace(&mut latest, slot) < slot && slot <= last)
    };
    match burst {
        // A pattern is too short for IPv6, and sockets deliver no such bursts.
        Burst::Frames(_) if arrival.datagram.source.into().is_ipv6() => {}
        Burst::Frames(frames) => {
            let Some(pattern) = Pattern::of(arrival.frame) else { return };
            let payloads = frames[1..frames.len().min(MAX_RUN)].iter().map_while(|frame| {
                frame.get(start..start + first.len()).filter(|_| pattern.matches(frame))
            });
            run.extend(payloads.take_while(follows));
        }
        Burst::Merged { bytes, headers_len, payload_len } => {
            if (*headers_len, *payload_len) == (start, first.len()) {
                let payloads = bytes[start..].chunks_exact(first.len()).take(MAX_RUN).skip(1);
                // The first byte has the format and the size, and is part of a flow.
                run.extend(
                    payloads.take_while(|payload| payload[0] == first[0] && follows(payload)),
                );
            }
        }
    }
}

/// What became of consecutive frames of a run, all but the last of which were new data.
#[derive(Clone, Copy)]
pub(crate) struct Tally {
    pub frames: usize,
    /// A bit for each frame before the last that completed its slot.
    completed: u64,
    pub last: Verdict,
}

impl Tally {
    /// Has `judge` take payloads in turn, until one is not new data. There must be one at least.
    #[inline(always)]
    pub fn of<'a>(payloads: &[&'a [u8]], mut judge: impl FnMut(&'a [u8]) -> Verdict) -> Self {
        let (mut index, mut completed) = (0, 0);
        loop {
            let last = judge(payloads[index]);
            if index + 1 == payloads.len() || !matches!(last, Verdict::Added | Verdict::Completed) {
                return Self { frames: index + 1, completed, last };
            }
            completed |= u64::from(last == Verdict::Completed) << index;
            index += 1;
        }
    }

    /// The index and the verdict of each frame that may be owed a reply.
    #[inline(always)]
    pub fn owed(self) -> impl Iterator<Item = (usize, Verdict)> {
        let is_owed = matches!(self.last, Verdict::Completed | Verdict::Resent);
        let mut bits = self.completed | u64::from(is_owed) << (self.frames - 1);
        std::iter::from_fn(move || {
            let index = (bits != 0).then(|| bits.trailing_zeros() as usize)?;
            bits &= bits - 1;
            Some((index, if index + 1 == self.frames { self.last } else { Verdict::Completed }))
        })
    }

    /// Counts all but the last.
    #[inline(always)]
    pub fn add_to(self, verdicts: &mut Verdicts) {
        let completed = self.completed.count_ones() as usize;
        verdicts.add(Verdict::Added, self.frames - 1 - completed);
        verdicts.add(Verdict::Completed, completed);
    }
}

impl From<Verdict> for Tally {
    #[inline(always)]
    fn from(last: Verdict) -> Self {
        Self { frames: 1, completed: 0, last }
    }
}
