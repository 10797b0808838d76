//! The poll loop: read a burst from each port and from the other cores, run any task of the
//! controller, flush what there is to send, give back the buffers that nothing needs any more, and
//! sleep if there has long been nothing to do.

#![allow(unsafe_code)]

use std::{mem, sync::Arc};

use swml_io::Receiver;
use swml_switch::{Loan, Nanos, Output, Pipeline, PortId, Settings, Verdict};
use swml_wire::Burst;

use crate::{
    BURST, Capture, Clock, CoreCounters, Loss, PortCounters, PortLane, Punted, TxState,
    egress::{Egress, TxPort},
    handoff::{CoreInbox, Handoff},
    loans::Loans,
    loss::LossInjector,
    sleep::{WakeSources, sleep},
    task::Mailbox,
};

/// After this long without a frame, a spinning core lets others that share its CPU run.
const YIELD_AFTER: Nanos = 20_000;

/// What a core starts with.
pub struct CorePlan {
    /// The CPU to pin it to, if any.
    pub cpu: Option<usize>,
    pub settings: Settings,
    /// Its lane of each port.
    pub ports: Vec<PortLane>,
}

/// Everything that one poll thread owns.
pub struct Core {
    pub pipeline: Pipeline,
    pub counters: CoreCounters,
    /// The longest that one task of the controller has taken.
    pub longest_task: Nanos,
    index: usize,
    receivers: Vec<Box<dyn Receiver>>,
    loans: Loans,
    wake_sources: Vec<WakeSources>,
    ingress_loss: LossInjector,
    egress: Egress,
    pub(crate) is_stopping: bool,
}

impl Core {
    pub(crate) fn new(plan: CorePlan, inboxes: Arc<[CoreInbox]>, punted: Arc<Punted>) -> Self {
        let index = plan.settings.steering.core;
        let split = |port: PortLane| {
            (
                port.lane.receiver,
                port.wake_sources,
                TxPort::new(port.lane.transmitter, port.max_frame),
            )
        };
        let (mut receivers, wake_sources, ports): (Vec<_>, _, _) =
            plan.ports.into_iter().map(split).collect();
        let (ingress_loss, loss) = Loss::default().injectors(index);
        let handoff = Handoff::new(index, inboxes);
        Self {
            pipeline: Pipeline::new(plan.settings),
            counters: CoreCounters::default(),
            longest_task: 0,
            index,
            loans: Loans::new(&mut receivers),
            receivers,
            wake_sources,
            ingress_loss,
            egress: Egress::new(ports, handoff, punted, loss),
            is_stopping: false,
        }
    }

    pub(crate) fn run(
        &mut self,
        mailbox: &Mailbox<Self>,
        inbox: &CoreInbox,
        clock: Clock,
        idle: Nanos,
    ) {
        let mut now = clock.now();
        let mut last_frame = now;
        while !self.is_stopping {
            let has_task = mailbox.has_task();
            let (frames, has_skipped) = self.receive(now, !has_task);
            if has_task && self.settle_claims() {
                let took = mailbox.serve(self, clock);
                self.longest_task = self.longest_task.max(took);
            }
            let is_sending = self.egress.flush();
            self.give_back();

            let began = mem::replace(&mut now, clock.now());
            if frames > 0 {
                self.counters.bursts += 1;
                self.counters.busy += now - began;
                last_frame = now;
            } else if now - last_frame >= idle && !self.is_stopping {
                // A skipped port may hold frames that it has read, and those wake nobody.
                let has_backlog = is_sending || has_skipped || self.egress.handoff.room() < BURST;
                sleep(inbox, || mailbox.has_task(), &self.wake_sources, has_backlog);
                let fell_asleep = mem::replace(&mut now, clock.now());
                self.counters.asleep += now - fell_asleep;
            } else if now - last_frame >= YIELD_AFTER {
                std::thread::yield_now();
                now = clock.now();
            }
        }
    }

    /// Processes a burst from each port and from the other cores, and returns how many frames, and
    /// whether a port was left out because another core is behind.
    fn receive(&mut self, now: Nanos, may_hold: bool) -> (usize, bool) {
        let Self { pipeline, egress, loans, ingress_loss, counters, .. } = self;
        pipeline.set_time(now);
        egress.now = now;

        let (mut received, mut has_skipped) = (0, false);
        for (port, receiver) in (0..=PortId::MAX).zip(&mut self.receivers) {
            let room = egress.handoff.room().min(loans.room(port));
            let mut take = |egress: &mut Egress, burst: Burst<'_>, loan| {
                egress.ports[usize::from(port)].counters.rx_bytes += burst.size().1 as u64;
                // SAFETY: only a lender's frames have a loan, and `give_back` asks before it ends one.
                unsafe { process(pipeline, egress, port, burst, loan, Some(ingress_loss)) };
            };
            let count = match receiver.lender() {
                _ if room == 0 => 0,
                // SAFETY: `give_back` asks the hand-off too, and a lender outlives its loans.
                Some(lender) => unsafe {
                    let loan = Some(loans.next());
                    egress.handoff.set_loan(loan);
                    let count = lender.lend(room, &mut |frames| {
                        take(egress, Burst::Frames(frames), loan.filter(|_| may_hold))
                    });
                    egress.handoff.set_loan(None);
                    count
                },
                None => receiver.receive_bursts(room, &mut |burst| take(egress, burst, None)),
            };
            loans.begin(port, count);
            egress.ports[usize::from(port)].counters.rx_packets += count as u64;
            received += count;
            has_skipped |= room == 0;
            egress.handoff.flush();
        }

