//! What congestion, loss and late peers cost, in virtual time and in packets.

use swml_switch::Nanos;

use crate::{
    links::Shaping,
    scenario::{MS, Scenario, US},
    world::World,
};

const KIB: u64 = 1024;

#[derive(Debug)]
struct Cost {
    time: Nanos,
    /// The packets that the average rank sent, for each that it had to.
    sent: f64,
    /// The most that any rank sent again.
    retransmissions: u64,
}

fn cost(scenario: &Scenario) -> Cost {
    let (time, ranks) = World::measure(scenario);
    let sent: u64 = ranks.iter().map(|rank| rank.packets_sent).sum();
    let needed = ranks.len() * scenario.calls * scenario.call_len;
    let retransmissions = ranks.iter().map(|rank| rank.retransmissions).max().unwrap();
    Cost { time, sent: sent as f64 / needed as f64, retransmissions }
}

/// Calls that follow each other at once, with the default window.
fn job(workers: usize, is_roce: bool, shaping: Shaping) -> Scenario {
    let scenario = Scenario::healthy(workers, is_roce).with_all(|host| {
        (host.compute, host.compute_jitter, host.wire_per_packet) = (0, 50 * US, 0)
    });
    let (window, shaping) = (256.min(2048 / workers), Some(shaping));
    Scenario {
        packets_per_message: 1,
        window,
        calls: 4,
        call_len: 1024,
        shaping,
        stride: None,
        ..scenario
    }
}

/// Links on which nothing is ever dropped.
fn fast_job(workers: usize, is_roce: bool) -> Scenario {
    job(workers, is_roce, Shaping { worker: 10_000, port: 400_000, queue: 4096 * KIB, burst: 0 })
}

#[track_caller]
fn assert_fills(scenario: &Scenario, least_share: f64) {
    let Cost { time, sent, .. } = cost(scenario);
    let Shaping { worker, port, .. } = scenario.shaping.unwrap();
    let rate = (port as f64 / scenario.hosts.len() as f64).min(worker as f64);
    let bytes = scenario.calls * scenario.call_len * scenario.payload;
    let share = bytes as f64 * 8000.0 / rate / time as f64;
    let (workers, shaping) = (scenario.hosts.len(), scenario.shaping);
    assert!(share >= least_share && sent <= 1.15, "{share}, {sent} for {workers} on {shaping:?}");
}

#[test]
fn a_job_fills_its_bottleneck_and_sends_little_twice() {
    // With 32 ranks a second packet each overflows the queue, and one each leaves gaps.
    for (workers, port, queue, least_share) in
        [(4, 800, 64, 0.85), (8, 100, 128, 0.85), (16, 400, 64, 0.85), (32, 100, 64, 0.8)]
    {
        let shaping = Shaping { worker: 100, port, queue: queue * KIB, burst: 0 };
        let scenario =
            Scenario { calls: 64 / workers, call_len: 256, ..job(workers, false, shaping) };
        assert_fills(&scenario, least_share);
    }
}

#[test]
fn so_do_roce_messages_on_several_cores() {
    let job = job(4, true, Shaping { worker: 100, port: 400, queue: 64 * KIB, burst: 0 });
    assert_fills(&Scenario { cores: 4, ..job.clone() }, 0.85);
    assert_fills(&Scenario { packets_per_message: 4, ..job }, 0.85);
}

#[test]
fn a_clean_path_is_filled_although_a_core_stands_still_now_and_then() {
    for is_roce in [false, true] {
        let job = fast_job(2, is_roce).with_all(|host| host.latency = 100 * US);
        let job = Scenario { cores: 4, window: 512, call_len: 4096, ..job };
        assert_fills(&job, 0.8);
        // The core runs for half of the time.
        assert_fills(&Scenario { core_pauses: Some((3 * MS, 1500 * US)), ..job }, 0.4);
    }
}

#[test]
fn a_rank_that_waits_sends_under_20_packets_a_second() {
    for (is_roce, packets_per_message) in [(false, 1), (true, 1), (true, 64)] {
        let job = Scenario { packets_per_message, calls: 2, ..fast_job(2, is_roce) };
        let cost = cost(&job.with(1, |host| host.extra = 1000 * MS));
        assert!(cost.retransmissions < 2 * 20, "{cost:?}");
    }
}

#[test]
fn a_late_peer_does_not_shrink_the_window() {
    let job = Scenario { calls: 10, ..fast_job(2, false) }.with_all(|host| host.latency = 100 * US);
    let (prompt, late) = (cost(&job), cost(&job.clone().with(1, |host| host.extra = 50 * MS)));
    assert!(late.time - 10 * 50 * MS < prompt.time * 11 / 10, "{late:?} against {prompt:?}");
}

#[test]
fn heavy_loss_slows_a_job_without_stopping_it() {
    for (workers, loss, limit) in [(4, 0.05, 40 * MS), (16, 0.05, 300 * MS), (4, 0.5, 6000 * MS)] {
        let job =
            fast_job(workers, true).with_all(|host| (host.loss_up, host.loss_down) = (loss, loss));
        let cost = cost(&Scenario { calls: 2, call_len: 512, ..job });
        assert!(cost.time < limit, "{cost:?} for {workers} ranks at {loss}");
    }
}

#[test]
fn ranks_whose_messages_never_fit_the_queue_together_still_finish() {
    let job = job(8, true, Shaping { worker: 100, port: 100, queue: 16 * KIB, burst: 0 });
    World::play(&Scenario { packets_per_message: 4, calls: 2, call_len: 32, ..job });
}
