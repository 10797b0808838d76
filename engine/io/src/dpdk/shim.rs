//! The declarations of `shim.c`.

use std::{
    ffi::{c_char, c_int, c_void},
    io, ptr,
};

use crate::sys::Plain;

/// The most frames that one call handles.
pub const MAX_BURST: usize = 64;

#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Mbuf(*mut c_void);

impl Mbuf {
    pub const NONE: Self = Self(ptr::null_mut());
}

// SAFETY: any thread may use an mbuf, one at a time.
unsafe impl Send for Mbuf {}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Frame {
    pub mbuf: Mbuf,
    /// The frame's first byte. It is null for a received frame that is spread over several mbufs.
    pub data: *mut u8,
    pub len: u32,
    /// For a head, the bytes that follow its own `len`.
    pub body_len: u32,
}

impl Frame {
    pub const NONE: Self = Self { mbuf: Mbuf::NONE, data: ptr::null_mut(), len: 0, body_len: 0 };
}

// SAFETY: `data` belongs to the mbuf, which any thread may use.
unsafe impl Send for Frame {}

/// A head that is to be chained to a body.
#[repr(C)]
pub struct Link {
    pub head: Mbuf,
    pub body: Mbuf,
    pub body_len: u16,
    /// How many references to add to the body.
    pub references: u16,
}

#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Pool(pub *mut c_void);

// SAFETY: DPDK's pools take any number of producers and consumers.
unsafe impl Send for Pool {}
// SAFETY: as above.
unsafe impl Sync for Pool {}

#[repr(C)]
pub struct Description {
    pub name: [u8; 64],
    pub driver: [u8; 64],
    pub arguments: [u8; 256],
    pub mac: [u8; 6],
    pub max_queues: u16,
    pub max_mtu: u16,
    /// The index of the kernel interface behind the port, or 0.
    pub kernel_index: u32,
    /// The port's NUMA node, or a negative number if it has none.
    pub numa_node: i32,
    pub has_rss: u8,
    /// Whether the driver sends frames of several mbufs.
    pub can_chain: u8,
}

// SAFETY: the structure holds only integers.
unsafe impl Plain for Description {}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Setup {
    pub rx_queues: u16,
    pub tx_queues: u16,
    pub rx_ring: u16,
    pub tx_ring: u16,
    /// The MTU that the driver is given, which may be less than the port really carries.
    pub mtu: u16,
    pub buffer_len: u16,
    pub rings_hold_mbufs: bool,
    /// Whether the driver must be told that it may spread a frame over several mbufs.
    pub scatters: bool,
    /// Whether the driver will be given heads that are chained to bodies.
    pub chains: bool,
    /// Whether the MTU is ours to set, rather than that of a kernel interface.
    pub owns_mtu: bool,
}

#[repr(C)]
#[derive(Default)]
pub struct Counters {
    pub missed: u64,
    pub rx_errors: u64,
    pub tx_errors: u64,
}

unsafe extern "C" {
    pub fn swml_init(argc: c_int, argv: *mut *mut c_char) -> c_int;
    pub fn swml_redirect_log(
        write: unsafe extern "C" fn(*mut c_void, *const u8, usize) -> isize,
    ) -> c_int;

    // These return constants, so they need neither the EAL nor a lock.
    /// The first part of DPDK's version.
    pub safe fn swml_year() -> u16;
    pub safe fn swml_port_limit() -> u16;

    // The caller of these must have a `Control`.
    pub fn swml_describe(port: u16, out: &mut Description) -> c_int;
    pub fn swml_configure(port: u16, setup: &mut Setup) -> c_int;
    pub fn swml_create_pool(
        name: *const c_char,
        port: u16,
        count: u32,
        len: u16,
        cache: u32,
    ) -> Pool;
    pub fn swml_has_pool(name: *const c_char) -> bool;
    pub fn swml_mbufs_in_use(pool: Pool) -> u32;
    pub fn swml_free_pool(pool: Pool);
    pub fn swml_start(port: u16, setup: &Setup, pool: Pool) -> c_int;
    pub fn swml_restart(port: u16) -> c_int;
    pub fn swml_close(port: u16);
    pub fn swml_set_promiscuous(port: u16, on: bool) -> c_int;
    pub fn swml_link(port: u16, speed: &mut u32) -> c_int;
    pub fn swml_read_counters(port: u16, out: &mut Counters);

    // These need no lock, but each queue and each mbuf must be used by one thread at a time.
    pub fn swml_receive(port: u16, queue: u16, frames: *mut Frame, limit: u16) -> u16;
    pub fn swml_gather(frame: &Frame, room: *mut u8) -> bool;
    pub fn swml_allocate(pool: Pool, frames: *mut Frame, count: u16) -> bool;
    pub fn swml_chain(links: *const Link, count: u16);
    pub fn swml_transmit(port: u16, queue: u16, frames: *const Frame, count: u16) -> u16;
    pub fn swml_free(frames: *const Frame, count: u16);
    pub fn swml_free_mbufs(mbufs: *const Mbuf, count: u32);
}

pub fn check(status: c_int) -> io::Result<()> {
    if status < 0 { Err(io::Error::from_raw_os_error(-status)) } else { Ok(()) }
}
