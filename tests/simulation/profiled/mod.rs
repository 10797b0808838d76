//! The profiler names each planted cause with its rank, and accuses nobody else.

mod sources;

use sources::{add, first_tick, live, live_and_captured, load, observations, record};
use swml_profile::{
    Summary,
    live::{Recording, Tick},
    summary::{Cause, Cause::*, Job, SizeCount},
};

use crate::scenario::{MS, Scenario, US};

/// Each finding's cause, and the rank that it names.
type Findings<'a> = &'a [(Cause, Option<usize>)];

#[track_caller]
fn assert_finds(summary: &Summary, expected: Findings<'_>, scenario: &Scenario) {
    let [job] = &summary.jobs[..] else { panic!("not one job: {summary}") };
    let found: Vec<_> = job.findings.iter().map(|finding| (finding.cause, finding.rank)).collect();
    assert_eq!(found, expected, "{summary}{scenario:?}");
    let slow: Vec<_> = job.slow_ranks.iter().map(|slow| (slow.cause, Some(slow.rank))).collect();
    let accused: Vec<_> = found.into_iter().filter(|(_, rank)| rank.is_some()).collect();
    assert_eq!(slow, accused, "{summary}{scenario:?}");
}

/// The findings must be `expected` over UDP and RoCE, both live and from a capture.
#[track_caller]
fn expect(workers: usize, plant: impl Fn(Scenario) -> Scenario, expected: Findings<'_>) {
    for is_roce in [false, true] {
        let scenario = plant(Scenario::healthy(workers, is_roce));
        for summary in live_and_captured(&scenario) {
            assert_finds(&summary, expected, &scenario);
        }
    }
}

fn only_job(mut summary: Summary) -> Job {
    summary.jobs.remove(0)
}

#[track_caller]
fn assert_near(measured: f64, expected: f64, tolerance: f64) {
    assert!((measured / expected - 1.0).abs() <= tolerance, "{measured} is not near {expected}");
}

#[test]
fn a_healthy_job_has_no_findings() {
    for workers in [1, 2, 3, 8] {
        expect(workers, |scenario| scenario, &[]);
    }
}

#[test]
fn read_order_blames_nobody() {
    for workers in [2, 3, 6] {
        let in_step = |scenario: Scenario| {
            let scenario = scenario.with_all(|host| (host.compute, host.wire_per_packet) = (0, 0));
            Scenario { switch_per_packet: 5 * US, ..scenario }
        };
        expect(workers, in_step, &[]);
    }
}

#[test]
fn shared_cores_and_scheduler_noise_blame_nobody() {
    for seed in 0..48 {
        let (workers, cpus) = ([2, 3, 4, 5][seed % 4], 1 + seed / 4 % 2);
        let pauses = [0.0, 0.02, 0.1][seed / 8 % 3];
        let scenario = Scenario::healthy(workers, seed >= 24).with_all(|host| {
            (host.cpu, host.cpu_per_packet, host.pauses) = (host.cpu % cpus, 10 * US, pauses);
        });
        let scenario = Scenario { seed: seed as u64, call_len: 256, ..scenario };
        let summary = live(&scenario);
        let is_accusation = summary.jobs[0].findings.iter().any(|f| f.cause != SmallWindow);
        assert!(!is_accusation && summary.jobs[0].slow_ranks.is_empty(), "{summary}{scenario:?}");
    }
}

#[test]
fn a_late_starter_is_named() {
    for (workers, rank) in [(2, 0), (3, 2), (8, 5)] {
        let late = |scenario: Scenario| scenario.with(rank, |host| host.extra = 3 * MS);
        expect(workers, late, &[(LateStart, Some(rank))]);
    }
    // Here the delay is a small part of a long step, and below it comes only in every fourth step.
    let step = |scenario: Scenario| scenario.with_all(|host| host.compute = 20 * MS);
    expect(
        4,
        |scenario| step(scenario).with(1, |host| host.extra = 10 * MS),
        &[(LateStart, Some(1))],
    );
    let now_and_then = |scenario: Scenario| {
        let scenario = scenario.with(1, |host| (host.extra, host.extra_every) = (50 * MS, 4));
        Scenario { calls: 40, call_len: 128, ..scenario }
    };
    expect(4, now_and_then, &[(LateStart, Some(1))]);
}

