//! One AF_XDP socket with its buffers, bound to one queue.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
};

use libc::{SOL_XDP, xdp_desc};
use memmap2::{Advice, MmapMut, MmapOptions, MmapRaw};
use nix::errno::Errno;
use socket2::{Domain, Socket, Type};

use super::ring::Ring;
use crate::{lending::CREDIT, sys};

/// The kernel keeps this much of each receive chunk for itself.
const HEADROOM: usize = 256;
/// Extra receive chunks. With them the ring fills before the buffers run out, so that the kernel
/// counts an overrun as a full ring.
const SPARE_CHUNKS: usize = 64;
pub const TX_BUFFERS: usize = 2048;
/// The longest frame that fits one chunk.
pub const SINGLE_BUFFER_FRAME: usize = 4096 - HEADROOM;
const HUGEPAGE_BITS: u8 = 21;
const XDP_MAX_TX_SKB_BUDGET: i32 = 9;

/// How a socket's memory is cut up: receive chunks, then transmit buffers of one or more chunks.
#[derive(Clone, Copy, Debug)]
pub struct Geometry {
    pub max_frame: usize,
    pub chunk: usize,
    pub rx_entries: usize,
    pub rx_chunks: usize,
}

impl Geometry {
    /// For zero-copy, `hardware_ring` is how many chunks the driver may hold on to.
    pub fn new(max_frame: usize, ring_size: usize, hardware_ring: Option<usize>) -> Self {
        // Intel's drivers give the NIC whole KiB of a chunk, which in a small one is only 1024 B.
        let is_small = hardware_ring.is_none() && max_frame + HEADROOM <= 2048;
        let (chunk, hardware_ring) =
            (if is_small { 2048 } else { 4096 }, hardware_ring.unwrap_or(0));
        // The switch's longest packet takes two chunks.
        let rx_entries = if max_frame > SINGLE_BUFFER_FRAME { 2 * ring_size } else { ring_size };
        // All of a lane's credit may go to the frames of one queue.
        let rx_chunks = rx_entries + hardware_ring + SPARE_CHUNKS + CREDIT;
        Self { max_frame, chunk, rx_entries, rx_chunks }
    }

    /// The start of the chunk that `address` is in.
    #[inline]
    pub fn chunk_of(&self, address: u64) -> u64 {
        address & !(self.chunk as u64 - 1)
    }

    pub fn is_multi_buffer(&self) -> bool {
        self.max_frame > SINGLE_BUFFER_FRAME
    }

    pub fn tx_start(&self) -> usize {
        self.rx_chunks * self.chunk
    }

    pub fn tx_stride(&self) -> usize {
        self.max_frame.next_multiple_of(self.chunk)
    }

    /// Returns the MiB of memory for a port with that many queues and lanes.
    pub fn mebibytes(&self, queues: usize, lanes: usize) -> usize {
        (0..queues).map(|queue| self.bytes(queue < lanes)).sum::<usize>().div_ceil(1 << 20)
    }

    fn bytes(&self, transmits: bool) -> usize {
        self.tx_start() + if transmits { TX_BUFFERS * self.tx_stride() } else { 0 }
    }
}

/// A socket and the memory that it shares with the kernel.
pub struct Endpoint {
    socket: Socket,
    memory: MmapRaw,
    pub has_hugepages: bool,
}

impl Endpoint {
    /// The `len` bytes at `address`.
    #[inline]
    pub fn buffer(&self, address: usize, len: usize) -> *mut [u8] {
        assert!(address + len <= self.memory.len());
        std::ptr::slice_from_raw_parts_mut(self.memory.as_mut_ptr().wrapping_add(address), len)
    }

    /// Has each system call on the socket run the driver, in place of an interrupt.
    pub fn prefer_busy_polling(&self) -> io::Result<()> {
        // The time only has to be above 0, since no call waits. The budget is a burst.
        let options = [
            (libc::SO_PREFER_BUSY_POLL, 1),
            (libc::SO_BUSY_POLL_BUDGET, 64),
            (libc::SO_BUSY_POLL, 20),
        ];
        options
            .iter()
            .try_for_each(|(name, value)| sys::set_option(self, libc::SOL_SOCKET, *name, value))
    }

    pub fn was_unbound(&self) -> bool {
        self.socket.take_error().is_ok_and(|error| error.is_some())
    }

    pub fn statistics(&self) -> io::Result<libc::xdp_statistics> {
        sys::option(self, SOL_XDP, libc::XDP_STATISTICS)
    }
}

