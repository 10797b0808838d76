//! A table by slot and rank.

use std::io;

use bytemuck::Pod;

use crate::{slots::Contribution, zeroed::Zeroed};

/// A value for each rank of each slot.
pub(crate) struct PerRank<T> {
    workers: usize,
    table: Zeroed<T>,
}

impl<T: Pod> PerRank<T> {
    pub fn new(slots: usize, workers: u8) -> io::Result<Self> {
        let workers = usize::from(workers);
        Ok(Self { workers, table: Zeroed::new(slots * workers)? })
    }

    #[inline(always)]
    pub fn of_slot(&self, slot: usize) -> &[T] {
        &self.table[slot * self.workers..][..self.workers]
    }

    #[inline(always)]
    pub fn get_mut(&mut self, slot: usize, rank: u8) -> &mut T {
        &mut self.table[slot * self.workers + usize::from(rank)]
    }

    #[inline(always)]
    pub fn of_sender(&mut self, packet: &Contribution<'_>) -> &mut T {
        self.get_mut(packet.slot, packet.rank)
    }
}
