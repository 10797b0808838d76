//! What is simulated: the job, its hosts, the switch and the faults.

use fastrand::Rng;
use swml_switch::Nanos;
use swml_wire::PayloadSize;
use swml_worker_core::tofino::Plan;

use crate::{links::Shaping, network::Faults};

pub const US: Nanos = 1000;
pub const MS: Nanos = 1000 * US;

/// Something that must make the launch end in errors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trouble {
    RankCrashes,
    SwitchCrashes,
    /// In one call, one rank passes another length or type.
    RankDisagrees,
}

/// A rank's CPU, and its link to the switch.
#[derive(Clone, Copy, Debug, Default)]
pub struct Host {
    /// The time that it computes before each call. Up to a tenth is added at random.
    pub compute: Nanos,
    /// A further random time, of at most this.
    pub compute_jitter: Nanos,
    /// A further fixed time, before every `extra_every`th call.
    pub extra: Nanos,
    pub extra_every: usize,
    /// Ranks with the same CPU number take turns.
    pub cpu: usize,
    pub cpu_per_packet: Nanos,
    /// The chance that a turn on the CPU starts with a pause of up to 12 ms.
    pub pauses: f64,
    pub wire_per_packet: Nanos,
    /// The link's latency in each direction.
    pub latency: Nanos,
    /// The shares of frames that are lost on the way to the switch, and on the way back.
    pub loss_up: f64,
    pub loss_down: f64,
}

#[derive(Clone, Debug, Default)]
pub struct Scenario {
    pub seed: u64,
    /// One for each rank.
    pub hosts: Vec<Host>,
    pub is_roce: bool,
    pub reorder_safe: bool,
    /// The switch goes by each rank's numbering, as it does for workers that ask for nothing.
    pub filters_late: bool,
    /// The bytes of values in a packet.
    pub payload: usize,
    pub packets_per_message: usize,
    /// The packets that a rank may have in flight.
    pub window: usize,
    pub udp_ports: usize,
    pub calls: usize,
    /// The most packets in a call.
    pub call_len: usize,
    pub cores: usize,
    pub stripe: usize,
    pub switch_per_packet: Nanos,
    /// A period, and for how long the first core stands still at the end of each.
    pub core_pauses: Option<(Nanos, Nanos)>,
    pub faults: Faults,
    /// If set, links have a rate and a finite queue, and all calls have the full length.
    pub shaping: Option<Shaping>,
    pub trouble: Option<Trouble>,
    /// If set, the switch keeps a capture and observes one slot in this many. All calls then have
    /// the full length, so that a test knows which figures to expect.
    pub stride: Option<u16>,
}

impl Scenario {
    /// A random job on infinitely fast hosts, with every fault but reordering.
    pub fn in_order(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let is_roce = rng.bool();
        let is_large = rng.u8(..100) == 0;
        let workers =
            if is_large { rng.usize(60..=128) } else { pick(&mut rng, [1, 2, 2, 3, 3, 5]) };
        let payload = pick(&mut rng, [128, 128, 128, 256]);
        let channels = rng.usize(1..=if is_large { 2 } else { 6 });
        let packets_per_message = if is_roce && !is_large { pick(&mut rng, [1, 2, 4]) } else { 1 };
        let window = channels * packets_per_message;
        let loss = pick(&mut rng, [0.0, 0.01, 0.05, 0.2]) / packets_per_message as f64;
        let faults = Faults {
            duplication: pick(&mut rng, [0.0, 0.05, 0.3]) / packets_per_message as f64,
            // UDP requests have no checksum that the switch reads.
            corruption: if is_roce { pick(&mut rng, [0.0, 0.01]) } else { 0.0 },
            jitter: pick(&mut rng, [US, 100 * US, 3 * MS]),
            ..Faults::default()
        };
        let host = Host {
            compute_jitter: pick(&mut rng, [0, 200 * US, 40 * MS]),
            latency: 10 * US,
            loss_up: loss,
            loss_down: loss,
            ..Host::default()
        };
        Self {
            seed,
            hosts: (0..workers).map(|cpu| Host { cpu, ..host }).collect(),
            is_roce,
            payload,
            packets_per_message,
            window,
            udp_ports: rng.usize(1..=3),
            calls: rng.usize(2..=4),
            call_len: 3 * window,
            cores: rng.usize(1..=3),
            stripe: pick(&mut rng, [1, 2, 128]),
            faults,
            ..Self::default()
        }
    }

    pub fn reordering(seed: u64) -> Self {
        let mut scenario = Self { reorder_safe: true, ..Self::in_order(seed) };
        let share = pick(&mut Rng::with_seed(!seed), [0.02, 0.1, 0.3]);
        scenario.faults.reordering = share / scenario.packets_per_message as f64;
        scenario
    }

    /// The workers have not asked for a reorder-safe job.
    pub fn unasked(self) -> Self {
        Self { reorder_safe: false, filters_late: true, ..self }
    }

    pub fn any(seed: u64) -> Self {
        if seed.is_multiple_of(3) { Self::in_order(seed) } else { Self::reordering(seed) }
    }

    /// A profiled job of equal hosts on 10 Gbit/s links, with a window that fills them.
    pub fn healthy(workers: usize, is_roce: bool) -> Self {
        let host = |cpu| Host {
            compute: 500 * US,
            extra_every: 1,
            cpu,
            cpu_per_packet: 100,
            wire_per_packet: 900,
            latency: 10 * US,
            ..Host::default()
        };
        Self {
            seed: 1,
            hosts: (0..workers).map(host).collect(),
            is_roce,
            payload: 1024,
            packets_per_message: if is_roce { 4 } else { 1 },
            window: 64,
            udp_ports: 1,
            calls: 12,
            call_len: 512,
            cores: 1,
            stripe: 128,
            switch_per_packet: 100,
            stride: Some(1),
            ..Self::default()
        }
    }

    /// Makes enough calls to wrap the 8-bit job number.
    pub fn with_short_calls(mut self) -> Self {
        self.hosts.truncate(3);
        self.faults.straggling = if self.reorder_safe { 0.2 } else { 0.0 };
        let call_len = (1 + self.seed as usize % 2) * self.packets_per_message;
        Self { calls: 330, call_len, ..self }
    }

    pub fn with_trouble(mut self, trouble: Trouble) -> Self {
        self.hosts.resize(self.hosts.len().max(2), Host { cpu: 1, ..self.hosts[0] });
        Self { trouble: Some(trouble), ..self }
    }

    /// Changes the host of one rank.
    pub fn with(mut self, rank: usize, change: impl FnOnce(&mut Host)) -> Self {
        change(&mut self.hosts[rank]);
        self
    }

    pub fn with_all(mut self, change: impl FnMut(&mut Host)) -> Self {
        self.hosts.iter_mut().for_each(change);
        self
    }

    pub fn plan(&self) -> Plan {
        Plan {
            workers: self.hosts.len(),
            payload: PayloadSize::from_bytes(self.payload).unwrap(),
            channels: self.window / self.packets_per_message,
            packets_per_message: self.packets_per_message,
        }
    }
}

pub fn pick<T: Copy, const N: usize>(rng: &mut Rng, choices: [T; N]) -> T {
    choices[rng.usize(..N)]
}
