//! Where a core's pipeline sends: ports, other cores and the Connection Manager.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use swml_io::{Transmitter, TxProgress};
use swml_switch::{Nanos, Output, PortId, Recipient, Verdict};
use swml_wire::{Burst, Datagram, Ethernet, Flow, MAX_WORKERS, extra_header_len};

use crate::{Capture, PortCounters, Punted, handoff::Handoff, loss::LossInjector};

/// Stock workers do not survive loss, so a full port holds the core up rather than drop, but only
/// for this long: one dead port must not stop the others.
const TX_TIMEOUT: Duration = Duration::from_millis(100);

/// How one lane's sending stands. Two of these, some time apart, tell whether it has stalled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TxState {
    /// Frames that the transmitter has been given, whatever became of them.
    pub queued: u64,
    pub progress: TxProgress,
    /// The last flush could not finish.
    pub is_waiting: bool,
}

pub(crate) struct TxPort {
    transmitter: Box<dyn Transmitter>,
    shares_payloads: bool,
    shortest_body: usize,
    max_frame: usize,
    pub is_up: bool,
    /// The longest frame that can go straight out. It is 0 while the port is down, or frames are
    /// captured or lost on purpose.
    direct_limit: usize,
    /// The value of `tx_packets` when the wait for room last timed out, and when nothing was last left to flush.
    blocked_at: Option<u64>,
    flushed_at: u64,
    pub counters: PortCounters,
}

impl TxPort {
    pub fn new(transmitter: Box<dyn Transmitter>, max_frame: usize) -> Self {
        let counters = PortCounters::default();
        Self {
            shares_payloads: transmitter.shares_payloads(),
            shortest_body: transmitter.shortest_body().unwrap_or(usize::MAX),
            transmitter,
            max_frame,
            is_up: true,
            direct_limit: max_frame,
            blocked_at: None,
            flushed_at: 0,
            counters,
        }
    }

    pub fn state(&self) -> Option<TxState> {
        let queued = self.counters.tx_packets;
        let is_waiting = self.flushed_at != queued;
        Some(TxState { queued, progress: self.transmitter.progress()?, is_waiting })
    }

    /// Takes another transmitter, and counts what the old one still held as lost.
    pub fn swap(&mut self, transmitter: &mut Box<dyn Transmitter>, max_frame: usize) {
        self.transmitter.flush();
        self.counters.tx_blocked += self.transmitter.progress().map_or(0, |old| old.held as u64);
        std::mem::swap(&mut self.transmitter, transmitter);
        self.shares_payloads = self.transmitter.shares_payloads();
        self.shortest_body = self.transmitter.shortest_body().unwrap_or(usize::MAX);
        (self.max_frame, self.blocked_at, self.flushed_at) =
            (max_frame, None, self.counters.tx_packets);
    }

    /// Queues one payload for all of `flows`. It counts as a frame for each, which has `len` bytes
    /// over IPv4.
    #[inline(never)]
    fn send_shared(&mut self, flows: &[Flow], len: usize, header: &[u8], body: &[u8]) {
        let mut waiting_since = None;
        while !flows.is_empty() {
            if let Some(payload) = self.transmitter.reserve_shared(flows, header.len() + body.len())
            {
                payload[..header.len()].copy_from_slice(header);
                payload[header.len()..].copy_from_slice(body);
                let lens = flows.iter().map(|flow| len + extra_header_len(flow.destination));
                return lens.for_each(|len| self.counters.count_sent(len));
            }
            if !self.wait(&mut waiting_since) {
                // The wait has counted one of them.
                return self.counters.tx_blocked += flows.len() as u64 - 1;
            }
        }
    }

    /// Queues a frame that has `header` behind its UDP header, and then the latest body. It returns
    /// whether the port could.
    #[inline(always)]
    fn send_head<const N: usize>(
        &mut self,
        to: &mut Recipient<'_>,
        header: [u8; N],
        body_len: usize,
    ) -> bool {
        let len = to.template.frame_len(N + body_len);
        let room =
            (len <= self.direct_limit).then(|| self.transmitter.reserve_head(len - body_len));
        let Some(head) = room.flatten() else { return false };
        to.template.write_head(to.ports, len, head)[..N].copy_from_slice(&header);
        self.counters.count_sent(len);
        true
    }

