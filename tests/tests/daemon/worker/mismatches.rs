//! Any difference between the ranks' calls is an error on every rank.

use swml_tests::{Lan, Loopback, Netns, require_root};
use swml_worker::{Error, Op, Reduction, Worker, bf16, f16};

use super::{TRANSPORTS, WAYS, assert_says, check_sums, in_parallel, join};

type Call = fn(&mut Worker) -> Result<(), Error>;

#[test]
fn a_difference_in_type_operator_or_length_fails_all_ranks() {
    let loopback = Loopback::claim();
    let _daemon = loopback.serve("--idle-sleep 0");
    let floats: Call = |it| it.allreduce(&mut [0_f32; 1024]);
    let empty: Call = |it| it.allreduce::<f32>(&mut []);
    let halves: Call = |it| it.allreduce_with(&mut [bf16::ZERO; 1024], Op::Sum);
    let narrowed: Call =
        |it| it.allreduce_with(&mut [0_f32; 1024], Reduction::bf16_on_wire(Op::Sum));
    let pairs: [(Call, Call); 11] = [
        (floats, |it| it.allreduce(&mut [0_i32; 1024])),
        (floats, |it| it.allreduce_with(&mut [0_f64; 512], Op::Sum)),
        (floats, narrowed),
        (halves, narrowed),
        (halves, |it| it.allreduce_with(&mut [f16::ZERO; 1024], Op::Sum)),
        (floats, |it| it.allreduce_with(&mut [0_f32; 1024], Op::Avg)),
        (floats, |it| it.allreduce(&mut [0_f32; 1023])),
        (floats, |it| it.allreduce(&mut vec![0_f32; 1024 + (1 << 20)])),
        (floats, empty),
        (empty, floats),
        (empty, |it| it.allreduce::<i32>(&mut [])),
    ];
    in_parallel(pairs, |case, (usual, odd)| {
        let mut workers = join(&vec![Netns::machine(); 3], loopback.controller_address(), |it| {
            it.job = Some(format!("case {case}"));
        });
        check_sums(&mut workers, &vec![100; case]);
        in_parallel(workers, |rank, mut worker| {
            let call = if rank == case % 3 { odd } else { usual };
            // A rank may hear it from the switch, or from one that has left because of it.
            assert_says(&call(&mut worker).unwrap_err(), &["not in the same call"]);
            assert!(matches!(usual(&mut worker), Err(Error::Poisoned)));
        });
    });
}

#[test]
fn an_extra_empty_call_never_shifts_the_calls_behind_it() {
    require_root!();
    let lan = Lan::new(2);
    let _daemon = lan.serve("--idle-sleep 0");
    for way in WAYS {
        let workers = join(&lan.workers, lan.controller_address(), |options| {
            (options.transport, options.tofino_format) = way;
        });
        in_parallel(workers, |rank, mut worker| {
            let lengths = [[8, 0, 8, 8], [8, 8, 8, 8]][rank];
            let calls = lengths.map(|len| worker.start_in_place(vec![1; len], Op::Sum));
            assert!(calls.into_iter().skip(1).all(|call| call.wait().is_err()), "{way:?}");
        });
    }
}

#[test]
fn a_call_more_than_another_rank_made_names_that_rank() {
    require_root!();
    let lan = Lan::new(2);
    let _daemon = lan.serve("--idle-sleep 0");
    for transport in TRANSPORTS {
        let mut workers =
            join(&lan.workers, lan.controller_address(), |options| options.transport = transport);
        check_sums(&mut workers, &[1000]);
        workers.pop();
        let error = workers[0].allreduce(&mut [1; 1000]).unwrap_err();
        assert!(matches!(error, Error::RankLeft { rank: 1, .. }), "{error}");
        assert_says(&error, &["198.18.0.2", "it has finished"]);
    }
}
