//! A port's mbufs: how many it needs, and whether all have come back.

use std::ffi::CString;

use super::{
    control::Control,
    shim::{self, MAX_BURST, Pool, Setup},
};
use crate::{Head, lending::CREDIT};

/// The mbufs that a thread keeps to itself. DPDK lets that grow by half.
const CACHE: usize = 256;
/// What DPDK adds to a buffer: the mbuf, its headroom, and the pool's header and padding.
const MBUF_OVERHEAD: usize = 384;
/// The size of the pieces in which memory is set aside.
const PIECE: usize = 16 << 10;

/// The pools of one port, with enough mbufs that no queue ever finds them empty.
pub struct Pools {
    pub frames: Pool,
    /// Only a port that sends bodies has these.
    pub heads: Option<Pool>,
}

impl Setup {
    /// Mbufs in the caches and the lanes of the poll cores and of one more thread.
    fn waiting_mbufs(&self) -> usize {
        (usize::from(self.tx_queues) + 1) * (2 * CACHE + 4 * MAX_BURST)
    }

    fn mbufs_in_rings(&self, queues: u16, ring: u16) -> usize {
        if self.rings_hold_mbufs { usize::from(queues) * usize::from(ring) } else { 0 }
    }

    fn frame_mbufs(&self) -> usize {
        self.waiting_mbufs()
            + self.mbufs_in_rings(self.rx_queues, self.rx_ring)
            + self.mbufs_in_rings(self.tx_queues, self.tx_ring)
            + usize::from(self.tx_queues) * CREDIT
    }

    /// A ring that was full of heads can keep them while whole frames take their places.
    fn head_mbufs(&self) -> usize {
        self.waiting_mbufs() + self.mbufs_in_rings(self.tx_queues, self.tx_ring)
    }

    /// About how much memory the pool of frames takes.
    pub fn pool_bytes(&self) -> usize {
        self.frame_mbufs() * (usize::from(self.buffer_len) + MBUF_OVERHEAD)
    }
}

impl Pools {
    /// Creates them on the port's NUMA node, if that leaves `spare_bytes` there.
    pub fn create(
        control: &mut Control,
        port: u16,
        setup: &Setup,
        spare_bytes: usize,
    ) -> Option<Self> {
        let wanted = [
            ("spare", spare_bytes.div_ceil(PIECE), PIECE, 0),
            ("frames", setup.frame_mbufs(), setup.buffer_len.into(), CACHE),
            ("heads", if setup.chains { setup.head_mbufs() } else { 0 }, size_of::<Head>(), CACHE),
        ];
        let mut is_complete = true;
        let [spare, frames, heads] = wanted.map(|(name, count, len, cache)| {
            (is_complete && count > 0).then_some(())?;
            let pool = control.create_pool(&pool_name(port, name), port, count, len, cache);
            is_complete = pool.is_some();
            pool
        });
        let unwanted = if is_complete { [spare, None] } else { [spare, frames] };
        // SAFETY: we have the lock, and nothing has used these pools.
        unwanted.into_iter().flatten().for_each(|pool| unsafe { shim::swml_free_pool(pool) });
        Some(Self { frames: frames.filter(|_| is_complete)?, heads })
    }

    pub fn exist_for(control: &mut Control, port: u16) -> bool {
        control.has_pool(&pool_name(port, "frames"))
    }

    pub fn each(&self) -> impl Iterator<Item = Pool> {
        [self.frames].into_iter().chain(self.heads)
    }
}

fn pool_name(port: u16, purpose: &str) -> CString {
    CString::new(format!("swml{port}-{purpose}")).expect("no NUL in a pool's name")
}
