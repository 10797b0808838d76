//! Poll cores never allocate or free, on any back end and whatever they are given to do.
//!
//! The allocator counts each thread's calls. The count starts before the first frame, so memory
//! that is allocated on first use shows too. What DPDK's C code does with `malloc` is not seen.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
    mem,
    net::UdpSocket,
    time::Duration,
};

use etherparse::{IcmpEchoHeader, Icmpv4Header, Icmpv4Type, IpNumber};
use swml_cores::{Capture, Core, Dataplane, Loss, PortLane};
use swml_io::{Backend, Filter, Port, PortOptions, tap};
use swml_switch::{
    Change, JobSpec, MemberSpec, QueuePairSpec,
    Verdict::{self, *},
    job_key,
    observe::Observer,
};
use swml_tests::{
    Station,
    frames::{self, Datagram, ROCE_PORT, SWITCHML_PORT, Write},
    require_root, wait_until,
};
use swml_wire::{
    MacAddr, PayloadSize,
    cm::{Mad, Req},
    native::{Block, Header, Kind, Op, Operation, Pattern, ValueType},
};

use crate::{
    cable::{Cable, SWITCH_IP, TO_SWITCH, options},
    cores::{port_lane, request, start_job, start_on},
    memory,
};

thread_local! {
    static HEAP_CALLS: Cell<u64> = const { Cell::new(0) };
}

struct CountingHeap;

#[allow(unsafe_code)]
// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for CountingHeap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP_CALLS.set(HEAP_CALLS.get() + 1);
        // SAFETY: the caller keeps the same contract with us.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        HEAP_CALLS.set(HEAP_CALLS.get() + 1);
        // SAFETY: the caller keeps the same contract with us.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static HEAP: CountingHeap = CountingHeap;

/// How often the cores have allocated or freed so far.
pub fn heap_calls(dataplane: &Dataplane) -> u64 {
    dataplane.run_on_each(0, |calls, _| *calls += HEAP_CALLS.get())
}

const CORES: usize = 2;
const SWITCH: Station = Station::SWITCH;
const WORKER: Station = Station::worker(0);

/// Two cores whose port 0 is a back end on the cable.
struct Rig {
    cable: Cable,
    dataplane: Dataplane,
    calls_at_start: u64,
}

impl Rig {
    /// `cause` must lead to `verdict`, without any use of the heap.
    #[track_caller]
    fn expect_after(&self, verdict: Verdict, cause: impl FnOnce()) {
        let count = || {
            let add = |(verdict, sum): &mut (Verdict, u64), core: &mut Core| {
                *sum += core.pipeline.verdicts[*verdict];
            };
            self.dataplane.run_on_each((verdict, 0), add).1
        };
        let before = count();
        cause();
        wait_until(verdict.name(), || count() > before);
        let calls = heap_calls(&self.dataplane) - self.calls_at_start;
        assert_eq!(calls, 0, "a core had used the heap by the verdict {verdict:?}");
    }

    #[track_caller]
    fn expect(&self, verdict: Verdict, frame: &[u8]) {
        self.expect_after(verdict, || self.cable.send(frame));
    }

    fn udp_traffic(&self) {
        start_job(&self.dataplane, 2);
        // Each core owns one of these slots, so that one slot's frames are handed off.
        for slot in [0, 4] {
            for (verdict, rank) in [(Added, 0), (Repeated, 0), (Completed, 1), (Resent, 0)] {
                self.expect(verdict, &request(rank, slot, 0, 1));
            }
        }
        let cut = |len| {
            let payload = Datagram::parse(&request(0, 0, 0, 1)).unwrap().payload;
            frames::udp(WORKER, SWITCH, (4000, SWITCHML_PORT), &payload[..len])
        };
        self.expect(Truncated, &cut(4));
        self.expect(WrongSize, &cut(100));
        self.expect(UnknownWorker, &request(9, 0, 0, 1));

        // These are enough frames for the receive and transmit rings to wrap.
        start_job(&self.dataplane, 1);
        for first in (0..3000).step_by(100) {
            (first..first + 100).for_each(|slot| self.cable.send(&request(0, slot, 0, 1)));
            self.expect(Resent, &request(0, first, 0, 1));
        }
    }

