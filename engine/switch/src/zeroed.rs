use std::{
    io,
    marker::PhantomData,
    ops::{Deref, DerefMut},
};

use bytemuck::Pod;
use memmap2::{Advice, MmapMut};

/// An array of zeroes whose pages take memory only once they are written.
///
/// Workers never announce their window, so a job has room for every slot and pays for those it uses.
pub(crate) struct Zeroed<T> {
    pages: MmapMut,
    element: PhantomData<T>,
}

impl<T: Pod> Zeroed<T> {
    pub fn new(len: usize) -> io::Result<Self> {
        let pages = MmapMut::map_anon(len * size_of::<T>())?;
        // A huge page would commit other cores' stripes too. Kernels without any refuse the advice.
        pages.advise(Advice::NoHugePage).ok();
        Ok(Self { pages, element: PhantomData })
    }
}

impl<T: Pod> Deref for Zeroed<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(&self.pages)
    }
}

impl<T: Pod> DerefMut for Zeroed<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.pages)
    }
}
