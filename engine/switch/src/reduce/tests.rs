use fastrand::Rng;
use num_bigint::BigInt;
use swml_wire::{
    MAX_WORKERS,
    native::{HEADER_LEN, Header, MAX_PAYLOAD, Operation},
};

use super::{
    exact::{Format, check},
    *,
};

const FLOATS: [ValueType; 4] = [ValueType::F16, ValueType::Bf16, ValueType::F32, ValueType::F64];

fn checked(value_type: ValueType, op: Op, inputs: &[&[u8]], offset: usize) -> Vec<u8> {
    let result = on_every_cpu(value_type, op, inputs, offset);
    check(value_type, op, inputs, &result);
    result
}

/// Reduces on every instruction set that this CPU has, and returns the bits that they agree on.
pub fn on_every_cpu(value_type: ValueType, op: Op, inputs: &[&[u8]], offset: usize) -> Vec<u8> {
    let mut buffer = vec![0xaa; offset + inputs[0].len()];
    let result = &mut buffer[offset..];
    reduce(value_type, op, inputs, result);

    let mut other = vec![0x55; result.len()];
    reduce_with(f16::Portable, value_type, op, inputs, inputs.len(), &mut other);
    assert_eq!(result, other, "the portable {op} of {value_type}");
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c") {
        #[target_feature(enable = "avx2,f16c")]
        fn avx2(value_type: ValueType, op: Op, inputs: &[&[u8]], result: &mut [u8]) {
            // SAFETY: this function requires AVX2 and F16C.
            reduce_with(unsafe { f16::F16c::new() }, value_type, op, inputs, inputs.len(), result);
        }
        other.fill(0x55);
        // SAFETY: the CPU has both features.
        unsafe { avx2(value_type, op, inputs, &mut other) };
        assert_eq!(result, other, "AVX2's {op} of {value_type}");
    }
    other
}

/// One rank's input. Each column holds one element's bits on every rank.
fn input_of(rank: usize, value_type: ValueType, columns: &[Vec<u64>]) -> Vec<u8> {
    let bytes = |column: &Vec<u64>| column[rank].to_le_bytes();
    columns.iter().flat_map(|c| bytes(c).into_iter().take(value_type.wire_size())).collect()
}

/// Each rank gets another alignment.
fn reduce_columns(value_type: ValueType, op: Op, ranks: usize, columns: &[Vec<u64>]) -> Vec<u8> {
    let offset = |rank| (rank + columns.len()) % 64;
    let buffer = |rank| [vec![0; offset(rank)], input_of(rank, value_type, columns)].concat();
    let buffers: Vec<_> = (0..ranks).map(buffer).collect();
    let inputs: Vec<_> = (0..ranks).map(|rank| &buffers[rank][offset(rank)..]).collect();
    checked(value_type, op, &inputs, offset(ranks))
}

fn operations() -> impl Iterator<Item = (ValueType, Op)> {
    let all = ValueType::ALL.into_iter().flat_map(|value_type| Op::ALL.map(|op| (value_type, op)));
    all.filter(|&(it, op)| Operation::allreduce(it, op, 0).is_defined() && !it.is_mxfp8())
}

/// Zero, denormals, the least normal, one, the greatest, infinity and NaNs, with both signs.
fn specials(format: Format) -> Vec<u64> {
    let (normal, infinity) = (1 << format.fraction_bits, format.infinity());
    let one = (infinity / 2) & infinity;
    let finite = [0, 1, 3, normal - 1, normal, one, one + 1, infinity - 1];
    let positive = finite.into_iter().chain([infinity, infinity + 1, format.sign() - 1]);
    positive.flat_map(|bits| [bits, format.sign() + bits]).collect()
}

