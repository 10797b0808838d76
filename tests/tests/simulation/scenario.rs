//! What a seed stands for.

use std::time::Duration;

use fastrand::Rng;
use swml_wire::PayloadSize;
use swml_worker::protocol::Plan;

use crate::network::Faults;

/// Something that must make the run end in errors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trouble {
    RankCrashes,
    SwitchCrashes,
    /// In one call, one rank passes another length or type.
    RankDisagrees,
}

#[derive(Clone, Debug)]
pub struct Scenario {
    pub seed: u64,
    pub plan: Plan,
    pub is_roce: bool,
    pub reorder_safe: bool,
    pub cores: usize,
    pub stripe: usize,
    pub udp_ports: usize,
    pub calls: usize,
    pub max_blocks: usize,
    /// The longest that a rank computes between calls.
    pub max_pause: Duration,
    pub faults: Faults,
    pub trouble: Option<Trouble>,
}

impl Scenario {
    pub fn in_order(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let is_roce = rng.bool();
        let is_crowd = rng.u8(..100) == 0;
        let plan = Plan {
            workers: if is_crowd {
                rng.usize(60..=128)
            } else {
                pick(&mut rng, [1, 2, 2, 3, 3, 5])
            },
            payload: PayloadSize::from_code(pick(&mut rng, [0, 0, 0, 1])).unwrap(),
            channels: rng.usize(1..=if is_crowd { 2 } else { 6 }),
            packets_per_message: if is_roce && !is_crowd { pick(&mut rng, [1, 2, 4]) } else { 1 },
        };
        let faults = Faults {
            loss: pick(&mut rng, [0.0, 0.01, 0.05, 0.2]) / plan.packets_per_message as f64,
            duplication: pick(&mut rng, [0.0, 0.05, 0.3]) / plan.packets_per_message as f64,
            // UDP requests have no checksum that the switch reads.
            corruption: if is_roce { pick(&mut rng, [0.0, 0.01]) } else { 0.0 },
            jitter: Duration::from_micros(pick(&mut rng, [1, 100, 3000])),
            reordering: 0.0,
        };
        Self {
            seed,
            plan,
            is_roce,
            reorder_safe: false,
            cores: rng.usize(1..=3),
            stripe: pick(&mut rng, [1, 2, 128]),
            udp_ports: rng.usize(1..=3),
            calls: rng.usize(2..=4),
            max_blocks: plan.channels * 3,
            max_pause: Duration::from_micros(pick(&mut rng, [0, 200, 40_000])),
            faults,
            trouble: None,
        }
    }

    pub fn reordering(seed: u64) -> Self {
        let mut scenario = Self { reorder_safe: true, ..Self::in_order(seed) };
        let share = pick(&mut Rng::with_seed(!seed), [0.02, 0.1, 0.3]);
        scenario.faults.reordering = share / scenario.plan.packets_per_message as f64;
        scenario
    }

    pub fn any(seed: u64) -> Self {
        if seed.is_multiple_of(3) { Self::in_order(seed) } else { Self::reordering(seed) }
    }

    /// Enough calls to wrap the 8-bit job number.
    pub fn with_short_calls(self) -> Self {
        let plan = Plan { workers: self.plan.workers.min(3), ..self.plan };
        Self { plan, calls: 330, max_blocks: 1 + self.seed as usize % 2, ..self }
    }

    pub fn with(self, trouble: Trouble) -> Self {
        let plan = Plan { workers: self.plan.workers.max(2), ..self.plan };
        Self { plan, trouble: Some(trouble), ..self }
    }
}

pub fn pick<T: Copy, const N: usize>(rng: &mut Rng, choices: [T; N]) -> T {
    choices[rng.usize(..N)]
}