    /// Makes room if it can, and returns whether to try again. `since` is when the wait began.
    #[cold]
    fn wait(&mut self, since: &mut Option<Instant>) -> bool {
        if self.blocked_at == Some(self.counters.tx_packets) {
            self.counters.tx_blocked += 1;
            return false;
        }
        // The first flush is ordinary work. Only a port that is still full after it is waited for.
        let waited_from = since.map(|since| (since, Instant::now()));
        self.transmitter.flush();
        match waited_from {
            None => *since = Some(Instant::now()),
            Some((since, attempt)) => {
                std::thread::yield_now();
                self.counters.tx_wait_ns += attempt.elapsed().as_nanos() as Nanos;
                self.blocked_at =
                    (since.elapsed() > TX_TIMEOUT).then_some(self.counters.tx_packets);
            }
        }
        true
    }
}

pub(crate) struct Egress {
    pub ports: Vec<TxPort>,
    pub handoff: Handoff,
    pub punted: Arc<Punted>,
    pub loss: LossInjector,
    pub capture: Option<Capture>,
    pub now: Nanos,
    /// The shortest body that any port takes.
    shortest_body: usize,
    /// The recipients of the payload that is being sent.
    flows: Vec<Flow>,
    /// Room for any frame that cannot go straight out.
    scratch: Box<[u8]>,
}

impl Egress {
    pub fn new(
        ports: Vec<TxPort>,
        handoff: Handoff,
        punted: Arc<Punted>,
        loss: LossInjector,
    ) -> Self {
        let flows = Vec::with_capacity(MAX_WORKERS);
        let scratch =
            vec![0; Ethernet::HEADER_LEN + Ethernet::TAG_LEN + usize::from(u16::MAX)].into();
        let (capture, shortest_body) = (None, usize::MAX);
        let mut egress =
            Self { ports, handoff, punted, loss, capture, now: 0, shortest_body, flows, scratch };
        egress.update_fast_path();
        egress
    }

    /// Returns whether anything is still waiting to leave.
    pub fn flush(&mut self) -> bool {
        let mut is_pending = false;
        for port in self.ports.iter_mut().filter(|port| port.flushed_at != port.counters.tx_packets)
        {
            if port.transmitter.flush() {
                is_pending |= port.is_up;
            } else {
                port.flushed_at = port.counters.tx_packets;
            }
        }
        is_pending
    }

    /// Whether frames on `port` must be checked one by one.
    pub fn needs_slow_path(&self, port: PortId) -> bool {
        self.ports[usize::from(port)].direct_limit == 0
    }

    /// Call it after a change to `loss`, `capture` or a link.
    pub fn update_fast_path(&mut self) {
        let is_watched = self.capture.is_some() || self.loss.can_lose();
        for port in &mut self.ports {
            port.direct_limit = if port.is_up && !is_watched { port.max_frame } else { 0 };
        }
        let direct = self.ports.iter().filter(|port| port.direct_limit > 0);
        self.shortest_body = direct.map(|port| port.shortest_body).min().unwrap_or(usize::MAX);
    }

    /// Sends only a head if the recipient is on the port whose latest body is `body`.
    #[inline(always)]
    fn send_around<const N: usize>(
        &mut self,
        port: Option<PortId>,
        mut to: Recipient<'_>,
        header: [u8; N],
        body: &[u8],
    ) {
        let has_body = port == Some(to.port);
        if !(has_body && self.ports[usize::from(to.port)].send_head(&mut to, header, body.len())) {
            to.send_copy(self, header, body);
        }
    }