/// Values of a similar size, which are likely to tie, cancel, underflow or overflow.
fn column(value_type: ValueType, ranks: usize, random: &mut Rng) -> Vec<u64> {
    let Some(format) = Format::of(value_type).filter(|_| random.u8(..8) > 0) else {
        return (0..ranks).map(|_| random.u64(..)).collect();
    };
    let greatest = (1 << format.exponent_bits) - 2;
    let top = [2, greatest, random.u64(..=greatest)][random.usize(..3)];
    let spread = [0, 3, 12, 60, 120][random.usize(..5)];
    let zeros = random.u32(..=format.fraction_bits) * random.u32(..2);
    let signs = random.u64(1..=2);
    let mut value = |_| {
        let exponent = top.saturating_sub(random.u64(..=spread));
        let fraction = random.u64(..1 << format.fraction_bits) >> zeros << zeros;
        random.u64(..signs) * format.sign() + (exponent << format.fraction_bits) + fraction
    };
    let mut values: Vec<u64> = (0..ranks).map(&mut value).collect();
    if random.bool() {
        for pair in values[1..].as_chunks_mut::<2>().0 {
            pair[1] = pair[0] ^ format.sign();
        }
        random.shuffle(&mut values);
    }
    values
}

#[test]
fn any_number_of_ranks_is_within_the_bound() {
    let mut random = Rng::with_seed(1);
    for (value_type, op) in operations() {
        for ranks in [1, 2, 3, 4, 5, 7, 8, 31, MAX_WORKERS - 1, MAX_WORKERS] {
            let count = 70 + 2000 / ranks;
            let columns: Vec<_> =
                (0..count).map(|_| column(value_type, ranks, &mut random)).collect();
            reduce_columns(value_type, op, ranks, &columns);
        }
    }
}

#[test]
fn a_value_does_not_depend_on_its_neighbours_or_alignment() {
    let mut random = Rng::with_seed(2);
    for (value_type, op) in operations() {
        let size = value_type.wire_size();
        let columns: Vec<_> =
            (0..MAX_PAYLOAD / size).map(|_| column(value_type, 3, &mut random)).collect();
        let whole = reduce_columns(value_type, op, 3, &columns);
        for len in 0..=TILE / size + 3 {
            let part = reduce_columns(value_type, op, 3, &columns[len..][..len]);
            assert_eq!(part, whole[len * size..][..len * size], "{len} of {value_type}");
        }
    }
}

/// The datagram that `Sum` makes, which is the same in one pass or in steps, and in its twin.
fn sealed(
    value_type: ValueType,
    op: Op,
    datagrams: &[Vec<u8>],
    are_unchecked: &[bool],
) -> Option<Vec<u8>> {
    let inputs = datagrams.iter().zip(are_unchecked).map(|(datagram, is_unchecked)| Input {
        values: &datagram[HEADER_LEN..],
        unchecked: is_unchecked.then_some(datagram),
    });
    let (inputs, len) = (&Vec::from_iter(inputs), datagrams[0].len());
    let outcomes =
        [(true, 0), (true, len), (false, 0), (false, len)].map(|(is_quick, twin_len)| {
            let (mut result, mut twin) = (vec![0xaa; len], vec![0x55; twin_len]);
            Header::default().write_unsealed(&mut result);
            let ranks = inputs.len();
            let sum = Sum { value_type, op, inputs, ranks, result: &mut result, twin: &mut twin };
            let is_intact = if is_quick { sum.check_and_seal() } else { sum.in_steps() };
            assert!(!is_intact || result.starts_with(&twin));
            is_intact.then_some(result)
        });
    assert!(outcomes.iter().all(|outcome| *outcome == outcomes[0]));
    outcomes[0].clone()
}

#[test]
fn one_pass_gives_the_same_datagram_and_finds_any_damage() {
    let (mut random, header) = (Rng::with_seed(3), Header::default());
    for (value_type, op) in FLOATS[..3].iter().flat_map(|&it| [(it, Op::Sum), (it, Op::Avg)]) {
        let size = value_type.wire_size();
        for len in (2 * TILE - 8..4 * TILE).step_by(size).chain([MAX_PAYLOAD]) {
            let ranks = if len == 3 * TILE { MAX_WORKERS } else { random.usize(1..6) };
            let columns =
                Vec::from_iter((0..len / size).map(|_| column(value_type, ranks, &mut random)));
            let expected = header.wrap(&reduce_columns(value_type, op, ranks, &columns));
            let datagram = |rank| header.wrap(&input_of(rank, value_type, &columns));
            let (mut datagrams, suspect) =
                (Vec::from_iter((0..ranks).map(datagram)), random.usize(..ranks));
            let unchecked = Vec::from_iter((0..ranks).map(|rank| rank == suspect || random.bool()));
            let what = format!("{len} B of {value_type}");
            assert_eq!(sealed(value_type, op, &datagrams, &unchecked), Some(expected), "{what}");
            for at in (0..HEADER_LEN + len).step_by(if len % 50 == 0 { 1 } else { 97 }) {
                datagrams[suspect][at] ^= 1 << (at % 8);
                assert_eq!(sealed(value_type, op, &datagrams, &unchecked), None, "{at} in {what}");
                datagrams[suspect][at] ^= 1 << (at % 8);
            }
        }
    }
}

