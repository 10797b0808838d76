//! Real poll threads on memory ports that lend their frames, and wipe them when they come back.

use std::thread;

use swml_cores::{Dataplane, PortLane};
use swml_switch::{Change, JobId, JobSpec, Layout, MemberSpec, Verdict, job_key};
use swml_tests::{
    Station,
    frames::{self, SWITCHML_PORT},
    wait_until,
};
use swml_wire::{
    Datagram,
    native::{self, Block, Header, Op, Operation, ValueType},
};

use crate::{
    cores::{hold_up, request, start, start_job},
    heap::heap_calls,
    memory::{CREDIT, FarEnd},
};

const LAYOUT: Layout = Layout { payload: 1024, slots: 4 * CREDIT };
const SLOTS: u16 = LAYOUT.slots as u16;

fn add_job(dataplane: &Dataplane, job: JobId) {
    let member = |rank| Change::Member(job, rank, Some(MemberSpec::udp(Station::worker(0).ip)));
    let spec = JobSpec::native(2, job_key(job, 7), LAYOUT);
    dataplane.apply(&[Change::Job(job, Some(spec)), member(0), member(1)]).unwrap();
}

fn values(slot: u16, factor: u8) -> Vec<u8> {
    (f32::from(slot) * f32::from(factor)).to_le_bytes().repeat(LAYOUT.payload / 4)
}

fn data(job: JobId, rank: u8, slot: u16) -> Vec<u8> {
    let block =
        Block { operation: Operation::allreduce(ValueType::F32, Op::Sum, 1), ..Block::default() };
    let header = Header { key: job_key(job, 7), rank, slot, block, ..Header::default() };
    let ports = (4000 + 2 * job + u16::from(rank), SWITCHML_PORT);
    frames::udp(Station::worker(0), Station::SWITCH, ports, &header.wrap(&values(slot, rank + 1)))
}

fn send(far: &FarEnd, frame: &[u8]) {
    wait_until("room", || far.send(0, frame));
}

fn expect_sums(far: &FarEnd, cores: usize, slots: u16) {
    let mut owed = vec![2; slots.into()];
    wait_until("the sums", || {
        for lane in 0..cores {
            far.receive_each(lane, usize::MAX, |frame| {
                let datagram = Datagram::in_frame(frame).unwrap().payload;
                let (header, sums) = Header::parse(datagram).unwrap();
                assert!(native::is_intact(datagram) && sums == values(header.slot, 3));
                owed[usize::from(header.slot)] -= 1;
            });
        }
        owed.iter().all(|&replies| replies == 0)
    });
}

#[test]
fn a_late_rank_stalls_no_other_job_and_every_buffer_comes_back() {
    for cores in 1..=2 {
        let (dataplane, far) = start(cores, 4096);
        let before = heap_calls(&dataplane);
        (0..2).for_each(|job| add_job(&dataplane, job));
        (0..SLOTS).for_each(|slot| send(&far, &data(0, 0, slot)));
        for slot in 0..SLOTS {
            (0..2).for_each(|rank| send(&far, &data(1, rank, slot)));
        }
        expect_sums(&far, cores, SLOTS);
        (0..SLOTS).for_each(|slot| send(&far, &data(0, 1, slot)));
        expect_sums(&far, cores, SLOTS);

        let (held, parked) = dataplane.run_on(0, (0, 0), |counts, core| {
            *counts = (core.counters.held, core.counters.parked);
        });
        assert!(parked > 0 && held > parked, "{parked} of {held}");
        assert!(far.bodies() > 0, "each reply was a copy");
        wait_until("the buffers", || heap_calls(&dataplane) == before && far.lent() == 0);
    }
}

#[test]
fn the_controller_never_sees_a_claim() {
    let (dataplane, far) = start(1, 16);
    add_job(&dataplane, 0);
    let mut damaged = data(0, 0, 1);
    damaged[500] ^= 1;
    // A flow's first packet is always checked at once.
    send(&far, &data(0, 0, 0));
    wait_until("the flow", || dataplane.run_on(0, 0, |n, core| *n = core.counters.packets) == 1);
    wait_until("its buffer", || far.lent() == 0);
    send(&far, &damaged);
    wait_until("the claim", || far.lent() == 1);
    let counts = dataplane.run_on(0, [0; 4], |counts, core| {
        let (verdicts, port) = (&core.pipeline.verdicts, core.port_counters().next().unwrap());
        let (added, damaged) = (verdicts[Verdict::Added], verdicts[Verdict::BadChecksum]);
        *counts = [core.counters.held, added, damaged, port.rx_discards];
    });
    assert_eq!(counts, [1; 4]);

    [data(0, 0, 1), data(0, 1, 0), data(0, 1, 1)].iter().for_each(|frame| send(&far, frame));
    expect_sums(&far, 1, 2);
}

#[test]
fn a_lane_outlives_the_frames_that_another_core_has_yet_to_read() {
    let (dataplane, far) = start(2, 16);
    start_job(&dataplane, 1);
    thread::scope(|scope| {
        let release = hold_up(scope, &dataplane, 1);
        send(&far, &request(0, 4, 0, 9));
        wait_until("the hand-off", || far.lent() == 1);
        let replacing = scope.spawn(|| dataplane.replace_lanes(0, [PortLane::closed()]));
        // Once the core has its new lane, it cannot send.
        wait_until("the new lane", || {
            dataplane.run_on(0, 0, |refused, core| {
                core.send(0, &[0; 64]);
                *refused = core.port_counters().next().unwrap().tx_link_down;
            }) > 0
        });
        (0..100).for_each(|_| dataplane.run_on(0, (), |(), _| ()));
        assert!(!replacing.is_finished() && far.lent() == 1);
        drop(release);
    });
    wait_until("the sum", || {
        far.receive(1).is_some_and(|reply| reply.ends_with(&9_u32.to_be_bytes().repeat(32)))
    });
}