#[test]
fn one_late_start_is_not_reported() {
    let once = |scenario: Scenario| {
        scenario.with(1, |host| (host.extra, host.extra_every) = (200 * MS, 99))
    };
    expect(4, once, &[]);
}

#[test]
fn a_slow_sender_is_named() {
    for (workers, rank) in [(2, 1), (4, 0)] {
        let narrow = |scenario: Scenario| scenario.with(rank, |host| host.wire_per_packet *= 4);
        expect(workers, narrow, &[(SlowLink, Some(rank))]);
        let far = |scenario: Scenario| scenario.with(rank, |host| host.latency = 400 * US);
        expect(workers, far, &[(SlowLink, Some(rank))]);
    }
    let one_window = |scenario| {
        Scenario { call_len: 64, ..scenario }.with(2, |host| host.wire_per_packet *= 100)
    };
    expect(4, one_window, &[(SlowLink, Some(2))]);
}

#[test]
fn a_lossy_worker_is_named_although_the_others_retransmit() {
    for (up, down) in [(0.02, 0.0), (0.0, 0.02), (0.02, 0.02)] {
        let lossy = |scenario: Scenario| {
            scenario.with(2, |host| (host.loss_up, host.loss_down) = (up, down))
        };
        expect(4, lossy, &[(Loss, Some(2))]);
    }
    let job = only_job(live(&Scenario::healthy(4, false).with(2, |host| host.loss_up = 0.02)));
    assert!(job.ranks[0].counts.retransmissions > job.ranks[2].counts.retransmissions);

    let one_packet = Scenario { window: 1, call_len: 50, ..Scenario::healthy(2, false) };
    let scenario = one_packet.with(0, |host| host.loss_down = 0.03);
    assert_finds(&live(&scenario), &[(Loss, Some(0))], &scenario);
}

#[test]
fn a_worker_that_loses_results_on_a_busy_host_is_not_called_slow() {
    for seed in 0..8 {
        let pauses = [0.1, 0.02][seed as usize / 3 % 2];
        let scenario = Scenario::healthy(3, false).with_all(|host| {
            (host.cpu, host.cpu_per_packet, host.pauses) = (host.cpu % 2, 10 * US, pauses);
        });
        let scenario = Scenario { seed, call_len: 256, calls: 23, ..scenario };
        let scenario = scenario.with(0, |host| host.loss_down = 0.043);
        assert_finds(&live(&scenario), &[(Loss, Some(0))], &scenario);
    }
}

#[test]
fn loss_on_all_paths_blames_no_rank() {
    let lossy = |scenario: Scenario| {
        scenario.with_all(|host| (host.loss_up, host.loss_down) = (0.01, 0.01))
    };
    expect(4, lossy, &[(Loss, None)]);
}

#[test]
fn a_small_window_is_named() {
    expect(4, |scenario| Scenario { window: 4, call_len: 64, ..scenario }, &[(SmallWindow, None)]);
    expect(4, |scenario| scenario.with_all(|host| host.latency = MS), &[(SmallWindow, None)]);
}

#[test]
fn small_packets_are_named() {
    expect(2, |scenario| Scenario { payload: 256, ..scenario }, &[(SmallPackets, None)]);
}

#[test]
fn a_saturated_port_or_core_is_named() {
    let scenario = Scenario::healthy(2, false);
    let observations = observations(&scenario);
    for (port, core, expected) in [
        (0.95, 0.5, &[(SaturatedPort, None)][..]),
        (0.5, 0.99, &[(SaturatedCore, None)]),
        (0.8, 0.8, &[]),
    ] {
        let tick =
            Tick { ports: load("eth0", port), cores: load("3", core), ..first_tick(&scenario) };
        assert_finds(&record(&tick, &observations), expected, &scenario);
    }
}

#[test]
fn slow_ranks_come_slowest_first() {
    let two =
        |scenario: Scenario| scenario.with(1, |h| h.extra = 6 * MS).with(4, |h| h.extra = 9 * MS);
    expect(6, two, &[(LateStart, Some(4)), (LateStart, Some(1))]);
}

