//! How late a packet of a reorder-safe UDP job can be.

use swml_switch::{JobNumbers, JobSpec, Verdict, Verdict::*};
use swml_wire::switchml::Header;

use crate::{
    rig::{Rig, SIZE},
    udp::packet,
};

/// Two ranks on two cores.
struct Job(Rig);

impl Job {
    fn new(job_numbers: JobNumbers) -> Self {
        let mut spec = JobSpec::udp(2, Some(SIZE), true);
        spec.job_numbers = job_numbers;
        Self(Rig::udp(2, &spec))
    }

    fn send(&mut self, rank: u8, call: u32, slot: u16, set: u32) -> Verdict {
        let header = Header { job_number: call as u8, slot, set: set as u8, ..Header::default() };
        self.0.send_udp(&packet(rank, header, 1)).0
    }

    #[track_caller]
    fn complete(&mut self, call: u32, slot: u16, set: u32) {
        assert_eq!([0, 1].map(|rank| self.send(rank, call, slot, set)), [Added, Completed]);
    }

    /// Each of the calls up to `newest` has been one packet to slot 0.
    fn after(newest: u32, job_numbers: JobNumbers) -> Self {
        let mut job = Self::new(job_numbers);
        (0..=newest).for_each(|call| job.complete(call, 0, call % 2));
        job
    }
}

#[test]
fn a_core_that_sits_out_hundreds_of_calls_still_tells_new_from_old() {
    for job_numbers in [JobNumbers::Consecutive, JobNumbers::Rising] {
        let mut job = Job::new(job_numbers);
        job.complete(0, 1, 0);
        (1..256).for_each(|call| job.complete(call, 0, call % 2));
        job.complete(256, 1, 1);
        assert_eq!(job.send(0, 256, 1, 1), Resent);
        assert_eq!(job.send(0, 156, 0, 0), LateDuplicate);
    }
}

#[test]
fn of_consecutive_numbers_only_the_newest_and_the_next_count() {
    let mut job = Job::after(600, JobNumbers::Consecutive);
    for lateness in (1..600).filter(|lateness| (1..=254).contains(&(lateness % 256))) {
        for set in 0..2 {
            assert_eq!(job.send(0, 600 - lateness, 0, set), LateDuplicate, "{lateness}");
        }
    }
    job.complete(601, 0, 1);
}

#[test]
fn a_rank_gets_its_result_again_while_another_begins_the_next_call() {
    let mut job = Job::after(300, JobNumbers::Consecutive);
    assert_eq!([job.send(0, 301, 0, 1), job.send(1, 300, 0, 0)], [Added, Resent]);
}

#[test]
fn a_stock_worker_may_skip_126_numbers() {
    let mut job = Job::new(JobNumbers::Rising);
    (0..9).for_each(|turn| job.complete(200 + turn * 127, 0, turn % 2));
}

#[test]
fn a_packet_that_seems_new_is_dropped_if_its_set_is_out_of_turn() {
    let mut job = Job::after(300, JobNumbers::Rising);
    assert_eq!([job.send(0, 100, 0, 0), job.send(1, 300, 0, 0)], [LateDuplicate, Resent]);
    assert_eq!([job.send(0, 301, 0, 1), job.send(0, 100, 0, 0)], [Added, LateDuplicate]);
}

#[test]
fn a_packet_that_seems_new_gives_way_to_the_true_round() {
    let mut job = Job::after(300, JobNumbers::Rising);
    assert_eq!(job.send(1, 101, 0, 1), Added);
    job.complete(301, 0, 1);
    job.complete(302, 0, 0);
}