    #[cold]
    #[inline(never)]
    fn transmit_slow_path(&mut self, id: PortId, frame: &[u8]) {
        let (port, len) = (&mut self.ports[usize::from(id)], frame.len());
        if !port.is_up || port.max_frame == 0 {
            return port.counters.tx_link_down += 1;
        }
        if len > port.max_frame {
            return port.counters.tx_too_long += 1;
        }
        if self.loss.loses() {
            return port.counters.tx_simulated_loss += 1;
        }
        let mut waiting_since = None;
        loop {
            if let Some(room) = port.transmitter.reserve(len) {
                break room.copy_from_slice(frame);
            }
            if !port.wait(&mut waiting_since) {
                return;
            }
        }
        port.counters.count_sent(len);
        port.counters.tx_multicast += u64::from(frame[0] & 1);
        if let Some(capture) = &mut self.capture {
            capture.record(self.now, id, frame);
        }
    }
}

impl Output for Egress {
    #[inline(always)]
    fn transmit(&mut self, id: PortId, len: usize, write: impl FnOnce(&mut [u8])) {
        let port = &mut self.ports[usize::from(id)];
        if len <= port.direct_limit
            && let Some(frame) = port.transmitter.reserve(len)
        {
            port.counters.count_sent(len);
            // Saying the length again lets the compiler drop the checks in `write`.
            write(&mut frame[..len]);
        } else {
            // Passing `write` on would have the fast path keep all that it captures in memory.
            write(&mut self.scratch[..len]);
            let scratch = std::mem::take(&mut self.scratch);
            self.transmit_slow_path(id, &scratch[..len]);
            self.scratch = scratch;
        }
    }

    #[inline(always)]
    fn multicast<'a, const N: usize>(
        &mut self,
        mut recipients: impl Iterator<Item = Recipient<'a>>,
        header: [u8; N],
        body: &[u8],
    ) {
        let len = Ethernet::HEADER_LEN + Datagram::HEADERS_LEN + N + body.len();
        if let [port] = &mut self.ports[..]
            && port.shares_payloads
            && len <= port.direct_limit
        {
            self.flows.clear();
            self.flows.extend(recipients.map(|to| to.template.flow(to.ports)));
            if !self.flows.is_empty() {
                port.send_shared(&self.flows, len, &header, body);
            }
            return;
        }
        if body.len() >= self.shortest_body && recipients.size_hint().1 != Some(1) {
            let Some(first) = recipients.next() else { return };
            let port = first.port;
            let room = self.reserve_body(port, body.len());
            let port = room.map(|room| room.copy_from_slice(body)).map(|()| port);
            self.send_around(port, first, header, body);
            for to in recipients {
                self.send_around(port, to, header, body);
            }
            return;
        }
        for recipient in recipients {
            recipient.send_copy(self, header, body);
        }
    }

    #[inline(always)]
    fn reserve_body(&mut self, port: PortId, len: usize) -> Option<&mut [u8]> {
        let port = &mut self.ports[usize::from(port)];
        let is_worth_it = (port.shortest_body..port.direct_limit).contains(&len);
        is_worth_it.then(|| port.transmitter.reserve_body(len))?
    }

    #[inline(always)]
    fn multicast_body<'a>(
        &mut self,
        port: PortId,
        recipients: impl Iterator<Item = Recipient<'a>>,
        payload: &[u8],
    ) {
        for to in recipients {
            self.send_around(Some(port), to, [], payload);
        }
    }

    fn forward(&mut self, port: PortId, frame: &[u8]) {
        self.transmit_slow_path(port, frame);
    }

    #[inline]
    fn hand_off(&mut self, core: usize, port: PortId, burst: &Burst<'_>, count: usize) {
        self.handoff.push(core, port, burst, count);
    }

    fn note_unsummed(&mut self, port: PortId, frame: &[u8], verdict: Verdict) {
        self.ports[usize::from(port)].counters.count_unsummed(frame, verdict);
    }

    fn to_connection_manager(&mut self, port: PortId, frame: &[u8]) -> bool {
        self.punted.push(port, frame)
    }
}
