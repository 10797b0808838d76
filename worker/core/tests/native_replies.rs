//! A NAT can give one rank's mapping to another, and with it replies that are still on their way.

use std::time::Duration;

use swml_wire::native::{Header, Kind, Operation, RoundState};
use swml_worker_core::native::{Exchange, Failure, Plan, Thread};

const NOW: Duration = Duration::from_secs(1);

/// Rank 0, with the headers of its only block and of a query about it, made after a rank has left.
fn waiting() -> (Exchange, Header, Header) {
    let plan = Plan {
        first_slot: 0,
        key: 7,
        rank: 0,
        workers: 3,
        payload: 128,
        slots: 4,
        buffer: 4,
        run: 4,
        is_own: false,
        thread: Thread::ONLY,
        first_round: 0,
    };
    let mut exchange = Exchange::new(plan);
    exchange.submit(0, Operation::default(), 0..1);
    let data = exchange.poll_transmit(Duration::ZERO).unwrap().header;
    exchange.note_departure(Duration::ZERO);
    exchange.tick(NOW);
    let query = exchange.poll_transmit(NOW).unwrap().header;
    (exchange, data, query)
}

#[test]
fn another_ranks_status_says_nothing_of_this_ranks_query() {
    let (mut exchange, _, query) = waiting();
    let status =
        |rank| Header { kind: Kind::Status, rank, ..query }.wrap(&[RoundState::Waiting as u8]);
    assert_eq!(exchange.handle(&status(1), NOW), Ok(None));
    assert_eq!(exchange.handle(&status(0), NOW), Err(Failure::Abandoned));
}

#[test]
fn a_rank_is_never_said_to_differ_from_one_that_agrees_with_it() {
    let (mut exchange, data, _) = waiting();
    let mut notice = Header { kind: Kind::Mismatch, rank: 1, ..data };
    assert_eq!(exchange.handle(&notice.wrap(&[]), NOW), Ok(None));
    notice.block.operation.len = 1;
    let failure = Failure::Mismatch { ours: data.block, rank: 1, theirs: notice.block };
    assert_eq!(exchange.handle(&notice.wrap(&[]), NOW), Err(failure));
}
