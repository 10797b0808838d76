//! What a call's descriptor refuses.

// The descriptor takes pointers.
#![allow(unsafe_code)]

use std::ptr::null_mut;

use swml_wire::native::{Op, ValueType, ValueType::*};
use swml_worker_core::{Collective, Error, Place};

/// Returns the length of each buffer. The offsets are bytes into one array, and `None` is null.
fn describe(
    offsets: [Option<usize>; 2],
    count: usize,
    value_type: ValueType,
    op: Op,
) -> Result<usize, Error> {
    let mut memory = [0_u64; 16];
    let start = memory.as_mut_ptr().cast::<u8>();
    let [input, output] = offsets.map(|it| it.map_or(null_mut(), |it| start.wrapping_add(it)));
    // SAFETY: the call is never submitted, so nothing follows the pointers.
    unsafe { Collective::allreduce(input, output, count, value_type, op) }.map(|it| it.bytes())
}

#[test]
fn each_bad_argument_is_named() {
    for (offsets, count, value_type, op, words) in [
        ([None, Some(0)], 1, I32, Op::Sum, "`input` must not be NULL"),
        ([Some(0), None], 1, I32, Op::Sum, "`output` must not be NULL"),
        ([Some(4), Some(64)], 1, F64, Op::Sum, "`input` must be aligned to 8"),
        ([Some(0), Some(66)], 1, F32AsBf16, Op::Sum, "`output` must be aligned to 4"),
        ([Some(0), Some(0)], usize::MAX / 4 + 2, I32, Op::Sum, "check the count"),
        ([Some(0), Some(0)], 1, I64, Op::Avg, "avg is for floats"),
        ([None, None], 0, I32, Op::Avg, "avg is for floats"),
        ([Some(0), Some(0)], 1, Byte, Op::Sum, "bytes can only be gathered"),
        ([Some(0), Some(0)], 1, Bf16AsMxfp8, Op::Min, "mxfp8 is for sums and averages"),
        ([Some(0), Some(12)], 4, I32, Op::Sum, "overlap"),
        ([Some(12), Some(0)], 4, F32AsBf16, Op::Sum, "overlap"),
    ] {
        let outcome = describe(offsets, count, value_type, op);
        assert!(matches!(&outcome, Err(Error::Invalid(why)) if why.contains(words)), "{outcome:?}");
    }
}

#[test]
fn buffers_may_be_the_same_or_touch_and_an_empty_call_needs_none() {
    for (offsets, count, value_type, bytes) in [
        ([Some(0), Some(0)], 4, F64, 32),
        ([Some(0), Some(16)], 4, F32AsBf16, 16),
        ([Some(10), Some(2)], 4, Bf16, 8),
        ([None, Some(1)], 0, I64, 0),
    ] {
        assert_eq!(describe(offsets, count, value_type, Op::Max).unwrap(), bytes);
    }
}

#[test]
fn a_segment_may_lie_within_the_whole_only_in_the_ranks_own_place() {
    let mut memory = [0_i32; 16];
    let (whole, place) = (memory.as_mut_ptr().cast::<u8>(), Place { rank: 1, ranks: 3 });
    for (offset, is_allowed) in
        [(0, false), (12, false), (16, true), (32, false), (44, false), (48, true)]
    {
        let own = whole.wrapping_add(offset);
        // SAFETY: the calls are never submitted, so nothing follows the pointers.
        let calls = unsafe {
            [
                Collective::reduce_scatter(whole, own, 4, I32, Op::Sum, place),
                Collective::all_gather(own, whole, 4, I32, place),
            ]
        };
        let lens = calls.map(|call| call.ok().map(|it| it.lens()));
        assert_eq!(lens, [[48, 16], [16, 48]].map(|it| is_allowed.then_some(it)), "at {offset}");
    }
}