    fn native_traffic(&self) {
        let key = job_key(0, 7);
        let job = JobSpec::native(2, key, swml_switch::Layout { payload: 128, slots: 8 });
        let members = [0, 1].map(|rank| MemberSpec::udp(Station::worker(rank).ip));
        self.dataplane.apply(&Change::whole_job(&job, &members)).unwrap();
        let from = |host: u8, datagram: &[u8]| {
            frames::udp(Station::worker(host.into()), SWITCH, (4000, SWITCHML_PORT), datagram)
        };
        let frame = |header: Header| {
            let value_type = header.block.operation.value_type;
            let len = value_type.wire_len(value_type.count_within(128));
            from(header.rank, &header.wrap(&[1; 128][..len]))
        };

        let mut header = Header { key, ..Header::default() };
        for (value_type, op) in ValueType::ALL.into_iter().flat_map(|it| Op::ALL.map(|op| (it, op)))
        {
            header.block.operation = Operation::allreduce(value_type, op, 1000);
            if header.block.operation.is_defined() {
                // Each core owns one of these slots, so that one slot's frames are handed off.
                for slot in [0, 4] {
                    self.expect(Added, &frame(Header { slot, ..header }));
                    self.expect(Completed, &frame(Header { slot, rank: 1, ..header }));
                }
                header.round += 1;
            }
        }
        header.block.operation = Operation::allreduce(ValueType::F32, Op::Sum, 1000);
        let of = |pattern, header: Header| {
            let operation = Operation { pattern, ..header.block.operation };
            Header { block: Block { operation, ..header.block }, ..header }
        };
        let scatter = of(Pattern::ReduceScatter(2), header);
        self.expect(Added, &frame(scatter));
        self.expect(Completed, &frame(Header { rank: 1, is_owner: true, ..scatter }));
        header.round += 1;
        let request = Header { kind: Kind::Request, ..of(Pattern::AllGather(2), header) };
        self.expect(Probed, &from(0, &request.wrap(&[0; 4])));

        let other_call = Block { call: 1, ..header.block };
        for (verdict, header) in [
            (Added, header),
            (Repeated, header),
            (Resent, Header { round: header.round - 1, ..header }),
            (LateDuplicate, Header { round: 0, ..header }),
            (CallMismatch, Header { rank: 1, block: other_call, ..header }),
            (Queried, Header { kind: Kind::Query, ..header }),
            (Probed, Header { kind: Kind::Probe, ..header }),
            (BadHeader, Header { slot: 8, ..header }),
            (UnknownJob, Header { key: job_key(0, 8), ..header }),
        ] {
            self.expect(verdict, &frame(header));
        }
        self.expect(BadChecksum, &from(0, &header.wrap(&[1; 128])[..100]));
        // The rank's address changes, as it may behind NAT.
        self.expect(Queried, &from(1, &Header { kind: Kind::Query, ..header }.wrap(&[0])));
    }

    fn roce_traffic(&self) {
        let member = |rank| MemberSpec {
            queue_pairs: vec![Some(QueuePairSpec { qpn: 7, psn: 0 }); CORES],
            ..MemberSpec::udp(Station::worker(rank).ip)
        };
        let mut job = JobSpec::roce(2, PayloadSize::MIN, 1, CORES, false);
        job.filters_late = true;
        self.dataplane.apply(&Change::whole_job(&job, &[member(0), member(1)])).unwrap();
        let write_at = |psn, opcode, rank: u32, queue: u32| {
            let (qpn, reth) = (0x80_0000 | rank << 16 | queue, Some((0, 2 * queue, 128)));
            let write = Write { opcode, qpn, psn, reth, values: vec![1; 32], ..Write::default() };
            frames::roce(Station::worker(rank as usize), SWITCH, 0xc000, &write.to_bytes())
        };
        let write = |opcode, rank, queue| write_at(0, opcode, rank, queue);
        for queue in 0..CORES as u32 {
            let [first, second] = [0, 1].map(|rank| write(Write::ONLY, rank, queue));
            self.expect(Added, &first);
            self.expect(Completed, &frames::with_tos(&second, 0, 0b11));
            self.expect(LateDuplicate, &first);
            self.expect(Resent, &write_at(1, Write::ONLY, 0, queue));
        }
        let is_cnp =
            |datagram: Datagram| datagram.ports.1 == ROCE_PORT && datagram.payload[0] == 0x81;
        wait_until("a CNP for the marked packet", || {
            let mut replies =
                std::iter::from_fn(|| self.cable.worker.receive_within(Duration::ZERO));
            replies.any(|frame| Datagram::parse(&frame).is_some_and(is_cnp))
        });
        self.expect(CongestionNotification, &frames::cnp(WORKER, SWITCH, 0xc000, 0x80_0000));

        let mut damaged = write(Write::ONLY, 0, 0);
        damaged[100] ^= 1;
        self.expect(BadIcrc, &damaged);
        self.expect(UnsupportedOpcode, &write(0x0a, 0, 0));
        self.expect(UnknownQueuePair, &write(Write::ONLY, 0, 9));
        self.expect(ToConnectionManager, &Mad::new(1, Req::default()).to_frame(&TO_SWITCH, 1, 0));
        assert!(self.dataplane.punted().pop(Duration::ZERO).is_some());
    }

