//! What a rank may offer, and what a job settles on.

use swml_limits::{
    MAX_JOB_MEMORY, MAX_THREADS, Refusal, check_payload, check_queues, refusal, require,
};
use swml_proto::{Offer, Proposal, Terms};
use swml_switch::{JobSpec, Layout, QueuePairSpec};
use swml_wire::{
    MAX_SLOTS, PayloadSize, Transport,
    native::{self, MIN_PAYLOAD, PAYLOAD_STEP},
    roce::{self, MASK_24},
};

/// What the daemon keeps for each RoCE rank and slot at most, its queue pair included.
const ROCE_BYTES_PER_RANK: usize = 96;

/// `mtu` is the smallest of the switch's ports.
pub(crate) fn check(offer: &Offer, transport: Transport, mtu: usize) -> Result<(), Refusal> {
    let Terms { payload, window, packets_per_message, threads, lone_window, .. } =
        offer.terms.unwrap_or_default();
    let (payload, window) = (payload as usize, window as usize);
    require!(
        (1..=MAX_SLOTS).contains(&window),
        Invalid,
        "a window has 1 to {MAX_SLOTS} packets, not {window}"
    );
    require!(lone_window != Some(0), Invalid, "a thread's window has at least 1 packet");
    let threads = threads as usize;
    require!(
        (1..=MAX_THREADS).contains(&threads),
        OverLimit,
        "a rank has 1 to {MAX_THREADS} threads"
    );
    require!(
        offer.embedding.as_ref().is_none_or(|share| share.ports.len() == threads),
        Invalid,
        "an embedded share has a port for each thread"
    );
    if transport == Transport::Udp {
        let largest = native::payload_within(mtu);
        require!(
            (MIN_PAYLOAD..=largest).contains(&payload) && payload.is_multiple_of(PAYLOAD_STEP),
            Invalid,
            "a payload is a multiple of {PAYLOAD_STEP} from {MIN_PAYLOAD} to {largest} B on this \
             switch, not {payload}"
        );
        require!(packets_per_message == 1, Invalid, "only RoCE has messages of several packets");
        return Ok(());
    }
    let unknown = || refusal!(Invalid, "RoCE on this switch has no payload of {payload} B");
    let size = PayloadSize::from_bytes(payload).ok_or_else(unknown)?;
    let largest = PayloadSize::largest_within(mtu, roce::OVERHEAD).ok_or_else(unknown)?;
    check_payload(size, largest, transport)?;
    let queues = window / packets_per_message.max(1) as usize;
    check_queues(queues, packets_per_message.saturating_mul(payload as u32), size)?;
    require!(
        offer.first_qpn <= MASK_24 - queues as u32,
        Invalid,
        "the QPNs from {:#x} on do not fit in 24 bits",
        offer.first_qpn
    );
    Ok(())
}

/// The least of each. There must be some terms.
pub fn least_terms(all: impl Iterator<Item = Option<Terms>>) -> Terms {
    let least = all.map(Option::unwrap_or_default).reduce(|a, b| Terms {
        payload: a.payload.min(b.payload),
        window: a.window.min(b.window),
        packets_per_message: a.packets_per_message.min(b.packets_per_message),
        threads: a.threads.min(b.threads),
        slots: a.slots.min(b.slots),
        lone_window: a.lone_window.min(b.lone_window),
    });
    least.unwrap_or_default()
}

/// What all ranks' proposals come to.
pub(crate) fn agree(offers: &[Offer]) -> Proposal {
    let proposals = || offers.iter().map(|offer| offer.proposal.unwrap_or_default());
    Proposal {
        secret: proposals().fold(0, |all, it| all ^ it.secret),
        terms: Some(least_terms(proposals().map(|it| it.terms))),
        daemons: proposals().map(|it| it.daemons).min().unwrap_or_default(),
        meeting_point: proposals().next().and_then(|it| it.meeting_point),
    }
}

/// Returns the most that all ranks can do within a job's memory. The offers have been checked.
pub(crate) fn settle(offers: &[Offer], senders: usize, transport: Transport) -> Terms {
    let least @ Terms { payload, window, packets_per_message, .. } =
        least_terms(offers.iter().map(|offer| offer.terms));
    let bytes_per_slot = match transport {
        Transport::Udp => Layout::bytes_per_slot(payload as usize, senders as u8),
        Transport::Roce => 2 * payload as usize + ROCE_BYTES_PER_RANK * senders,
    };
    let most = (MAX_JOB_MEMORY / bytes_per_slot).min(MAX_SLOTS) as u32;
    let (window, slots) = (window.min(most), least.slots.min(most));
    let packets_per_message = packets_per_message.min(1 << window.ilog2());
    Terms { window: window - window % packets_per_message, packets_per_message, slots, ..least }
}

/// The job that a forming one becomes.
pub(crate) fn formed_spec(forming: &JobSpec, terms: Terms) -> JobSpec {
    let (payload, slots) = (terms.payload as usize, terms.window as usize);
    if forming.transport == Transport::Udp {
        return forming.with_layout(Layout { payload, slots: slots.max(terms.slots as usize) });
    }
    let size = PayloadSize::from_bytes(payload).expect("every offer had such a size");
    let packets = terms.packets_per_message as usize;
    let mut spec = JobSpec::roce(forming.workers, size, packets, slots / packets, true);
    (spec.key, spec.partition) = (forming.key, forming.partition);
    spec
}

pub(crate) fn queue_pairs(offer: &Offer, count: usize) -> Vec<Option<QueuePairSpec>> {
    let pair = |qpn| Some(QueuePairSpec { qpn, psn: offer.first_psn & MASK_24 });
    (offer.first_qpn..=MASK_24).take(count).map(pair).collect()
}