#[test]
fn special_values_combine_as_in_ieee_754() {
    for value_type in FLOATS {
        let specials = specials(Format::of(value_type).unwrap());
        let mut columns = vec![vec![]];
        for ranks in 1..=3 {
            let longer = |column: &Vec<u64>| -> Vec<_> {
                specials.iter().map(|&bits| [&column[..], &[bits]].concat()).collect()
            };
            columns = columns.iter().flat_map(longer).collect();
            for op in Op::ALL {
                reduce_columns(value_type, op, ranks, &columns);
            }
        }
    }
}

#[test]
fn the_average_of_equal_values_is_that_value() {
    for (value_type, ranks) in
        FLOATS.into_iter().flat_map(|t| (1..=MAX_WORKERS).map(move |n| (t, n)))
    {
        let format = Format::of(value_type).unwrap();
        let mut values = specials(format);
        values.retain(|bits| bits % format.sign() <= format.infinity());
        let columns: Vec<_> = values.iter().map(|&bits| vec![bits; ranks]).collect();
        let expected = reduce_columns(value_type, Op::Max, 1, &columns);
        let average = reduce_columns(value_type, Op::Avg, ranks, &columns);
        assert_eq!(average, expected, "{ranks} of {value_type}");
    }
}

#[test]
fn a_partial_sum_may_overflow() {
    for value_type in FLOATS {
        let format = Format::of(value_type).unwrap();
        let greatest = format.infinity() - 1;
        let column = [vec![greatest; 64], vec![format.sign() + greatest; 63]].concat();
        let sum = reduce_columns(value_type, Op::Sum, column.len(), &[column]);
        assert_eq!(sum, greatest.to_le_bytes()[..sum.len()], "{value_type}");
    }
}

/// Reduces on hosts with `sizes` ranks and then on a share. It also returns the bytes of the parts.
fn reduce_placed(
    value_type: ValueType,
    op: Op,
    sizes: &[usize],
    columns: &[Vec<u64>],
) -> (Vec<u64>, usize) {
    let (size, ranks) = (value_type.wire_size(), sizes.iter().sum());
    let inputs: Vec<_> = (0..ranks).map(|rank| input_of(rank, value_type, columns)).collect();
    let mut inputs = inputs.iter().map(Vec::as_slice);
    let part = |&count: &usize| {
        let mut room = vec![0xaa; MAX_PAYLOAD];
        let len =
            make_part(value_type, op, &Vec::from_iter(inputs.by_ref().take(count)), &mut room);
        room[..len].to_vec()
    };
    let parts: Vec<_> = sizes.iter().map(part).collect();
    let mut result = vec![0; columns.len() * size];
    let borrowed: Vec<_> = parts.iter().map(Vec::as_slice).collect();
    reduce_parts(value_type, op, &borrowed, ranks, &mut result);
    let bits = |bytes: &[u8]| bytes.iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte));
    (result.chunks(size).map(bits).collect(), parts.concat().len())
}

/// Panics unless `actual` is as near to the exact result as any placement of ranks must leave it:
/// within `2.2 u A` and the least denormal, and infinite only if that of the whole can be.
fn check_placed(format: Format, op: Op, values: &[u64], actual: u64) {
    let (sign, infinity) = (format.sign(), format.infinity());
    let values = &Vec::from_iter(values.iter().map(|bits| bits & (sign | (sign - 1))));
    let (low, high) = format.bounds(op, values);
    let context = || format!("the {op} of {values:x?} is {actual:x}, and not near {low:x}");
    if values.iter().any(|value| value % sign >= infinity) || values.iter().all(|&it| it == sign) {
        return assert_eq!(actual, low, "{}", context());
    }
    if actual % sign >= infinity {
        return assert!(actual == low || actual == high, "{}", context());
    }
    let numbers = values.iter().map(|&bits| format.decode(bits));
    let magnitudes: BigInt = values.iter().map(|&bits| format.decode(bits % sign)).sum();
    let divisor = if op == Op::Avg { values.len() } else { 1 };
    let error = format.decode(actual) * divisor - numbers.sum::<BigInt>();
    let bound: BigInt = ((magnitudes * 22 / 10) >> (format.fraction_bits + 1)) + divisor;
    assert!(error.magnitude() <= bound.magnitude(), "{}", context());
}

