use std::{net::Ipv4Addr, sync::LazyLock};

use super::*;

const PAIR: Group = Group { workers: 2, root: 0 };

static OTHER: LazyLock<Client> = LazyLock::new(stranger);

fn stranger() -> Client {
    Client::new(Ipv4Addr::LOCALHOST.into())
}

/// What a request returns within a minute of virtual time. After that it is cancelled.
async fn outcome<T>(request: impl Future<Output = Result<T, Refusal>>) -> Option<T> {
    timeout(Duration::from_secs(60), request).await.ok().map(Result::unwrap)
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_barrier_request_does_not_count() {
    let (sync, client) = (Synchronizer::default(), stranger());
    assert_eq!(outcome(sync.barrier(2, &client)).await, None);
    assert_eq!(outcome(sync.barrier(2, &client)).await, None);
    let both = tokio::join!(sync.barrier(2, &client), sync.barrier(2, &client));
    assert_eq!(both, (Ok(()), Ok(())));
}

#[tokio::test(start_paused = true)]
async fn broadcasts_are_matched_in_order_even_if_the_root_has_left() {
    for has_left in [false, true] {
        let (sync, root) = (Synchronizer::default(), stranger());
        sync.offer(PAIR, 1, &root).unwrap();
        sync.offer(PAIR, 2, &root).unwrap();
        if has_left {
            root.hang_up();
        }
        for expected in [Some(1), Some(2), None] {
            assert_eq!(outcome(sync.take(PAIR, 1, &OTHER)).await, expected);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_value_of_a_root_that_dies_in_setup_is_withdrawn() {
    let (sync, root) = (Synchronizer::default(), stranger());
    sync.offer(PAIR, 1, &root).unwrap();
    sync.note_registration(&root);
    root.hang_up();
    assert_eq!(outcome(sync.take(PAIR, 1, &OTHER)).await, None);
}

#[tokio::test(start_paused = true)]
async fn a_living_root_is_preferred_and_the_dead_one_never_turns_up() {
    let (sync, dead, living) = (Synchronizer::default(), stranger(), stranger());
    sync.offer(PAIR, 1, &dead).unwrap();
    dead.hang_up();
    let later = async { sync.offer(PAIR, 2, &living) };
    assert_eq!(tokio::join!(biased; sync.take(PAIR, 1, &OTHER), later), (Ok(2), Ok(())));
    assert_eq!(outcome(sync.take(PAIR, 1, &OTHER)).await, None);
}

#[tokio::test(start_paused = true)]
async fn a_rank_that_never_starts_is_named() {
    let (sync, root) = (Synchronizer::default(), stranger());
    let trio = Group { workers: 3, root: 0 };
    sync.offer(trio, 1, &root).unwrap();
    sync.take(trio, 2, &OTHER).await.unwrap();
    let look = async { sync.waiting().unwrap() };
    let (_, wait) = tokio::join!(biased; outcome(sync.barrier(3, &root)), look);
    assert_eq!((wait.in_barrier, wait.absent_ranks), (1, vec![1]));
    assert_eq!(sync.waiting(), None);
}
