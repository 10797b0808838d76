//! Reduce-scatter, all-gather and MXFP8 through the Rust API, on real sockets.

use nix::sys::signal::Signal;
use swml_tests::{Lan, require_root};
use swml_worker::{Error, Op, Reduction, Worker, bf16};

use super::{in_parallel, input, join, serve, sums};

/// Makes both calls at once, with a segment of `len` for each rank.
fn check_both(rank: usize, worker: &mut Worker, call: usize, len: usize) {
    let ranks = worker.place().ranks.into();
    let scatter =
        worker.start_reduce_scatter(input(rank, call, ranks * len), vec![0; len], Op::Sum);
    let gather = worker.start_all_gather(input(rank, call, len), vec![0; ranks * len]);
    let gathered: Vec<_> = (0..ranks).flat_map(|it| input(it, call, len)).collect();
    assert!(scatter.wait().unwrap().1 == sums(ranks, call, ranks * len)[rank * len..][..len]);
    assert!(gather.wait().unwrap().1 == gathered);
}

#[test]
fn each_rank_gets_its_segment_and_all_segments_wherever_the_ranks_are() {
    require_root!();
    let lan = Lan::new(4);
    let _daemon = serve(&lan.workers[3], "");
    for (places, daemons, embed) in [
        (&[0, 1, 2][..], "198.18.0.4", false),
        (&[0, 1, 0, 2, 0], "198.18.0.4", true),
        (&[0, 1, 1], "", true),
        (&[0, 0], "", true),
    ] {
        in_parallel(&mut join(&lan, places, daemons, embed), |rank, worker| {
            lan.workers[places[rank]].enter();
            for (call, len) in [0, 1, 358, 100_003].into_iter().enumerate() {
                check_both(rank, worker, call, len);
            }
            let mut bytes = vec![0; 3 * places.len()];
            worker.all_gather(&[rank as u8; 3], &mut bytes).unwrap();
            assert!(bytes.iter().enumerate().all(|(at, &byte)| usize::from(byte) == at / 3));
        });
    }
}

#[test]
fn overlapping_calls_use_a_daemon_and_outlive_it() {
    require_root!();
    let lan = Lan::new(5);
    let daemon = serve(&lan.workers[4], "");
    let places = [0, 1, 2, 3, 0];
    in_parallel(&mut join(&lan, &places, "198.18.0.5", true), |rank, worker| {
        lan.workers[places[rank]].enter();
        let mut call = 0;
        let mut repeat_until = |is_done: &dyn Fn(&Worker) -> bool| loop {
            check_both(rank, worker, call, 20_000);
            call += 1;
            assert!(call < 2000, "the job has not changed");
            let mut done = [i32::from(is_done(worker))];
            worker.allreduce_with(&mut done, Op::Min).unwrap();
            if done == [1] {
                return;
            }
        };
        // Only calls that the daemon has had blocks of can move its fraction.
        let first = std::cell::OnceCell::new();
        repeat_until(&|it| {
            *first.get_or_init(|| it.shares()[0].fraction) != it.shares()[0].fraction
        });
        if rank == 0 {
            daemon.signal(Signal::SIGKILL);
        }
        repeat_until(&|it| it.shares().iter().all(|share| share.is_embedded));
    });
}

#[test]
fn mxfp8_sends_a_quarter_of_the_packets_and_keeps_overflow_and_small_calls() {
    require_root!();
    let lan = Lan::new(2);
    let places = [0, 1, 0];
    in_parallel(&mut join(&lan, &places, "", true), |rank, worker| {
        const LEN: usize = 3 << 16;
        let average = Reduction::mxfp8_on_wire(Op::Avg);
        let value = |rank: usize, at: usize| (1 + rank + at % 7) as f32 * 0.01;
        let is_near = |at: usize, actual: f32| (actual / value(1, at) - 1.0).abs() <= 0.14;
        let mut values: Vec<_> = (0..LEN).map(|at| value(rank, at)).collect();
        let (short, mut segment) = (
            Vec::from_iter(values.iter().map(|&it| bf16::from_f32(it))),
            vec![bf16::ZERO; LEN / 3],
        );

        values[40] = if rank == 2 { f32::INFINITY } else { 0.0 };
        worker.allreduce_with(&mut values, average).unwrap();
        let statistics = worker.statistics();
        assert!(
            statistics.packets_sent - statistics.retransmissions
                < (LEN * 4 / 3 / worker.payload()) as u64
        );
        for (at, &actual) in values.iter().enumerate() {
            assert!(
                if at / 32 == 1 { actual.is_nan() } else { is_near(at, actual) },
                "{actual} at {at}"
            );
        }

        worker.reduce_scatter(&short, &mut segment, average).unwrap();
        assert!((rank * LEN / 3..).zip(segment).all(|(at, actual)| is_near(at, actual.into())));

        let mut loss = [1001_f32; 256];
        worker.allreduce_with(&mut loss, average).unwrap();
        assert_eq!(loss, [1001.0; 256]);
    });
}

#[test]
fn another_call_is_a_mismatch_and_a_bad_length_or_operator_is_named() {
    require_root!();
    let lan = Lan::new(2);
    let outcomes = in_parallel(&mut join(&lan, &[0, 1], "", true), |rank, worker| {
        let (mut whole, mut segment) = (vec![0; 20_000], vec![0; 10_000]);
        match rank {
            0 => worker.reduce_scatter(&whole, &mut segment, Op::Sum),
            _ => worker.all_gather(&segment, &mut whole),
        }
    });
    assert!(outcomes.iter().all(Result::is_err));
    assert!(outcomes.iter().any(|it| matches!(it, Err(Error::Mismatch))), "{outcomes:?}");

    let texts = in_parallel(&mut join(&lan, &[0, 1], "", true), |rank, worker| match rank {
        0 => worker.all_gather(&[0; 3], &mut [0; 5]).unwrap_err().to_string(),
        _ => worker
            .allreduce_with(&mut [0_f32], Reduction::mxfp8_on_wire(Op::Max))
            .unwrap_err()
            .to_string(),
    });
    assert!(texts[0].contains("make the output 2 times as long"), "{texts:?}");
    assert!(texts[1].contains("mxfp8 is for sums and averages"), "{texts:?}");
}
