//! Tells a late UDP packet by its job number and tsi.
//!
//! On one slot, the stock worker *opens* each call with a tsi below its window, and goes on in steps
//! of that window, to each set in turn. So a call's opening packet tells which others it had, and a
//! sender that uses a job number again is found out by the packet with which it opens.

use std::{io, sync::atomic::Ordering::Relaxed};

use bytemuck::{Pod, Zeroable};
use swml_wire::{MAX_SLOTS, switchml::Header};

use super::{CALLS_AHEAD, Numbering, fingerprint};
use crate::{Nanos, per_rank::PerRank, pool::Pool, zeroed::Zeroed};

/// Openings are kept for this many pairs of slot and rank, which is all that the Tofino has.
const MOST_HISTORIES: usize = 8192 * 32;
/// A job number that is this far ahead, modulo 256, has gone back.
const BACKWARDS: u8 = 128;

/// Where a packet stands among those that its rank has sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Standing {
    New,
    Copy,
    /// No stock worker would have sent it.
    Unlike,
}

/// A rank's latest new packet to a slot.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Latest {
    /// It is 0 if there has been none.
    call: u64,
    tsi: u32,
    /// The step from one tsi to the next, or 0 if no call has taken one here.
    window: u16,
    set: u8,
    /// It is 1 once two calls have had different windows.
    has_varied: u8,
}

impl Latest {
    /// A rank whose calls overlap goes on with one after it has begun the next on other slots.
    fn goes_on_with(&self, header: &Header) -> bool {
        header.job_number == self.call as u8 && header.tsi > self.tsi && header.set != self.set
    }
}

/// A call's first packet to a slot. From the top: a 1, the tsi, the set, and 16 bits of fingerprint.
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
struct Opening(u32);

impl Opening {
    /// The tsi must be below [`MAX_SLOTS`].
    fn new(header: &Header, values: &[u8]) -> Self {
        let print = fingerprint(values, header.exponents) & 0xffff;
        Self(1 << 31 | header.tsi << 17 | u32::from(header.set) << 16 | print)
    }

    fn tsi(self) -> u32 {
        self.0 >> 17 & 0x3fff
    }

    /// Whether the call that began with this can have sent the packet.
    fn explains(self, latest: &Latest, header: &Header, values: &[u8]) -> bool {
        let set = self.0 >> 16 & 1;
        match (header.tsi.checked_sub(self.tsi()).filter(|_| self.0 != 0), latest.window.into()) {
            (Some(0), _) => self == Self::new(header, values),
            (Some(_), _) if latest.has_varied != 0 => true,
            (Some(distance), window @ 1..) => {
                distance % window == 0 && (distance / window % 2) ^ set == u32::from(header.set)
            }
            _ => false,
        }
    }
}

/// What the ranks of a UDP job have sent to one core's slots.
pub(crate) struct LateFilter {
    workers: usize,
    latest: PerRank<Latest>,
    /// For each slot and rank, by job number.
    openings: Zeroed<[Opening; 256]>,
}

/// A packet, and who sent it.
pub(crate) struct UdpSuspect<'a> {
    pub rank: u8,
    pub numbering: &'a Numbering,
    pub header: Header,
    pub values: &'a [u8],
}

impl LateFilter {
    pub fn new(workers: u8) -> io::Result<Self> {
        let latest = PerRank::new(MAX_SLOTS, workers)?;
        let workers = usize::from(workers);
        let openings = Zeroed::new(MOST_HISTORIES.min(MAX_SLOTS * workers))?;
        Ok(Self { workers, latest, openings })
    }

    /// A stale timer sends only to a slot that its call has used, and begins no further round there.
    pub fn may_be_timers(&self, rank: u8, header: &Header) -> bool {
        let latest = &self.latest.of_slot(header.slot.into())[usize::from(rank)];
        let openings = self.openings.get(self.history(rank, header));
        !latest.goes_on_with(header)
            && openings.is_none_or(|by_number| by_number[usize::from(header.job_number)].0 != 0)
    }

    fn history(&self, rank: u8, header: &Header) -> usize {
        usize::from(header.slot) * self.workers + usize::from(rank)
    }

