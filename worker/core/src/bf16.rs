//! Between `f32` values and the little-endian `bf16` that they can travel as.

// `multiversion` calls each variant only on a CPU that has its features.
#![allow(unsafe_code)]

use multiversion::multiversion;

/// Rounds to nearest even. `wire` has two bytes for each value.
#[cfg_attr(not(no_avx512), multiversion(targets("x86_64+avx512bw", "x86_64+avx2")))]
#[cfg_attr(no_avx512, multiversion(targets("x86_64+avx2")))]
pub fn narrow(values: &[f32], wire: &mut [u8]) {
    debug_assert!(wire.len() == 2 * values.len());
    for (bytes, value) in wire.as_chunks_mut().0.iter_mut().zip(values) {
        let bits = value.to_bits();
        let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
        // Without the quiet bit, a NaN whose payload is cut off would be an infinity.
        let upper = if value.is_nan() { bits | 1 << 22 } else { rounded } >> 16;
        *bytes = (upper as u16).to_le_bytes();
    }
}

/// This is exact. `wire` has two bytes for each value.
#[cfg_attr(not(no_avx512), multiversion(targets("x86_64+avx512bw", "x86_64+avx2")))]
#[cfg_attr(no_avx512, multiversion(targets("x86_64+avx2")))]
pub fn widen(wire: &[u8], values: &mut [f32]) {
    debug_assert!(wire.len() == 2 * values.len());
    for (value, bytes) in values.iter_mut().zip(wire.as_chunks().0) {
        *value = f32::from_bits(u32::from(u16::from_le_bytes(*bytes)) << 16);
    }
}

#[cfg(test)]
mod tests {
    use half::bf16;

    use super::*;

    #[test]
    fn values_around_every_tie_convert_as_in_the_half_crate() {
        let around =
            |upper: u32| [0, 1, 0x7fff, 0x8000, 0x8001, 0xffff].map(|low| upper << 16 | low);
        let all: Vec<f32> = (0..=0xffff).flat_map(around).map(f32::from_bits).collect();
        for (offset, values) in all.chunks(4099).enumerate() {
            let wire = &mut vec![0; offset + 2 * values.len()][offset..];
            let mut widened = vec![0.0; values.len()];
            narrow(values, wire);
            widen(wire, &mut widened);
            for ((&value, bytes), widened) in values.iter().zip(wire.chunks(2)).zip(widened) {
                let expected = bf16::from_f32(value);
                assert_eq!(bytes, expected.to_le_bytes(), "{:x}", value.to_bits());
                assert_eq!(widened.to_bits(), expected.to_f32().to_bits());
            }
        }
    }
}
