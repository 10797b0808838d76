//! Rows in memory: the daemon's poll cores on ports that cost nothing.

use std::{
    hint::black_box,
    sync::{Arc, atomic::Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use swml_cores::{BURST, CorePlan, Dataplane, PortLane};
use swml_io::{Lane, Lender, Transmitter};
use swml_switch::{
    Change, JobSpec, MemberSpec, Output, Pipeline, PortId, Settings, Steering, Verdict,
    observe::Observer, sum,
};
use swml_wire::{Burst, Transport};

use super::{
    ROUTE, Testbed, millis, on_cpu,
    traffic::{Control, Lending, Ring, SLOTS, Shape, Sink, Source, schedule},
};
use crate::turns::{Comparison, compare};

pub const TURN: Duration = millis(20);
pub const TURNS: usize = 21;

/// Cores that wait for each other poll for this long before they sleep.
const IDLE: Duration = millis(1);

fn settings(steering: Steering) -> Settings {
    Settings { steering, ..Settings::new(ROUTE.destination_mac, ROUTE.destination_ip) }
}

/// Poll cores that serve one job.
pub struct Cores {
    dataplane: Dataplane,
    control: Arc<Control>,
}

impl Cores {
    pub fn start(
        cpus: &[usize],
        (spec, members): (JobSpec, Vec<MemberSpec>),
        frame_len: usize,
        lane: impl Fn(Steering, Arc<Control>) -> Lane,
    ) -> Result<Self> {
        let control = Arc::new(Control::default());
        let plan = |(core, &cpu)| {
            let steering = Steering { core, cores: cpus.len(), ..Steering::ONE_CORE };
            let ports = vec![PortLane::new(lane(steering, control.clone()), frame_len)?];
            Ok(CorePlan { cpu: Some(cpu), settings: settings(steering), ports })
        };
        let plans = cpus.iter().enumerate().map(plan).collect::<Result<_>>()?;
        let dataplane = Dataplane::start(plans, IDLE)?;
        dataplane.apply(&Change::whole_job(&spec, &members))?;
        Ok(Self { dataplane, control })
    }

    /// Starts cores that each receive only their own slots.
    pub fn steered(cpus: &[usize], shape: Shape, is_readdressed: bool) -> Result<Self> {
        Self::start(cpus, shape.job(), shape.frame_len(), |steering, control| {
            let slots: Vec<_> =
                (0..SLOTS).filter(|&slot| steering.owner_of_slot(slot) == steering.core).collect();
            let packets = schedule(&slots, 0..shape.workers);
            let lender = Source::new(shape, packets, is_readdressed, control.clone());
            Lane::new(Lending { lender, control: control.clone() }, shape.sink(control))
        })
    }

    /// The packets summed so far, those with any other verdict, and the time that the cores have
    /// worked.
    fn progress(&self) -> (u64, u64, u64) {
        self.dataplane.run_on_each((0, 0, 0), |(summed, others, busy), core| {
            let is_summed = |verdict| matches!(verdict, Verdict::Added | Verdict::Completed);
            *summed += core.pipeline.verdicts.total(is_summed);
            *others += core
                .pipeline
                .verdicts
                .total(|verdict| !is_summed(verdict) && verdict != Verdict::HandedOff);
            *busy += core.counters.busy;
        })
    }

    /// Returns the packets for each second that the cores worked.
    pub fn turn(&self) -> Result<f64> {
        self.run().map(|(packets, busy, _)| packets / busy)
    }

    pub fn turn_by_the_clock(&self) -> Result<f64> {
        self.run().map(|(packets, _, elapsed)| packets / elapsed)
    }

    /// Returns the packets of a turn, the seconds that a core worked, and the seconds that passed.
    fn run(&self) -> Result<(f64, f64, f64)> {
        let (before, _, busy_before) = self.progress();
        let start = Instant::now();
        self.control.is_on.store(true, Relaxed);
        // Any call wakes the cores.
        self.dataplane.run_on_each((), |(), _| ());
        // A turn in which the cores were never scheduled has no rate.
        let results =
            || self.control.checked_sums.load(Relaxed) + self.control.wrong_sums.load(Relaxed);
        let earlier = results();
        for _ in 0..100 {
            thread::sleep(TURN);
            if results() > earlier {
                break;
            }
        }
        self.control.is_on.store(false, Relaxed);
        let elapsed = start.elapsed().as_secs_f64();
        thread::sleep(2 * IDLE);
        let (after, others, busy) = self.progress();
        ensure!(others == 0, "{others} packets were not summed");
        self.control.check()?;
        let seconds = (busy - busy_before) as f64 / 1e9 / self.dataplane.cores() as f64;
        Ok(((after - before) as f64, seconds, elapsed))
    }
}

impl Control {
    fn check(&self) -> Result<()> {
        ensure!(self.wrong_sums.load(Relaxed) == 0, "a sum is wrong");
        ensure!(self.checked_sums.load(Relaxed) > 0, "no sum came out to be checked");
        Ok(())
    }
}

/// Repeats `burst`, which handles [`BURST`] packets, for a turn.
pub fn rate_of(duration: Duration, mut burst: impl FnMut()) -> f64 {
    let (start, mut packets) = (Instant::now(), 0);
    while start.elapsed() < duration {
        (0..16).for_each(|_| burst());
        packets += 16 * BURST;
    }
    packets as f64 / start.elapsed().as_secs_f64()
}

/// Compares the engine with one vector add and one copy for each packet, on the same buffers and
/// with the same add. For RoCE the bare loop also takes one CRC of the frame.
pub fn pipeline(testbed: &Testbed, transport: Transport, bytes: usize) -> Result<Comparison> {
    let shape = Shape::new(transport, bytes, 4);
    let cores = Cores::steered(&testbed.cpus[1..], shape, false)?;

    let mut source =
        Source::new(shape, schedule(&Vec::from_iter(0..SLOTS), 0..4), false, Arc::default());
    let mut sink = shape.sink(Arc::default());
    let mut sets = Ring::new(2 * usize::from(SLOTS), bytes);
    let order: Vec<_> =
        source.schedule.iter().map(|packet| packet.round as u16 * SLOTS + packet.slot).collect();
    let mut bursts = order.chunks(BURST).cycle();
    let (len, values) = (shape.frame_len(), shape.values());
    let mut bare_burst = move || {
        for &set in bursts.next().unwrap_or_default() {
            let (frame, sums) = (source.ring.next(len), sets.buffer(set.into(), bytes));
            if transport == Transport::Roce {
                black_box(crc32fast::hash(frame));
            }
            sum::add(sums, &frame[values.clone()]);
            black_box(&mut sink.ring.next(len)[values.clone()]).copy_from_slice(sums);
        }
    };
    compare(
        testbed.turns(TURNS),
        || cores.turn(),
        || on_cpu(testbed.cpus[1], || Ok(rate_of(TURN, &mut bare_burst))),
    )
}

pub fn two_cores(testbed: &Testbed) -> Result<Comparison> {
    let shape = Shape::new(Transport::Udp, 1024, 4);
    let two = Cores::steered(&testbed.cpus, shape, false)?;
    let one = Cores::steered(&testbed.cpus[1..], shape, false)?;
    compare(testbed.turns(TURNS), || two.turn(), || one.turn())
}

pub fn many_workers(testbed: &Testbed) -> Result<Comparison> {
    let start = |workers| {
        Cores::steered(&testbed.cpus[1..], Shape::new(Transport::Udp, 1024, workers), true)
    };
    let (many, few) = (start(128)?, start(4)?);
    compare(testbed.turns(TURNS), || many.turn(), || few.turn())
}

/// Without `MAY_OBSERVE`, the pipeline is compiled as if there were no profiler.
pub struct Direct<'a, const MAY_OBSERVE: bool>(pub &'a mut Sink);

impl<const MAY_OBSERVE: bool> Output for Direct<'_, MAY_OBSERVE> {
    const MAY_OBSERVE: bool = MAY_OBSERVE;

    #[inline(always)]
    fn transmit(&mut self, _: PortId, len: usize, write: impl FnOnce(&mut [u8])) {
        self.0.reserve(len).map(write);
    }

    fn hand_off(&mut self, _: usize, _: PortId, _: &Burst<'_>, _: usize) {}

    fn to_connection_manager(&mut self, _: PortId, _: &[u8]) -> bool {
        false
    }
}

/// One pipeline and its buffers, which both sides share so that their placement in memory cannot
/// hide a difference of one per cent.
struct Shared {
    pipeline: Pipeline,
    source: Source,
    sink: Sink,
}

impl Shared {
    #[inline(never)]
    fn turn<const MAY_OBSERVE: bool>(&mut self, observer: &mut Option<Observer>) -> Result<f64> {
        std::mem::swap(&mut self.pipeline.observer, observer);
        let rate = rate_of(TURN / 8, || {
            self.source.lend(BURST, &mut |frames| {
                self.pipeline.process_burst(
                    0,
                    Burst::Frames(frames),
                    &mut Direct::<MAY_OBSERVE>(&mut self.sink),
                );
            });
            self.sink.flush();
        });
        std::mem::swap(&mut self.pipeline.observer, observer);
        if let Some(observer) = observer {
            ensure!(
                observer.lost == 0 && !observer.observations.is_empty(),
                "packets went unrecorded"
            );
            observer.observations.clear();
        }
        Ok(rate)
    }
}

/// Compares a pipeline that has `observer` with one that lacks the profiler's code.
pub fn profiler(testbed: &Testbed, mut observer: Option<Observer>) -> Result<Comparison> {
    let (shape, control) = (Shape::new(Transport::Udp, 1024, 4), Arc::new(Control::default()));
    let (spec, members) = shape.job();
    control.is_on.store(true, Relaxed);
    let comparison = on_cpu(testbed.cpus[1], || {
        let shared = std::cell::RefCell::new(Shared {
            pipeline: Pipeline::with_job(settings(Steering::ONE_CORE), &spec, &members)?,
            source: Source::new(
                shape,
                schedule(&Vec::from_iter(0..SLOTS), 0..4),
                false,
                control.clone(),
            ),
            sink: shape.sink(control.clone()),
        });
        let ours = || shared.borrow_mut().turn::<true>(&mut observer);
        compare(testbed.turns(8 * TURNS), ours, || shared.borrow_mut().turn::<false>(&mut None))
    })?;
    control.check().map(|()| comparison)
}

/// Measures the worst case, in which every packet is recorded.
pub fn profiler_on(testbed: &Testbed) -> Result<Comparison> {
    profiler(testbed, Some(Observer::new(1 << 18, 1)))
}