#[test]
fn any_placement_is_within_one_bound_and_overflows_only_with_the_whole() {
    let mut random = Rng::with_seed(4);
    let placements = [&[2, 2][..], &[3, 1], &[1, 2, 5], &[8; 4], &[1000, 24], &[8; MAX_WORKERS]];
    for (value_type, sizes) in FLOATS.into_iter().flat_map(|t| placements.map(|it| (t, it))) {
        let (format, ranks) = (Format::of(value_type).unwrap(), sizes.iter().sum());
        let (specials, greatest) = (specials(format), format.infinity() - 1);
        let mut any = |at: usize| match at % 4 {
            0 => (0..ranks).map(|_| specials[random.usize(..specials.len())]).collect(),
            _ => column(value_type, ranks, &mut random),
        };
        let mut columns: Vec<_> = (0..(4000 / ranks).max(21)).map(&mut any).collect();
        columns.extend([greatest, 1, format.sign()].map(|bits| vec![bits; ranks]));
        for op in [Op::Sum, Op::Avg] {
            let (results, _) = reduce_placed(value_type, op, sizes, &columns);
            for (at, &result) in results.iter().enumerate() {
                check_placed(format, op, &columns[at], result);
                let alone = reduce_placed(value_type, op, sizes, &columns[at..=at]).0;
                assert_eq!(alone, [result], "{value_type} depends on its neighbours");
            }
        }
    }
}

#[test]
fn a_part_holds_the_greatest_and_the_least_values_side_by_side() {
    for value_type in FLOATS {
        let format = Format::of(value_type).unwrap();
        let (max, minus, infinity) = (format.infinity() - 1, format.sign(), format.infinity());
        let (binade, size) = (1 << format.fraction_bits, value_type.wire_size());
        let top = infinity - binade;
        // Three quarters of the greatest value's last place, which rounds its host's part up.
        let nudge = top - u64::from(format.fraction_bits + 1) * binade + binade / 2;
        let sums = [
            ([max, max, minus + max, minus + max], 0),
            ([max, max, minus + max, 0], max),
            ([1, 1, 1, 0], 3),
            ([max, nudge, minus + nudge - binade / 2, minus + nudge - 3 * binade / 2], max),
            ([max, nudge, minus + nudge - binade + 1, 0], max),
            ([top - binade; 4], infinity),
            ([minus + max, minus + max, infinity, 0], infinity),
        ];
        let (columns, expected): (Vec<_>, Vec<_>) =
            sums.into_iter().map(|(column, sum)| (column.to_vec(), sum)).unzip();
        let bytes = 2 * (columns.len() * size + 1);
        assert_eq!(reduce_placed(value_type, Op::Sum, &[2, 2], &columns), (expected, bytes));

        let averages = reduce_placed(value_type, Op::Avg, &[2, 2], &[vec![1; 4], vec![max; 4]]);
        assert_eq!(averages.0, [1, max], "{value_type}");
        let ordinary = reduce_placed(value_type, Op::Avg, &[2, 2], &[vec![1, 1, 1, infinity]]);
        assert_eq!(ordinary, (vec![infinity], 2 * size), "only an overflow has marks");
    }
}

#[test]
fn the_reference_allows_only_what_the_cpu_gives_for_two_ranks() {
    let mut random = Rng::with_seed(3);
    for _ in 0..200 {
        let [a, b] = [(); 2].map(|()| random.f32() + 0.5);
        let inputs = [&a.to_le_bytes()[..], &b.to_le_bytes()];
        let allows = |sum: f32| {
            let check = || check(ValueType::F32, Op::Sum, &inputs, &sum.to_le_bytes());
            std::panic::catch_unwind(check).is_ok()
        };
        assert!(allows(a + b) && !allows((a + b).next_up()) && !allows((a + b).next_down()));
    }
}