#[test]
fn the_figures_are_those_that_were_planted() {
    for is_roce in [false, true] {
        let scenario = Scenario::healthy(4, is_roce).with(3, |host| host.extra = 5 * MS);
        for job in live_and_captured(&scenario).map(only_job) {
            assert_eq!((job.call_count, job.window, job.slots_in_use), (12, 64, 64));
            assert!(job.calls.iter().all(|call| call.bytes == 512 * 1024));
            assert_near(job.call_duration.p50_s, 0.0055, 0.05);
            assert_near(job.slow_ranks[0].others_waited_s, 12.0 * 0.005, 0.1);
            assert_near(job.wait_matrix_s[0][3], 12.0 * 0.005, 0.1);
            assert!(job.wait_matrix_s[3][0] < 0.001);
            assert!(job.slow_ranks[0].arrived_last >= 12 * 64);
            assert_eq!(job.slot_latency.histogram.iter().map(|b| b.count).sum::<u64>(), 12 * 512);
            assert_near(job.slot_latency.p99_s, 0.005, 0.05);

            let (prompt, late) = (&job.ranks[0], &job.ranks[3]);
            assert_near(prompt.waiting_s, 12.0 * 0.005, 0.1);
            assert_near(late.idle_s - prompt.idle_s, 12.0 * 0.005, 0.1);
            assert_near(late.transfer_s, 12.0 * 512.0 * 900e-9, 0.25);
            let sent_bits = late.bits_per_s.iter().sum::<f64>() * job.interval_s;
            assert_near(sent_bits, 12.0 * 512.0 * 1024.0 * 8.0, 1e-9);
            assert_eq!(late.packet_sizes, [SizeCount { bytes: 1024, count: 12 * 512 }]);
            let packets = scenario.packets_per_message as u64;
            let messages = SizeCount { bytes: 1024 * packets, count: 12 * 512 / packets };
            assert_eq!(late.message_sizes, [messages]);
        }
    }
}

#[test]
fn sampling_and_a_start_in_mid_call_change_no_finding() {
    for is_roce in [false, true] {
        let healthy = Scenario { stride: Some(4), calls: 24, ..Scenario::healthy(4, is_roce) };
        for (scenario, expected) in [
            (healthy.clone(), &[][..]),
            (healthy.clone().with(1, |host| host.extra = 3 * MS), &[(LateStart, Some(1))]),
            (healthy.clone().with(1, |host| host.wire_per_packet *= 4), &[(SlowLink, Some(1))]),
            (healthy.clone().with(1, |host| host.loss_up = 0.02), &[(Loss, Some(1))]),
        ] {
            let summary = record(&first_tick(&scenario), &observations(&scenario)[101..]);
            assert_finds(&summary, expected, &scenario);
            assert!(summary.sampling.sampled && summary.notes[0].contains("one slot in 4"));
            assert_eq!(summary.jobs[0].calls[1].bytes, 512 * 1024);
        }
    }
}

#[test]
fn a_long_recording_keeps_a_bounded_list_and_says_so() {
    let scenario = Scenario { call_len: 1, calls: 5000, ..Scenario::healthy(2, false) };
    let summary = live(&scenario);
    let job = &summary.jobs[0];
    assert_eq!(job.call_count, 5000);
    assert!((512..=1024).contains(&job.calls.len()) && job.ranks[0].bits_per_s.len() <= 200);
    assert!(job.calls.last().unwrap().number > 4800);
    assert!(summary.sampling.sampled && summary.notes[0].starts_with("Sampled"));
}

#[test]
fn a_gap_in_the_recording_is_reported_and_blames_nobody() {
    let scenario = Scenario::healthy(4, false);
    let mut recording = Recording::new(first_tick(&scenario));
    for part in observations(&scenario).chunks_exact(1001) {
        add(&mut recording, &Tick { missed: 301, ..first_tick(&scenario) }, &part[..700]);
    }
    let summary = recording.finish(String::new()).summary;
    assert!(summary.jobs[0].slow_ranks.is_empty(), "{summary}");
    assert!(summary.sampling.sampled && summary.sampling.packets_missed == 24 * 301);
}
