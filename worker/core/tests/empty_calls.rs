//! An empty call on one of two ranks, through a switch that sums whatever comes, as a Tofino does.

use std::time::Duration;

use swml_wire::{
    PayloadSize,
    switchml::{HEADER_LEN, Header},
};
use swml_worker_core::{
    Error,
    tofino::{Exchange, Plan, Values, udp},
};

const PLAN: Plan =
    Plan { workers: 2, payload: PayloadSize::MIN, channels: 1, packets_per_message: 1 };
const NOW: Duration = Duration::ZERO;

/// Plays the first round of a call, after `earlier` empty ones.
fn first_round(earlier: usize, mut calls: [Values; 2]) -> [Result<(), Error>; 2] {
    let mut ranks = [(); 2].map(|()| Exchange::new(PLAN, Duration::MAX / 2));
    for _ in 0..earlier {
        let empty = &mut [Values::Integers(&mut []), Values::Integers(&mut [])];
        round(&mut ranks, empty).into_iter().for_each(Result::unwrap);
        assert!(ranks.iter().all(Exchange::is_done));
    }
    round(&mut ranks, &mut calls)
}

fn round(ranks: &mut [Exchange; 2], calls: &mut [Values; 2]) -> [Result<(), Error>; 2] {
    let [first, mut last] = [0, 1].map(|rank| {
        let (exchange, values) = (&mut ranks[rank], &calls[rank]);
        exchange.begin(values, NOW);
        let request = exchange.next_request(values, NOW).expect("every call sends");
        let mut datagram = vec![0; udp::datagram_len(PLAN.payload)];
        udp::write(exchange, &request, values, &mut datagram);
        datagram
    });
    let ((other, words), mut header) =
        (Header::parse(&first).unwrap(), Header::parse(&last).unwrap().0);
    header.exponents = [0, 1].map(|at| header.exponents[at].max(other.exponents[at]));
    last[..HEADER_LEN].copy_from_slice(&header.to_bytes());
    for (sum, word) in last[HEADER_LEN..].as_chunks_mut().0.iter_mut().zip(words.as_chunks().0) {
        *sum = i32::from_be_bytes(*sum).wrapping_add(i32::from_be_bytes(*word)).to_be_bytes();
    }
    [0, 1].map(|rank| udp::read(&mut ranks[rank], &last, &mut calls[rank], NOW))
}

#[test]
fn both_ranks_see_the_mismatch_whatever_the_check_byte() {
    for earlier in 0..200 {
        // Ones make the same words as the empty call's, and zeros have the lowest exponent.
        for len in [0, 32, 33] {
            let (integers, floats) = (&mut vec![1; len.max(1)], &mut vec![0.0; len]);
            for other in [Values::Integers(integers), Values::Floats(floats)] {
                let outcomes = first_round(earlier, [Values::Integers(&mut []), other]);
                let is_seen = matches!(outcomes, [Err(Error::Mismatch), Err(Error::Mismatch)]);
                assert!(is_seen, "{outcomes:?} in call {earlier}, of {len}");
            }
        }
    }
}
