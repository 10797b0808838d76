#![allow(unsafe_code)]

use std::{
    io,
    marker::PhantomData,
    ops::{Deref, DerefMut},
    slice,
};

use bytemuck::Pod;
use memmap2::{Advice, MmapMut};

/// An array of zeroes whose pages take memory only once they are written.
///
/// Workers never announce their window, so a job has room for every slot and pays for those it uses.
pub(crate) struct Zeroed<T> {
    pages: MmapMut,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Pod> Zeroed<T> {
    pub fn new(len: usize) -> io::Result<Self> {
        const { assert!(align_of::<T>() <= 4096) };
        let pages = MmapMut::map_anon(len.strict_mul(size_of::<T>()))?;
        // A huge page would commit other cores' stripes too. Kernels without any refuse the advice.
        pages.advise(Advice::NoHugePage).ok();
        Ok(Self { pages, len, element: PhantomData })
    }
}

impl<T: Pod> Deref for Zeroed<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        // SAFETY: the pages are aligned for `len` elements, and any bytes are a valid `Pod`.
        unsafe { slice::from_raw_parts(self.pages.as_ptr().cast(), self.len) }
    }
}

impl<T: Pod> DerefMut for Zeroed<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`, and the borrow is exclusive.
        unsafe { slice::from_raw_parts_mut(self.pages.as_mut_ptr().cast(), self.len) }
    }
}
