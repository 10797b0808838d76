//! The calls that find, set up and query ports.
//!
//! DPDK does not make them safe for threads, so all go through one [`Control`] behind a lock. Lanes
//! only receive and transmit on queues of their own, which needs no lock, and never come here.

use std::{
    ffi::CStr,
    io,
    sync::{Mutex, MutexGuard, PoisonError},
};

use super::shim::{self, Counters, Description, Pool, Setup, check};
use crate::{LinkState, sys::Plain};

/// Proof that DPDK's environment has started.
#[derive(Clone, Copy)]
pub struct Eal(());

impl Eal {
    /// # Safety
    /// `swml_init` must have succeeded.
    pub unsafe fn assume_started() -> Self {
        Self(())
    }

    pub fn lock(self) -> Control {
        static LOCK: Mutex<()> = Mutex::new(());
        Control { _guard: LOCK.lock().unwrap_or_else(PoisonError::into_inner) }
    }
}

/// The right to make control calls, which one thread has at a time, once the EAL has started. The
/// calls check their port number themselves.
pub struct Control {
    _guard: MutexGuard<'static, ()>,
}

// A guard may be shared between threads, so the methods take `&mut self`.
impl Control {
    pub fn describe(&mut self, port: u16) -> Option<Description> {
        let mut description = Description::zeroed();
        // SAFETY: we have the lock.
        check(unsafe { shim::swml_describe(port, &mut description) }).ok().map(|()| description)
    }

    /// Also brings the ring sizes in `setup` within the device's limits.
    pub fn configure(&mut self, port: u16, setup: &mut Setup) -> io::Result<()> {
        // SAFETY: we have the lock, and DPDK refuses to configure a port that is running.
        check(unsafe { shim::swml_configure(port, setup) })
    }

    /// Creates `count` mbufs of `len` bytes on the port's NUMA node. Each thread may keep `cache`.
    pub fn create_pool(
        &mut self,
        name: &CStr,
        port: u16,
        count: usize,
        len: usize,
        cache: usize,
    ) -> Option<Pool> {
        let (count, len) = (count as u32, len as u16);
        // SAFETY: we have the lock, and DPDK copies the name.
        let pool = unsafe { shim::swml_create_pool(name.as_ptr(), port, count, len, cache as u32) };
        Some(pool).filter(|pool| !pool.0.is_null())
    }

    pub fn has_pool(&mut self, name: &CStr) -> bool {
        // SAFETY: we have the lock.
        unsafe { shim::swml_has_pool(name.as_ptr()) }
    }

    pub fn set_promiscuous(&mut self, port: u16, is_on: bool) -> io::Result<()> {
        // SAFETY: we have the lock.
        check(unsafe { shim::swml_set_promiscuous(port, is_on) })
    }

    /// Returns the link's state, and its speed in Mbit/s.
    pub fn link(&mut self, port: u16) -> (LinkState, Option<u32>) {
        let mut speed = 0;
        // SAFETY: we have the lock.
        match unsafe { shim::swml_link(port, &mut speed) } {
            0 => (LinkState::Down, None),
            1 => (LinkState::Up, Some(speed).filter(|&speed| speed > 0)),
            _ => (LinkState::Gone, None),
        }
    }

    /// Leaves `counters` as they are if the driver has none to give.
    pub fn read_counters(&mut self, port: u16, counters: &mut Counters) {
        // SAFETY: we have the lock.
        unsafe { shim::swml_read_counters(port, counters) }
    }
}
