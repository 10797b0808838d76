//! Real poll threads on memory ports.

use std::{
    env,
    process::Command,
    sync::mpsc::{self, Sender},
    thread::{self, Scope},
    time::Duration,
};

use swml_cores::{Capture, CorePlan, Dataplane, PortCounters, PortLane};
use swml_io::Lane;
use swml_switch::{Change, JobSpec, MemberSpec, Settings, Steering};
use swml_tests::{
    Station,
    frames::{self, Block, SWITCHML_PORT},
    wait_until,
};
use swml_wire::{Datagram, PayloadSize, switchml::Header};

use crate::{
    cable::{SWITCH_IP, SWITCH_MAC},
    heap::heap_calls,
    memory::{self, FarEnd},
};

pub fn port_lane(lane: Lane) -> PortLane {
    // The longest tagged frame at an MTU of 1500.
    PortLane::new(lane, 1518).unwrap()
}

/// Starts a core for each lane of the ports. The cores sleep whenever they can, so that every
/// wake-up is put to the test.
pub fn start_on(mut ports: Vec<Vec<Lane>>) -> Dataplane {
    let (cores, cpus) = (ports[0].len(), core_affinity::get_core_ids().unwrap());
    let shared = Settings {
        port_macs: vec![SWITCH_MAC; ports.len()],
        ..Settings::new(SWITCH_MAC, SWITCH_IP)
    };
    let plan = |core: usize| CorePlan {
        cpu: Some(cpus[core % cpus.len()].id),
        settings: Settings { steering: Steering { core, cores, stripe: 4 }, ..shared.clone() },
        ports: ports.iter_mut().map(|lanes| port_lane(lanes.remove(0))).collect(),
    };
    Dataplane::start((0..cores).map(plan).collect(), Duration::ZERO).unwrap()
}

pub fn start(cores: usize, ring: usize) -> (Dataplane, FarEnd) {
    let (port, far) = memory::open("test", 1500, cores, ring).unwrap();
    (start_on(vec![port.lanes]), far)
}

pub fn start_job(dataplane: &Dataplane, workers: u8) {
    let member = |rank| MemberSpec::udp(Station::worker(rank).ip);
    let members: Vec<_> = (0..workers.into()).map(member).collect();
    let mut spec = JobSpec::udp(workers, Some(PayloadSize::MIN), false);
    spec.filters_late = true;
    dataplane.apply(&Change::whole_job(&spec, &members)).unwrap();
}

pub fn request(rank: u8, slot: u16, set: u8, value: u32) -> Vec<u8> {
    let block = Block { slot, set, values: vec![value.cast_signed(); 32], ..Block::default() };
    let worker = Station::worker(rank.into());
    frames::udp(worker, Station::SWITCH, (4000, SWITCHML_PORT), &block.to_bytes())
}

fn port_counters(dataplane: &Dataplane) -> PortCounters {
    dataplane.run_on_each(PortCounters::default(), |sum, core| {
        core.port_counters().for_each(|part| *sum += part);
    })
}

/// Each rank sends every slot to a queue of its own, so most frames are on the wrong core.
fn run_round(far: &FarEnd, cores: u8, slots: u16, round: u32) {
    for (rank, slot) in (0..cores).flat_map(|rank| (0..slots).map(move |slot| (rank, slot))) {
        let frame = request(rank, slot, round as u8 % 2, (round + u32::from(slot)) << rank);
        wait_until("room", || far.send(rank.into(), &frame));
    }
    let mut owed = vec![cores; slots.into()];
    wait_until("the replies", || {
        for lane in 0..cores.into() {
            far.receive_each(lane, usize::MAX, |frame| {
                let (header, values) =
                    Header::parse(Datagram::in_frame(frame).unwrap().payload).unwrap();
                let sum = (round + u32::from(header.slot)) * ((1 << cores) - 1);
                assert_eq!(values, sum.to_be_bytes().repeat(32));
                assert_eq!(usize::from(header.slot / 4 % u16::from(cores)), lane);
                owed[usize::from(header.slot)] -= 1;
            });
        }
        owed.iter().all(|&replies| replies == 0)
    });
}

#[test]
fn sums_are_exact_across_cores_and_no_core_touches_the_heap() {
    let (dataplane, far) = start(3, 4096);
    let before = heap_calls(&dataplane);
    dataplane.run_on(0, Some(Capture::new(8, 4096)), |capture, core| core.swap_capture(capture));
    for _ in 0..3 {
        start_job(&dataplane, 3);
        (0..5).for_each(|round| run_round(&far, 3, 3000, round));
    }
    assert_eq!(heap_calls(&dataplane), before);
    let handed_in = dataplane.run_on_each(0, |sum, core| *sum += core.counters.handed_in);
    assert_eq!(handed_in, 3 * 5 * 2 * 3000);
}

/// Keeps a core in a task until the sender that it returns is dropped.
pub fn hold_up<'a>(scope: &'a Scope<'a, '_>, dataplane: &'a Dataplane, core: usize) -> Sender<()> {
    let ((hold, held), (release, released)) = (mpsc::channel(), mpsc::channel());
    scope.spawn(move || {
        dataplane.run_on(core, (hold, released), |(hold, released), _| {
            hold.send(()).unwrap();
            released.recv().ok();
        })
    });
    held.recv().unwrap();
    release
}

#[test]
fn a_core_that_is_behind_holds_the_others_back_and_nothing_is_lost() {
    let (dataplane, far) = start(2, 8192);
    start_job(&dataplane, 2);
    thread::scope(|scope| {
        let release = hold_up(scope, &dataplane, 1);
        scope.spawn(|| run_round(&far, 2, 4000, 0));
        wait_until("a stall", || {
            dataplane.run_on(0, 0, |stalls, core| *stalls = core.counters.handoff_stalls) > 0
        });
        drop(release);
    });
}

#[test]
fn a_full_port_is_waited_for_once_and_a_dead_one_never() {
    let (dataplane, far) = start(1, 16);
    start_job(&dataplane, 1);
    let send = |slots: std::ops::Range<u16>| {
        slots.clone().for_each(|slot| wait_until("room", || far.send(0, &request(0, slot, 0, 1))));
        wait_until("the frames to be read", || {
            port_counters(&dataplane).rx_packets == u64::from(slots.end)
        });
        port_counters(&dataplane)
    };
    let blocked = send(0..20);
    assert_eq!((blocked.tx_packets, blocked.tx_blocked), (16, 4));
    assert!(blocked.tx_wait_ns > 0);
    assert_eq!(send(20..30).tx_wait_ns, blocked.tx_wait_ns);

    assert_eq!(far.receive_each(0, usize::MAX, |_| ()), 16);
    dataplane.run_on(0, (), |(), core| core.set_link(0, false));
    dataplane.run_on(0, (), |(), core| core.send(0, &[0; 64]));
    assert_eq!(port_counters(&dataplane).tx_link_down, 1);
    assert_eq!(send(30..35).tx_packets, 21, "a frame shows that the link is back");
}

#[test]
fn a_panic_on_a_core_ends_the_process() {
    const IN_CHILD: &str = "SWML_TEST_PANIC";
    if env::var_os(IN_CHILD).is_some() {
        thread::spawn(|| start(1, 16).0.run_on(0, (), |(), _| panic!("planted")));
        return thread::sleep(Duration::from_secs(60));
    }
    let mut child = Command::new(env::current_exe().unwrap());
    child.args(["a_panic_on_a_core_ends_the_process", "--nocapture"]).env(IN_CHILD, "1");
    let output = child.current_dir(env::temp_dir()).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("planted"));
    assert!(!output.status.success());
}