        let mut handed_in = 0;
        while handed_in < BURST
            && let Some(mut batch) = egress.handoff.take()
        {
            handed_in += batch.frames;
            for (port, burst) in batch.bursts() {
                // SAFETY: there is no loan. Holding these frames would stall the core that has it.
                unsafe { process(pipeline, egress, port, burst, None, None) };
            }
            egress.handoff.give_back(batch);
        }
        counters.packets += received as u64;
        counters.handed_in += handed_in as u64;
        counters.handoff_stalls += u64::from(has_skipped);
        (received + handed_in, has_skipped)
    }

    /// Ends the loans that nothing needs. Before a port would run out, the oldest frames are parked.
    fn give_back(&mut self) {
        let Self { pipeline, egress, loans, .. } = self;
        loop {
            let (held, handed_off) = (pipeline.oldest_loan(), egress.handoff.oldest_loan());
            let needed = held.into_iter().chain(handed_off).min();
            loans.end_before(needed.unwrap_or(Loan::MAX), &mut self.receivers);
            if held != Some(loans.oldest()) || !loans.is_short() {
                return;
            }
            pipeline.recall(egress);
        }
    }

    /// Parks about a burst of the held frames, and returns whether there are no more. A task waits for
    /// that, so that it sees nothing unchecked and can take a lane away. Its counters are then brought
    /// up to date.
    #[cold]
    fn settle_claims(&mut self) -> bool {
        let enough = self.pipeline.claims.parked + BURST as u64;
        while self.pipeline.oldest_loan().is_some() {
            if self.pipeline.claims.parked >= enough {
                return false;
            }
            self.pipeline.recall(&mut self.egress);
        }
        let claims = &self.pipeline.claims;
        (self.counters.held, self.counters.parked) = (claims.held, claims.parked);
        true
    }

    /// Whether other cores may still read frames of a loan before `loan`.
    pub(crate) fn has_lent_before(&self, loan: Loan) -> bool {
        self.egress.handoff.oldest_loan().is_some_and(|oldest| oldest < loan)
    }

    /// Gives the counters of each port in turn.
    pub fn port_counters(&self) -> impl Iterator<Item = &PortCounters> {
        self.egress.ports.iter().map(|port| &port.counters)
    }

    /// `None` for a port that has no device to wait for.
    pub fn tx_state(&mut self, port: PortId) -> Option<TxState> {
        // Tasks run before the loop's flush, and this burst's frames must not look stuck.
        self.egress.flush();
        self.egress.ports[usize::from(port)].state()
    }

    /// Returns the new lane's first loan. The old lane must live while there is an earlier one.
    pub(crate) fn swap_lane(&mut self, port: PortId, other: &mut PortLane) -> Loan {
        self.loans.replace(port, &mut *other.lane.receiver);
        let port = usize::from(port);
        mem::swap(&mut self.receivers[port], &mut other.lane.receiver);
        mem::swap(&mut self.wake_sources[port], &mut other.wake_sources);
        self.egress.ports[port].swap(&mut other.lane.transmitter, other.max_frame);
        self.egress.update_fast_path();
        self.loans.next()
    }

    /// Frames for a port that is down are dropped without waiting, until it delivers one.
    pub fn set_link(&mut self, port: PortId, is_up: bool) {
        self.egress.ports[usize::from(port)].is_up = is_up;
        self.egress.update_fast_path();
    }

    pub fn set_loss(&mut self, loss: Loss) {
        (self.ingress_loss, self.egress.loss) = loss.injectors(self.index);
        self.egress.update_fast_path();
    }

    pub fn swap_capture(&mut self, capture: &mut Option<Capture>) {
        mem::swap(&mut self.egress.capture, capture);
        self.egress.update_fast_path();
    }

    /// Sends a frame that the controller made.
    pub fn send(&mut self, port: PortId, frame: &[u8]) {
        self.egress.forward(port, frame);
    }
}

/// # Safety
///
/// With a `loan`, as for [`Pipeline::process_lent`].
#[inline(never)]
unsafe fn process(
    pipeline: &mut Pipeline,
    egress: &mut Egress,
    port: PortId,
    burst: Burst<'_>,
    loan: Option<Loan>,
    loss: Option<&mut LossInjector>,
) {
    let mut loss = loss.filter(|loss| loss.can_lose());
    if egress.needs_slow_path(port) || loss.is_some() {
        burst.for_each(|frame| {
            let is_lost = loss.as_mut().is_some_and(|loss| loss.loses());
            process_slow_path(pipeline, egress, port, frame, is_lost);
        });
    } else {
        // SAFETY: the caller has promised it.
        unsafe { pipeline.process_lent(port, burst, loan, egress) };
    }
}

/// Takes a frame on a port that is captured, has simulated loss, or is marked as down.
#[inline(never)]
fn process_slow_path(
    pipeline: &mut Pipeline,
    egress: &mut Egress,
    port: PortId,
    frame: &[u8],
    is_lost: bool,
) {
    // A link that has just come up delivers frames before the controller has noticed.
    if !mem::replace(&mut egress.ports[usize::from(port)].is_up, true) {
        egress.update_fast_path();
    }
    let captured =
        egress.capture.as_mut().and_then(|capture| capture.record(egress.now, port, frame));
    let verdict = if is_lost {
        pipeline.verdicts.count(Verdict::SimulatedLoss);
        egress.note_unsummed(port, frame, Verdict::SimulatedLoss);
        Verdict::SimulatedLoss
    } else {
        pipeline.process(port, frame, egress)
    };
    if let (Some(number), Some(capture)) = (captured, &mut egress.capture) {
        capture.set_verdict(number, verdict);
    }
}