impl AsFd for Endpoint {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

pub struct RxRings {
    pub endpoint: Arc<Endpoint>,
    pub fill: Ring<u64>,
    pub rx: Ring<xdp_desc>,
}

pub struct TxRings {
    pub endpoint: Arc<Endpoint>,
    pub tx: Ring<xdp_desc>,
    pub completion: Ring<u64>,
}

pub fn new_socket() -> io::Result<Socket> {
    Socket::new(Domain::from(libc::AF_XDP), Type::from(libc::SOCK_RAW), None)
}

/// Creates an unbound socket whose fill ring holds every receive chunk.
pub fn create(geometry: &Geometry, transmits: bool) -> io::Result<(RxRings, Option<TxRings>)> {
    let socket = new_socket()?;
    let len = geometry.bytes(transmits);
    // The kernel aligns a mapping for transparent hugepages, too, only if it is whole ones.
    let mapped_len = len.next_multiple_of(1 << HUGEPAGE_BITS);
    // Hugepages save misses in the TLB and the IOMMU's, so a host that has none free is fine.
    let huge = MmapOptions::new().len(mapped_len).huge(Some(HUGEPAGE_BITS)).map_anon();
    let huge = huge.and_then(|memory| register(&socket, memory, len, geometry.chunk));
    let has_hugepages = huge.is_ok();
    let memory = huge.or_else(|_| {
        let memory = MmapMut::map_anon(mapped_len)?;
        let _ = memory.advise(Advice::HugePage);
        register(&socket, memory, len, geometry.chunk)
    })?;

    let fill_entries = geometry.rx_chunks.next_power_of_two();
    // Each buffer may be a head, which puts all the chunks of a body into the ring once more.
    let entries_per_buffer = 1 + geometry.tx_stride() / geometry.chunk;
    let tx_entries =
        if transmits { (TX_BUFFERS * entries_per_buffer).next_power_of_two() } else { 1 };
    let set = |option, value: usize| sys::set_option(&socket, SOL_XDP, option, &(value as u32));
    set(libc::XDP_UMEM_FILL_RING, fill_entries)?;
    set(libc::XDP_UMEM_COMPLETION_RING, tx_entries)?;
    set(libc::XDP_RX_RING, geometry.rx_entries)?;
    if transmits {
        set(libc::XDP_TX_RING, tx_entries)?;
        // In copy mode each frame counts against this until it has left.
        sys::set_send_buffer(&socket, TX_BUFFERS * geometry.tx_stride())?;
        // Kernels that lack this option send 32 frames for each system call in copy mode.
        let _ = set(XDP_MAX_TX_SKB_BUDGET, 128);
    }

    let layout: libc::xdp_mmap_offsets = sys::option(&socket, SOL_XDP, libc::XDP_MMAP_OFFSETS)?;
    let endpoint = Arc::new(Endpoint { socket, memory, has_hugepages });
    let fd = endpoint.as_fd();
    let mut fill = Ring::map(fd, libc::XDP_UMEM_PGOFF_FILL_RING, layout.fr, fill_entries)?;
    (0..geometry.rx_chunks).for_each(|chunk| fill.push((chunk * geometry.chunk) as u64));
    fill.submit();
    let rx = Ring::map(fd, libc::XDP_PGOFF_RX_RING as u64, layout.rx, geometry.rx_entries)?;
    let tx_rings = || {
        io::Result::Ok(TxRings {
            endpoint: endpoint.clone(),
            tx: Ring::map(fd, libc::XDP_PGOFF_TX_RING as u64, layout.tx, tx_entries)?,
            completion: Ring::map(fd, libc::XDP_UMEM_PGOFF_COMPLETION_RING, layout.cr, tx_entries)?,
        })
    };
    let tx = transmits.then(tx_rings).transpose()?;
    Ok((RxRings { endpoint, fill, rx }, tx))
}

/// Shares the first `len` bytes of `memory` with the kernel, which pins them.
fn register(socket: &Socket, memory: MmapMut, len: usize, chunk: usize) -> io::Result<MmapRaw> {
    let memory = MmapRaw::from(memory);
    let region = libc::xdp_umem_reg {
        addr: memory.as_mut_ptr().expose_provenance() as u64,
        len: len as u64,
        chunk_size: chunk as u32,
        headroom: 0,
        flags: 0,
        tx_metadata_len: 0,
    };
    sys::set_option(socket, SOL_XDP, libc::XDP_UMEM_REG, &region).map(|()| memory)
}

pub fn bind(socket: &Endpoint, interface: u32, queue: usize, flags: u16) -> Result<(), Errno> {
    let address = libc::sockaddr_xdp {
        sxdp_family: libc::AF_XDP as u16,
        sxdp_flags: flags | libc::XDP_USE_NEED_WAKEUP,
        sxdp_ifindex: interface,
        sxdp_queue_id: queue as u32,
        sxdp_shared_umem_fd: 0,
    };
    sys::bind(socket, &address)
}
