//! Every type and operator, against whole numbers that give the exact result.

use std::fmt::Debug;

use fastrand::Rng;
use swml_tests::{Lan, Loopback, Netns, Veth, require_root, skip};
use swml_worker::{Number, Op, Reduction, Worker, bf16, f16};

use super::{in_parallel, join, start_rank};

/// An average of this many needs no rounding of its own.
const RANKS: usize = 4;

/// Returns the result, of which all ranks must have the same bits.
fn reduce<T: Number>(workers: &mut [Worker], inputs: Vec<Vec<T>>, reduction: Reduction) -> Vec<T> {
    let mut results = in_parallel(workers.iter_mut().zip(inputs), |_, (worker, mut values)| {
        worker.allreduce_with(&mut values, reduction).unwrap();
        values
    });
    let bytes = |rank: usize| bytemuck::cast_slice::<T, u8>(&results[rank]);
    assert!((1..RANKS).all(|rank| bytes(rank) == bytes(0)), "ranks differ in {reduction:?}");
    results.remove(0)
}

/// Inputs have `bits` significant bits. `round` gets a number and what to divide it by.
fn check_type<T: Number + PartialEq + Debug>(
    workers: &mut [Worker],
    (bits, ops, reduction): (u32, &[Op], fn(Op) -> Reduction),
    round: fn(i128, f64) -> T,
) {
    let mut rng = Rng::with_seed(bits.into());
    for (&op, len) in ops.iter().flat_map(|op| [(op, 1), (op, 3001)]) {
        let mut number = |_| rng.i128(1 - (1 << bits)..1 << bits) << rng.u8(..3);
        let numbers: Vec<Vec<_>> =
            (0..RANKS).map(|_| (0..len).map(&mut number).collect()).collect();
        let inputs = numbers.iter().map(|own| own.iter().map(|&it| round(it, 1.0)).collect());
        for (at, result) in reduce(workers, inputs.collect(), reduction(op)).into_iter().enumerate()
        {
            let column = numbers.iter().map(|own| own[at]);
            let expected = match op {
                Op::Min => round(column.min().unwrap(), 1.0),
                Op::Max => round(column.max().unwrap(), 1.0),
                Op::Avg => round(column.sum(), RANKS as f64),
                _ => round(column.sum(), 1.0),
            };
            assert_eq!(result, expected, "element {at} of the {op} of {bits} bits");
        }
    }
}

/// Returns the bits of a sum whose terms are so far apart that their order would show.
pub fn check_all_types(workers: &mut [Worker]) -> Vec<u32> {
    let integers = |bits| (bits, &[Op::Sum, Op::Min, Op::Max][..], Reduction::from as _);
    let floats = |bits| (bits, &Op::ALL[..], Reduction::from as _);
    check_type(workers, integers(29), |it, _| it as i32);
    check_type(workers, integers(61), |it, _| it as i64);
    check_type(workers, floats(11), |it, by| f16::from_f64(it as f64 / by));
    check_type(workers, floats(8), |it, by| bf16::from_f64(it as f64 / by));
    check_type(workers, floats(24), |it, by| (it as f64 / by) as f32);
    check_type(workers, floats(53), |it, by| it as f64 / by);
    let narrowed = (8, &Op::ALL[..], Reduction::bf16_on_wire as _);
    check_type(workers, narrowed, |it, by| bf16::from_f64(it as f64 / by).to_f32());

    let mut rng = Rng::with_seed(1);
    let mut term = |_| [1e30, -1e30, rng.f32()][rng.usize(..3)];
    let inputs = (0..RANKS).map(|_| (0..5000).map(&mut term).collect()).collect();
    reduce(workers, inputs, Op::Sum.into()).into_iter().map(f32::to_bits).collect()
}

#[test]
fn results_are_exact_and_the_same_whatever_the_cores_and_the_loss() {
    require_root!();
    let cpus = core_affinity::get_core_ids().unwrap();
    let [first, second, ..] = cpus[..] else { return skip("2 CPUs") };
    let lan = Lan::with(RANKS, Veth { queues: 2, ..Veth::default() });
    let (one, two) = (first.id.to_string(), format!("{},{}", first.id, second.id));
    let runs =
        [("af-xdp", &one, 0.0), ("af-xdp", &two, 0.01), ("udp", &one, 0.01), ("udp", &two, 0.0)];
    let sums = runs.map(|(backend, cores, loss)| {
        println!("{backend} on {cores} with a loss of {loss}");
        let daemon =
            lan.serve(&format!("--backend {backend} --cores {cores} --stripe 4 --idle-sleep 0"));
        daemon.try_admin(&format!("set loss --ingress {loss} --egress {loss} --seed 7")).success();
        check_all_types(&mut join(&lan.workers, lan.controller_address(), |_| {}))
    });
    assert!(sums.iter().all(|bits| *bits == sums[0]), "runs differ");
}

fn check_special_values<T: Number>(
    workers: &mut [Worker],
    narrow: fn(f64) -> T,
    widen: fn(T) -> f64,
    reduction: fn(Op) -> Reduction,
) {
    const INF: f64 = f64::INFINITY;
    let inputs = [
        [1.0, INF, INF, -INF, -0.0],
        [f64::NAN, 1.0, 1.0, 1.0, -0.0],
        [1.0, 1.0, -INF, 1.0, -0.0],
        [INF, 1.0, 1.0, 1.0, -0.0],
    ];
    for (op, expected) in [
        (Op::Sum, "[NaN, inf, NaN, -inf, -0.0]"),
        (Op::Avg, "[NaN, inf, NaN, -inf, -0.0]"),
        (Op::Min, "[NaN, 1.0, -inf, -inf, -0.0]"),
        (Op::Max, "[NaN, inf, inf, 1.0, -0.0]"),
    ] {
        let results =
            reduce(workers, inputs.map(|own| own.map(narrow).into()).into(), reduction(op));
        let results: Vec<_> = results.into_iter().map(widen).collect();
        assert_eq!(format!("{results:?}"), expected, "the {op} of {}", std::any::type_name::<T>());
    }
}

#[test]
fn nan_infinity_and_negative_zero_are_as_in_ieee_754() {
    let loopback = Loopback::claim();
    let _daemon = loopback.serve("--idle-sleep 0");
    let workers = &mut join(&vec![Netns::machine(); RANKS], loopback.controller_address(), |_| {});
    check_special_values(workers, f16::from_f64, f16::to_f64, Reduction::from);
    check_special_values(workers, bf16::from_f64, bf16::to_f64, Reduction::from);
    check_special_values(workers, |it| it as f32, f64::from, Reduction::from);
    check_special_values(workers, |it| it as f32, f64::from, Reduction::bf16_on_wire);
    check_special_values(workers, |it| it, |it| it, Reduction::from);
}

#[test]
fn the_command_verifies_every_type_and_operator() {
    let loopback = Loopback::claim();
    let _daemon = loopback.serve("--idle-sleep 0");
    for (calls, rows) in [
        ("--type i32,i64 --op sum,min,max", 6),
        ("--type f16,bf16,f32,f64,f32-as-bf16 --op sum,min,max,avg", 20),
    ] {
        in_parallel(0..3, |rank, _| {
            let arguments = format!("--rank {rank} --workers 3 --iterations 5 --json {calls}");
            let mut process =
                start_rank(&Netns::machine(), loopback.controller_address(), &arguments);
            assert_eq!(process.wait().json()["results"].as_array().unwrap().len(), rows);
        });
    }
}
