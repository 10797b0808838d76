//! What congestion and late peers cost, in virtual time and in packets. `--nocapture` shows it.

use swml_switch::Nanos;
use swml_wire::native::{OVERHEAD, payload_within};

use super::{
    network::Faults,
    rank::Process,
    scenario::{Launch, SECOND, Scenario, Start, Trouble},
    world::World,
};
use crate::{links::Shaping, scenario::US};

pub const KIB: usize = 1024;
pub const MIB: usize = 1024 * KIB;
/// A worker's link, in Mbit/s.
pub const RATE: u64 = 100;
const PAYLOAD: usize = payload_within(1500);
const FRAME: usize = 14 + OVERHEAD + PAYLOAD;

/// Blocking calls that follow each other at once, with the default window. The switch's port is
/// `port` times as fast as a worker's.
pub fn job(workers: usize, port: u64, queue: usize, call_len: usize, calls: usize) -> Scenario {
    let launch = Launch {
        name: "job",
        workers,
        payload: PAYLOAD,
        window: (2048 / workers).min(256),
        slots: 4096,
        sockets: 1,
        calls,
        call_len,
        has_plain_calls: true,
        depth: 1,
        compute: 50 * US,
        ..Launch::default()
    };
    Scenario {
        seed: 1,
        launches: vec![launch],
        daemons: 1,
        cores: 1,
        stripe: 128,
        faults: Faults { latency: 20 * US, jitter: 20 * US, ..Faults::default() },
        shaping: Some(Shaping { worker: RATE, port: port * RATE, queue: queue as u64, burst: 0 }),
        ..Scenario::default()
    }
}

/// Returns the part of its bottleneck that the job's values fill, of which headers take 0.054, and
/// how many times the bytes it sends that it would without any loss or query.
fn measure(scenario: &Scenario) -> (f64, f64) {
    let Launch { workers, call_len, calls, .. } = scenario.launches[0];
    let Shaping { port, queue, .. } = scenario.shaping.unwrap();
    let (port, queue) = (port / RATE, queue as usize);
    let ranks = World::play(scenario).processes;
    let began = ranks.iter().filter_map(|rank| rank.program.began()).max().unwrap();
    let time = ranks.iter().map(|rank| rank.program.finishes[calls - 1]).max().unwrap() - began;
    let rate = RATE as f64 * (port as f64 / workers as f64).min(1.0);
    let share = (calls * call_len) as f64 * 8000.0 / rate / time as f64;
    let needed = workers * calls * (call_len + call_len.div_ceil(PAYLOAD) * (14 + OVERHEAD));
    let sent = ranks.iter().map(|rank| rank.sent.1).sum::<usize>() as f64 / needed as f64;
    println!(
        "{workers:2} ranks, port {port}x, queue {:4} KiB, calls of {:4} KiB: \
         {share:.3} of the bottleneck, sent {sent:.3} times",
        queue / KIB,
        call_len / KIB
    );
    (share, sent)
}

fn fills(workers: usize, port: u64, queue: usize, call_len: usize, calls: usize) -> bool {
    let (share, sent) = measure(&job(workers, port, queue, call_len, calls));
    share >= 0.85 && sent <= 1.15
}

#[test]
fn a_job_fills_its_bottleneck_and_sends_little_twice() {
    assert!(fills(4, 8, 64 * KIB, 256 * KIB, 8));
    assert!(fills(4, 1, 64 * KIB, 4 * MIB, 1));
    assert!(fills(8, 1, 128 * KIB, 256 * KIB, 8));
    assert!(fills(16, 4, 64 * KIB, 256 * KIB, 4));
    assert!(fills(32, 8, 256 * KIB, 256 * KIB, 4));
}

#[test]
fn every_bottleneck_is_filled_if_its_queue_holds_two_packets_of_each_rank() {
    for workers in [4, 8, 16, 32] {
        let links = [(1, 64 * KIB), (2, 256 * KIB), (4, 64 * KIB), (8, 256 * KIB)].into_iter();
        for (port, queue) in links.filter(|(_, queue)| *queue >= 2 * workers * FRAME) {
            assert!(fills(workers, port, queue, 256 * KIB, 64 / workers));
        }
    }
}

