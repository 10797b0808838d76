//! The frames that a core's ports have lent it.
//!
//! Each burst is a *loan*, and loans end in the order in which they began. So no frame is counted on
//! its own, and none can be forgotten.

use std::collections::VecDeque;

use swml_io::Receiver;
use swml_switch::{Loan, PortId};

use crate::BURST;

const MAX_LOANS: usize = 1024;

pub(crate) struct Loans {
    /// The number of the oldest loan that is out, or else of the next.
    oldest: Loan,
    /// The port and the count of frames of each loan from that on.
    out: VecDeque<(PortId, usize)>,
    /// How many more frames each port can lend, if it lends any.
    credits: Vec<Option<usize>>,
}

impl Loans {
    pub fn new(receivers: &mut [Box<dyn Receiver>]) -> Self {
        let credits = receivers.iter_mut().map(|it| it.lender().map(|it| it.credit())).collect();
        Self { oldest: 0, out: VecDeque::with_capacity(MAX_LOANS), credits }
    }

    pub fn oldest(&self) -> Loan {
        self.oldest
    }

    pub fn next(&self) -> Loan {
        self.oldest + self.out.len() as Loan
    }

    /// How many frames can be read from `port` now.
    pub fn room(&self, port: PortId) -> usize {
        match self.credits[usize::from(port)] {
            Some(_) if self.out.len() == MAX_LOANS => 0,
            credit => credit.unwrap_or(usize::MAX),
        }
    }

    /// Whether some port could not be read for a whole burst.
    pub fn is_short(&self) -> bool {
        self.out.len() + self.credits.len() > MAX_LOANS
            || self.credits.iter().flatten().any(|&credit| credit < BURST)
    }

    pub fn begin(&mut self, port: PortId, frames: usize) {
        if let Some(credit) = self.credits[usize::from(port)].as_mut().filter(|_| frames > 0) {
            *credit -= frames;
            self.out.push_back((port, frames));
        }
    }

    /// Gives back the frames of all loans before `needed`.
    pub fn end_before(&mut self, needed: Loan, receivers: &mut [Box<dyn Receiver>]) {
        while self.oldest < needed
            && let Some((port, frames)) = self.out.pop_front()
        {
            self.oldest += 1;
            let port = usize::from(port);
            if let (Some(credit), Some(lender)) =
                (&mut self.credits[port], receivers[port].lender())
            {
                *credit += frames;
                lender.take_back(frames);
            }
        }
    }

    /// Has `receiver` take over a port. What the old one has lent goes with it when it is dropped.
    pub fn replace(&mut self, port: PortId, receiver: &mut dyn Receiver) {
        self.out.iter_mut().filter(|loan| loan.0 == port).for_each(|loan| loan.1 = 0);
        self.credits[usize::from(port)] = receiver.lender().map(|lender| lender.credit());
    }
}