    /// Whether the packet may go to its slot.
    #[inline(always)]
    pub fn admits(&mut self, packet: UdpSuspect<'_>, pool: &mut Pool, now: Nanos) -> bool {
        let UdpSuspect { rank, numbering, header, values } = packet;
        let Some(newest) = numbering.newest_call() else { return true };
        let latest = self.latest.get_mut(header.slot.into(), rank);
        let is_next_of_call = latest.call == newest
            && header.job_number == newest as u8
            && latest.window != 0
            && u64::from(header.tsi) == u64::from(latest.tsi) + u64::from(latest.window)
            && header.set != latest.set;
        if is_next_of_call {
            (latest.tsi, latest.set) = (header.tsi, header.set);
            return true;
        }
        self.admits_other(&UdpSuspect { rank, numbering, header, values }, newest, pool, now)
    }

    #[inline(never)]
    fn admits_other(
        &mut self,
        packet: &UdpSuspect<'_>,
        newest: u64,
        pool: &mut Pool,
        now: Nanos,
    ) -> bool {
        let &UdpSuspect { rank, numbering, ref header, values } = packet;
        let slot = usize::from(header.slot);
        let latest = *self.latest.get_mut(slot, rank);
        let call = match newest {
            0 => 0x100 | u64::from(header.job_number),
            _ => newest + u64::from(header.job_number.wrapping_sub(newest as u8)),
        };
        let ahead = if newest == 0 { 0 } else { (call - newest) as u8 };
        let is_same_set = latest.call != 0 && latest.set == header.set;
        if is_same_set && (header.job_number, header.tsi) == (latest.call as u8, latest.tsi) {
            return true;
        }
        let history = self.history(rank, header);
        let opening = self.openings.get_mut(history);
        let opening = opening.map(|by_number| &mut by_number[usize::from(header.job_number)]);
        let standing = place(packet, &latest, call, ahead, opening.as_deref());

        if is_same_set {
            // The slot takes this for a retransmission, and would answer with another round's sums.
            let is_of_later_call = standing == Standing::New && call != latest.call;
            return standing != Standing::Copy && !is_of_later_call;
        }
        if standing == Standing::New {
            let mut window = latest.window;
            if call == latest.call {
                window = (header.tsi - latest.tsi) as u16;
            } else if let Some(opening) = opening {
                *opening = Opening::new(header, values);
            }
            let has_varied = latest.has_varied | u8::from(![0, window].contains(&latest.window));
            let (tsi, set) = (header.tsi, header.set);
            *self.latest.get_mut(slot, rank) = Latest { call, tsi, window, set, has_varied };
            // Writing only on a change keeps the cores from contending for this cache line.
            if call != newest {
                numbering.skips_far.fetch_or(ahead > CALLS_AHEAD, Relaxed);
                numbering.reach(call);
            }
            return true;
        }
        // However it numbers, no sender moves on before it has the other set's result.
        if latest.call != 0 && pool.slots.is_filling(slot, header.set ^ 1) {
            return false;
        }
        let is_meant = standing == Standing::Unlike || {
            let fields = (header.to_bytes(), latest.call, latest.tsi);
            pool.insistence.get_mut(slot, rank).convinces(fingerprint(values, fields), now)
        };
        if is_meant {
            numbering.distrust();
        }
        is_meant
    }
}

/// `call` is the packet's if it is new, and is `ahead` of its rank's newest by so much.
fn place(
    UdpSuspect { numbering, header, values, .. }: &UdpSuspect<'_>,
    latest: &Latest,
    call: u64,
    ahead: u8,
    opening: Option<&Opening>,
) -> Standing {
    if ahead > CALLS_AHEAD && latest.call != 0 && latest.goes_on_with(header) {
        return Standing::Unlike;
    }
    let step = header.tsi.saturating_sub(latest.tsi);
    let (is_new, is_behind) = if call == latest.call {
        // A worker may give a short call a smaller window, but keeps it to the call's end.
        let is_first_step = opening.is_none_or(|opening| opening.tsi() == latest.tsi);
        let is_window = is_first_step || step == latest.window.into();
        (is_window && (1..=MAX_SLOTS as u32).contains(&step), step == 0)
    } else {
        (ahead < BACKWARDS && header.tsi < MAX_SLOTS as u32, ahead >= BACKWARDS)
    };
    // A very late copy seems to be ahead. So does a rank that repeats its data after empty calls.
    let has_wrapped = ahead > CALLS_AHEAD && !numbering.skips_far.load(Relaxed);
    let is_copy = match opening {
        Some(opening) => (is_behind || has_wrapped) && opening.explains(latest, header, values),
        None => is_behind,
    };
    match (is_copy, is_new) {
        (true, _) => Standing::Copy,
        (false, true) => Standing::New,
        (false, false) => Standing::Unlike,
    }
}
