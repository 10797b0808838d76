//! One thread's part of a host's memory. Each epoch has new parts, behind those of the one before.

// Mapping memory that other processes write is unsafe.
#![allow(unsafe_code)]

use std::{
    fs::File,
    io::{self, Write},
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
};

use memmap2::{MmapMut, MmapOptions, MmapRaw};
use nix::fcntl::{FallocateFlags, fallocate};
use swml_worker_core::{
    Error, failed_to,
    host::{Layout, Link},
    membership::Agreement,
    native::Thread,
};

use super::{Host, SHARE_MEMORY};

/// The words before the rings. The first counts the ranks that have left them.
const HEADER: usize = 8;

/// Where the parts of the rank's latest epoch begin and end. All ranks go through the same epochs.
#[derive(Default)]
pub struct Place {
    epoch: u64,
    start: usize,
    end: usize,
}

pub struct Mapping {
    file: Arc<File>,
    place: Arc<Mutex<Place>>,
    memory: MmapRaw,
    /// Where that is in the file. A thread whose epoch has yet to begin has memory of its own.
    offset: Option<usize>,
    thread: Thread,
    ranks: usize,
    others: Arc<File>,
}

impl Mapping {
    /// A write to the eventfd `others` wakes the other side.
    pub fn new(
        host: &Host,
        agreement: &Agreement,
        thread: Thread,
        others: Arc<File>,
    ) -> Result<Self, Error> {
        let (layout, ranks) = (agreement.layout(), agreement.local_ranks.len());
        let memory = MmapMut::map_anon(len_of(&layout)).map_err(failed_to(SHARE_MEMORY))?.into();
        let (file, place) = (host.files[0].clone(), host.place.clone());
        let mut mapping = Self { file, place, memory, offset: None, thread, ranks, others };
        // A thread for a later epoch renews its link when that begins.
        if layout.epoch == 0 {
            mapping.renew(&layout)?;
        }
        Ok(mapping)
    }

    fn map(&self, layout: &Layout) -> io::Result<(MmapRaw, usize)> {
        let (mut place, len) = (self.place.lock().expect("no holder panics"), len_of(layout));
        if place.epoch < layout.epoch {
            (place.epoch, place.start) = (layout.epoch, place.end);
        }
        place.end = place.start + self.thread.count * len;
        self.file.set_len(place.end as u64)?;
        let offset = place.start + self.thread.index * len;
        Ok((MmapOptions::new().offset(offset as u64).len(len).map_raw(&*self.file)?, offset))
    }

    /// The last rank to leave a part frees it.
    fn leave(&mut self) {
        if let Some(offset) = self.offset.take()
            && self.all()[0].fetch_add(1, SeqCst) + 1 == self.ranks as u64
        {
            let free = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
            // Otherwise the memory is only freed later, with the job.
            fallocate(&*self.file, free, offset as i64, self.memory.len() as i64).ok();
        }
    }

    #[inline]
    fn all(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is aligned, the file cannot shrink, and others may write atomics.
        unsafe { std::slice::from_raw_parts(self.memory.as_ptr().cast(), self.memory.len() / 8) }
    }
}

/// That is a whole number of pages on any CPU.
fn len_of(layout: &Layout) -> usize {
    (8 * (HEADER + layout.words())).next_multiple_of(64 << 10)
}

impl Link for Mapping {
    fn words(&self) -> &[AtomicU64] {
        &self.all()[HEADER..]
    }

    fn wake_others(&self) {
        (&*self.others).write_all(&1_u64.to_ne_bytes()).expect("an eventfd never fills up");
    }

    fn renew(&mut self, layout: &Layout) -> Result<(), Error> {
        let (memory, offset) = self.map(layout).map_err(failed_to(SHARE_MEMORY))?;
        self.leave();
        (self.memory, self.offset) = (memory, Some(offset));
        Ok(())
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        self.leave();
    }
}