    /// Port 1 is a memory port with `far` at its other end, and port 2 is the host port.
    fn other_traffic(&self, far: &memory::FarEnd) {
        let echo = Icmpv4Type::EchoRequest(IcmpEchoHeader { id: 1, seq: 1 });
        let ping = Icmpv4Header::with_checksum(echo, &[]).to_bytes();
        let datagram = |from, to| frames::udp(from, to, (9, 9), &[0; 32]);
        let other = Station::numbered(100);
        self.expect(ArpAnswered, &frames::arp_request(WORKER, SWITCH_IP));
        self.expect(PingAnswered, &frames::ipv4(WORKER, SWITCH, IpNumber::ICMP, &ping));
        self.expect(UnknownService, &datagram(WORKER, SWITCH));
        self.expect(WrongMac, &datagram(WORKER, Station { mac: other.mac, ..SWITCH }));
        self.expect(Flooded, &frames::arp_request(WORKER, other.ip));
        self.expect_after(Forwarded, || assert!(far.send(0, &datagram(other, WORKER))));
        self.expect(Forwarded, &datagram(WORKER, other));
        self.expect_after(Flooded, || {
            let socket = UdpSocket::bind("198.19.0.1:0").unwrap();
            socket.set_broadcast(true).unwrap();
            socket.send_to(b"from the host", "198.19.0.255:9").unwrap();
        });
    }
}

fn open(backend: Backend) -> Port {
    let options = options(backend, CORES);
    let filter = if backend == Backend::Udp { options.filter.clone() } else { Filter::Everything };
    swml_io::open(&PortOptions { filter, ..options }).unwrap()
}

fn no_core_touches_the_heap(backend: Backend) {
    require_root!();
    let cable = Cable::new(1500, CORES);
    let Port { lanes, mut device, .. } = open(backend);
    let (second, far) = memory::open("memory0", 1500, CORES, 64).unwrap();
    let host =
        tap::open("host0", MacAddr::from_u64(2), [198, 19, 0, 1].into(), 24, 1500, CORES).unwrap();
    // The `udp` back end sees nothing but SwitchML, and is always the only port.
    let is_raw = backend != Backend::Udp;
    let dataplane =
        start_on(if is_raw { vec![lanes, second.lanes, host.lanes] } else { vec![lanes] });
    let rig = Rig { calls_at_start: heap_calls(&dataplane), cable, dataplane };
    let dataplane = &rig.dataplane;
    let all_traffic = || {
        if is_raw {
            rig.roce_traffic();
            rig.other_traffic(&far);
        }
        rig.native_traffic();
        rig.udp_traffic();
    };
    all_traffic();

    // The profiler's observer and a capture are given too little room, so that both overflow.
    for core in 0..CORES {
        let recorders = (Some(Observer::new(64, 1)), Some(Capture::new(64, 1 << 16)));
        dataplane.run_on(core, recorders, |(observer, capture), core| {
            mem::swap(&mut core.pipeline.observer, observer);
            core.swap_capture(capture);
        });
    }
    all_traffic();
    for core in 0..CORES {
        let (observer, capture) =
            dataplane.run_on(core, (None, None), |(observer, capture), core| {
                *observer = core.pipeline.observer.take();
                core.swap_capture(capture);
            });
        assert!(observer.unwrap().lost > 0 && capture.unwrap().lost > 0);
    }

    // The daemon swaps lanes like this when it opens a port again, which DPDK cannot do.
    if backend != Backend::Dpdk {
        dataplane.replace_lanes(0, [(); CORES].map(|()| PortLane::closed()));
        drop(device);
        let port = open(backend);
        dataplane.replace_lanes(0, port.lanes.into_iter().map(port_lane));
        device = port.device;
        all_traffic();
    }

    dataplane.run_on_each((), |(), core| core.set_loss(Loss { ingress: 1.0, ..Loss::default() }));
    rig.expect(SimulatedLoss, &request(0, 0, 0, 1));
    assert!(dataplane.run_on_each(0, |sum, core| *sum += core.counters.handed_in) > 0);
    drop((rig, device));
}

#[test]
fn af_xdp() {
    no_core_touches_the_heap(Backend::AfXdp);
}

#[test]
fn af_packet() {
    no_core_touches_the_heap(Backend::AfPacket);
}

#[test]
fn udp() {
    no_core_touches_the_heap(Backend::Udp);
}

#[cfg(feature = "dpdk")]
#[test]
fn dpdk() {
    crate::dpdk::in_own_process(|| no_core_touches_the_heap(Backend::Dpdk));
}