#[test]
fn slow_start_hardly_overshoots_the_queue_of_a_ranks_own_link() {
    for call_len in [MIB, 4 * MIB] {
        let (share, sent) = measure(&job(4, 4, 64 * KIB, call_len, 1));
        assert!(share >= 0.9 && sent <= 1.05);
    }
}

#[test]
fn a_queue_may_hold_little_more_than_one_packet_of_each_rank() {
    // Each overflow stops all ranks, so one run says little.
    let mean = |port| {
        let run = |seed| measure(&Scenario { seed, ..job(32, port, 64 * KIB, 256 * KIB, 8) }).0;
        (1..=6).map(run).sum::<f64>() / 6.0
    };
    // On the slower ports one packet of each rank is too few, and two often overflow the queue.
    let (parts, least) = ([8, 4, 1, 2].map(mean), [0.85, 0.85, 0.8, 0.72]);
    assert!(parts.iter().zip(least).all(|(&part, least)| part >= least), "{parts:.3?}");
    println!("the means: {parts:.3?}");
}

/// Returns how many times more of the port one of two jobs takes than the other, while both run.
fn unfairness(workers: [usize; 2], queue: usize, calls_of_all_ranks: usize) -> f64 {
    let mut scenario = job(4, 1, queue, 256 * KIB, 0).then(Start::OnceItRuns, "other");
    for (launch, workers) in scenario.launches.iter_mut().zip(workers) {
        (launch.workers, launch.calls) = (workers, calls_of_all_ranks / workers);
    }
    let processes = World::play(&scenario).processes;
    let jobs = [&processes[0], &processes[workers[0]]];
    let from = jobs[1].program.began().unwrap();
    let to = jobs.iter().map(|job| *job.program.finishes.last().unwrap()).min().unwrap();
    let [first, second] =
        jobs.map(|job| (calls_by(job, to) - calls_by(job, from)) * job.spec.workers as f64);
    let factor = (first / second).max(second / first);
    println!("jobs of {workers:?} ranks, queue {} KiB: {:.2} to 1", queue / KIB, first / second);
    factor
}

#[test]
fn two_jobs_share_a_port_within_a_factor_of_two() {
    assert!(unfairness([4, 4], 64 * KIB, 96) <= 2.0);
    assert!(unfairness([8, 8], 256 * KIB, 96) <= 2.0);
}

#[test]
fn jobs_of_different_sizes_share_a_port_too() {
    for (workers, queue) in [([8, 4], 64), ([4, 8], 256), ([4, 16], 128)] {
        assert!(unfairness(workers, queue * KIB, 96) <= 2.0);
    }
    // Beside the smaller job, this queue has no room for a second packet of each of the 16 ranks.
    assert!(unfairness([4, 16], 64 * KIB, 96) <= 2.5);
}

/// The calls that a rank has made by then, with a share of the one that it is in.
fn calls_by(rank: &Process<'_>, time: Nanos) -> f64 {
    let done = rank.program.finishes.partition_point(|&finish| finish < time);
    let since =
        if done == 0 { rank.program.began().unwrap() } else { rank.program.finishes[done - 1] };
    done as f64 + (time - since) as f64 / (rank.program.finishes[done] - since) as f64
}

#[test]
fn a_rank_that_waits_for_a_late_one_sends_under_20_packets_a_second() {
    for (seconds, cores) in [(1, 1), (1, 3), (1800, 1)] {
        let prompt = Scenario { cores, stripe: 4, ..job(2, 8, MIB, 256 * KIB, 2) };
        let late = prompt.clone().with_trouble(Trouble::IsLate(seconds * SECOND));
        let [prompt, late] = [prompt, late].map(|it| World::play(&it).processes[1].sent.0);
        let rate = (late - prompt) as f64 / seconds as f64;
        println!("{rate:.1} packets a second in a wait of {seconds} s, with {cores} cores");
        assert!(rate < 20.0);
    }
}
