//! The operators that need no wider type: all of the integers', the floats' min and max, and one addition.

use std::{convert::identity, marker::PhantomData};

use bytemuck::{Pod, cast};

use super::{Reduction, TILE, Tile};

// The bits of infinity tell all that min and max need to know of a format.
pub const F16_INFINITY: i16 = 0x7c00;
pub const BF16_INFINITY: i16 = 0x7f80;
pub const F32_INFINITY: i32 = f32::INFINITY.to_bits() as i32;
pub const F64_INFINITY: i64 = f64::INFINITY.to_bits() as i64;

pub fn integers<T: Element>(combine: impl Fn(T, T) -> T) -> impl Reduction {
    Elementwise { enter: identity::<T>, combine, leave: identity::<T>, element: PhantomData }
}

/// IEEE 754-2019's `minimum`. The keys are rotated so that NaNs of both signs are the least.
#[inline(always)]
pub fn minimum<T: Element>(infinity: T) -> impl Reduction {
    Elementwise {
        enter: move |bits: T| bits.total_order().rotate_up(infinity),
        combine: T::min,
        leave: move |key: T| key.rotate_down(infinity).total_order().canonical(infinity),
        element: PhantomData,
    }
}

/// IEEE 754-2019's `maximum`. The keys are rotated so that NaNs of both signs are the greatest.
#[inline(always)]
pub fn maximum<T: Element>(infinity: T) -> impl Reduction {
    Elementwise {
        enter: move |bits: T| bits.total_order().rotate_down(infinity),
        combine: T::max,
        leave: move |key: T| key.rotate_up(infinity).total_order().canonical(infinity),
        element: PhantomData,
    }
}

/// One addition of `f32` is rounded once already, and gives the same bits as a wider one.
#[inline(always)]
pub fn sum_of_two() -> impl Reduction {
    Elementwise {
        enter: identity::<i32>,
        combine: |a: i32, b: i32| cast::<f32, i32>(cast::<_, f32>(a) + cast::<_, f32>(b)),
        leave: |bits: i32| bits.canonical(F32_INFINITY),
        element: PhantomData,
    }
}

struct Elementwise<T, Enter, Combine, Leave> {
    enter: Enter,
    combine: Combine,
    leave: Leave,
    element: PhantomData<T>,
}

impl<T: Element, Enter, Combine, Leave> Reduction for Elementwise<T, Enter, Combine, Leave>
where
    Enter: Fn(T) -> T,
    Combine: Fn(T, T) -> T,
    Leave: Fn(T) -> T,
{
    #[inline(always)]
    fn reduce(&self, mut tiles: impl Iterator<Item = Tile>, _: impl Iterator<Item = Tile>) -> Tile {
        let mut partials: T::Elements = cast(tiles.next().unwrap_or([0; TILE]));
        for partial in partials.as_mut() {
            *partial = (self.enter)(*partial);
        }
        for tile in tiles {
            let values: T::Elements = cast(tile);
            for (partial, &value) in partials.as_mut().iter_mut().zip(values.as_ref()) {
                *partial = (self.combine)(*partial, (self.enter)(value));
            }
        }
        for partial in partials.as_mut() {
            *partial = (self.leave)(*partial);
        }
        cast(partials)
    }
}

/// A signed integer, which may hold the bits of a float.
pub trait Element: Pod + Ord {
    type Elements: Pod + AsRef<[Self]> + AsMut<[Self]>;

    /// Maps a float to an integer that sorts as IEEE 754's `totalOrder` does, and back.
    fn total_order(self) -> Self;
    /// Adds the number of NaNs that have one sign, wrapping.
    fn rotate_up(self, infinity: Self) -> Self;
    fn rotate_down(self, infinity: Self) -> Self;
    /// Clears a float's sign.
    fn magnitude(self) -> Self;
    /// Replaces any NaN with the canonical one.
    fn canonical(self, infinity: Self) -> Self;
}

macro_rules! elements {
    ($($element:ty),*) => {$(
        impl Element for $element {
            type Elements = [Self; TILE / size_of::<Self>()];

            #[inline(always)]
            fn total_order(self) -> Self {
                self ^ (self >> (Self::BITS - 1) & Self::MAX)
            }

            #[inline(always)]
            fn rotate_up(self, infinity: Self) -> Self {
                self.wrapping_add(Self::MAX ^ infinity)
            }

            #[inline(always)]
            fn rotate_down(self, infinity: Self) -> Self {
                self.wrapping_sub(Self::MAX ^ infinity)
            }

            #[inline(always)]
            fn magnitude(self) -> Self {
                self & Self::MAX
            }

            #[inline(always)]
            fn canonical(self, infinity: Self) -> Self {
                if self.magnitude() > infinity { infinity | infinity >> 1 } else { self }
            }
        }
    )*};
}
elements!(i16, i32, i64);
