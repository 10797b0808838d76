//! Turns a table of fields into a struct that reads and writes itself.

use std::{net::Ipv6Addr, ops::Range};

use crate::{field, put};

/// A value that occupies some bits of a byte string, counted from the top bit of its first byte.
pub(super) trait Field {
    const BITS: usize;

    fn get(bytes: &[u8], bits: Range<usize>) -> Self;

    /// The field's bits must be zero beforehand.
    fn set(&self, bytes: &mut [u8], bits: Range<usize>);
}

fn get_bits(bytes: &[u8], bits: Range<usize>) -> u64 {
    bits.fold(0, |value, at| value << 1 | u64::from(bytes[at / 8] >> (7 - at % 8) & 1))
}

fn set_bits(bytes: &mut [u8], bits: Range<usize>, value: u64) {
    for (shift, at) in bits.rev().enumerate() {
        bytes[at / 8] |= ((value >> shift) as u8 & 1) << (7 - at % 8);
    }
}

macro_rules! integer_fields {
    ($($integer:ty),*) => {$(
        impl Field for $integer {
            const BITS: usize = <$integer>::BITS as usize;

            fn get(bytes: &[u8], bits: Range<usize>) -> Self {
                get_bits(bytes, bits) as Self
            }

            fn set(&self, bytes: &mut [u8], bits: Range<usize>) {
                set_bits(bytes, bits, (*self).into());
            }
        }
    )*};
}

integer_fields!(u8, u16, u32, u64);

impl Field for bool {
    const BITS: usize = 1;

    fn get(bytes: &[u8], bits: Range<usize>) -> Self {
        get_bits(bytes, bits) != 0
    }

    fn set(&self, bytes: &mut [u8], bits: Range<usize>) {
        set_bits(bytes, bits, (*self).into());
    }
}

impl<const N: usize> Field for [u8; N] {
    const BITS: usize = 8 * N;

    fn get(bytes: &[u8], _: Range<usize>) -> Self {
        field(bytes, 0)
    }

    fn set(&self, bytes: &mut [u8], _: Range<usize>) {
        put(bytes, 0, *self);
    }
}

impl Field for Ipv6Addr {
    const BITS: usize = 128;

    fn get(bytes: &[u8], _: Range<usize>) -> Self {
        field::<16>(bytes, 0).into()
    }

    fn set(&self, bytes: &mut [u8], _: Range<usize>) {
        put(bytes, 0, self.octets());
    }
}

/// Each field is `name: type = byte offset`, then `bits a..b` unless it fills its type.
/// Bits that no field covers are reserved: they are ignored when read and written as zero.
macro_rules! layouts {
    ($(
        $(#[$doc:meta])*
        $visibility:vis struct $name:ident {
            $($(#[$field_doc:meta])* $field:ident: $type:ty = $at:literal $(bits $bits:expr)?,)*
        }
    )*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        $visibility struct $name {
            $($(#[$field_doc])* pub $field: $type,)*
        }

        impl $name {
            pub(in $crate::cm) fn read(bytes: &[u8]) -> Self {
                use $crate::cm::layout::Field;
                Self { $($field: Field::get(&bytes[$at..], layouts!(@bits $type $(, $bits)?)),)* }
            }

            pub(in $crate::cm) fn write(&self, zeroed: &mut [u8]) {
                use $crate::cm::layout::Field;
                $(self.$field.set(&mut zeroed[$at..], layouts!(@bits $type $(, $bits)?));)*
            }
        }

        impl Default for $name {
            fn default() -> Self {
                Self::read(&[0; $crate::cm::MESSAGE_LEN])
            }
        }

        impl $crate::cm::layout::Field for $name {
            // A nested layout places its own fields.
            const BITS: usize = 0;

            fn get(bytes: &[u8], _: std::ops::Range<usize>) -> Self {
                Self::read(bytes)
            }

            fn set(&self, bytes: &mut [u8], _: std::ops::Range<usize>) {
                self.write(bytes);
            }
        }
    )*};
    (@bits $type:ty) => { 0..<$type as Field>::BITS };
    (@bits $type:ty, $bits:expr) => { $bits };
}

pub(super) use layouts;
