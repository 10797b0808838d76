//! Tells a loss from a core of the switch that has fallen behind the others.

/// With fewer rounds in flight than this for each core, some cores have nothing to answer.
const ROUNDS_PER_CORE: usize = 4;

/// How far each core has answered. A core answers its own channels in order.
#[derive(Debug)]
pub struct Cores {
    stripe: usize,
    /// For each core, the place in the order of sending of the newest round that it has answered.
    answered: Vec<u64>,
}

impl Cores {
    /// The cores own `stripe` consecutive channels each, in turn.
    pub fn new(count: usize, stripe: usize) -> Self {
        Self { stripe: stripe.max(1), answered: vec![0; count.max(1)] }
    }

    pub fn on_result(&mut self, channel: usize, order: u64) {
        // One core needs no record, which saves two divisions for each packet.
        if self.answered.len() > 1 {
            let owner = self.owner(channel);
            self.answered[owner] = order.max(self.answered[owner]);
        }
    }

    /// Whether a round may have been overtaken only because its core is behind.
    pub fn may_lag(&self, channel: usize, order: u64, window: usize) -> bool {
        let count = self.answered.len();
        count > 1 && window >= ROUNDS_PER_CORE * count && self.answered[self.owner(channel)] < order
    }

    fn owner(&self, channel: usize) -> usize {
        channel / self.stripe % self.answered.len()
    }
}
