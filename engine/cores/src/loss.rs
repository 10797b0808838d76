use std::fmt;

/// Simulated loss, frame by frame. The same seed and traffic lose the same frames.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Loss {
    /// The probability of losing a frame that arrives, from 0 to 1.
    pub ingress: f64,
    /// The same for a frame that leaves.
    pub egress: f64,
    pub seed: u64,
}

/// One direction of a [`Loss`], on one core.
pub(crate) struct LossInjector {
    probability: f64,
    random: fastrand::Rng,
}

impl Loss {
    pub fn check(probability: f64) -> Result<f64, String> {
        Some(probability).filter(|p| (0.0..=1.0).contains(p)).ok_or_else(|| {
            format!("{probability} is not a probability from 0 to 1: for 5%, write 0.05")
        })
    }

    /// Returns one for ingress and one for egress.
    pub(crate) fn injectors(&self, core: usize) -> (LossInjector, LossInjector) {
        let mut seeds = fastrand::Rng::with_seed(self.seed ^ (core as u64) << 48);
        let mut injectors = |probability| LossInjector { probability, random: seeds.fork() };
        (injectors(self.ingress), injectors(self.egress))
    }
}

impl fmt::Display for Loss {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [ingress, egress] = [self.ingress, self.egress].map(|p| 100.0 * p);
        write!(
            out,
            "Simulated loss: ingress {ingress:.2}%, egress {egress:.2}%, seed {}",
            self.seed
        )
    }
}

impl LossInjector {
    #[inline(always)]
    pub fn loses(&mut self) -> bool {
        self.can_lose() && self.random.f64() < self.probability
    }

    pub fn can_lose(&self) -> bool {
        self.probability > 0.0
    }
}
