//! Values that the rank in the share's own process lends, and how long a slot reads them in place.

#![allow(unsafe_code)]

use swml_switch::{JobSpec, Layout, MemberSpec, Verdict};
use swml_wire::{
    Transport, UdpPorts,
    native::{Block, HEADER_LEN, Header, Kind, Op, Operation, Pattern, Ticket, ValueType},
};

use crate::{
    native::{JOB, data, key},
    outbox::Outbox,
    rig::{Rig, ip, template},
};

const OWN: u8 = 0;
/// This is long enough to be summed in one pass.
const COUNT: usize = 100;

fn rig(workers: u8) -> Rig {
    let mut rig = Rig::udp(1, &JobSpec::udp(1, None, false));
    let members = Vec::from_iter((0..workers).map(|rank| MemberSpec::udp(ip(rank))));
    let layout = Layout { payload: 4 * COUNT, slots: 2 };
    rig.add_named_job(JOB, &JobSpec::native(workers, key(JOB), layout), &members);
    rig
}

fn header(op: Op, rank: u8, round: u64) -> Header {
    let operation = Operation::allreduce(ValueType::F32, op, COUNT as u64);
    Header { block: Block { call: 0, index: 0, operation }, ..data(rank, round) }
}

fn values(value: f32) -> Vec<u8> {
    value.to_le_bytes().repeat(COUNT)
}

fn send(rig: &mut Rig, header: Header, body: &[u8]) -> (Verdict, Vec<Vec<u8>>) {
    let ports = UdpPorts { source: 4000, destination: 0xbee0 };
    rig.send(&template(header.rank, Transport::Udp).wrap(ports, &header.wrap(body)))
}

/// The caller must keep `values` for as long as the slot may read them.
unsafe fn lend(rig: &mut Rig, header: Header, values: &[u8]) -> Verdict {
    // SAFETY: as above.
    unsafe { rig.0[0].lend_own(1, &header, values, &mut Outbox::default()) }
}

fn result(rig: &Rig) -> &[u8] {
    &rig.0[0].native_result(JOB, 1).unwrap()[HEADER_LEN..]
}

#[test]
fn they_count_once_wherever_they_come_and_whenever_they_are_recalled() {
    // A maximum takes the pass that checks first.
    for (op, expected) in [(Op::Sum, 11.0), (Op::Max, 8.0)] {
        for (place, recall_after) in (0..3).flat_map(|place| (0..3).map(move |at| (place, at))) {
            let (rig, mut own, mut others) = (&mut rig(3), values(8.0), 1..);
            for step in 0..3 {
                if step == place {
                    // SAFETY: `own` changes only after a recall.
                    unsafe { lend(rig, header(op, OWN, 0), &own) };
                } else {
                    let rank = others.next().unwrap();
                    send(rig, header(op, rank, 0), &values(rank.into()));
                }
                if step == recall_after && step >= place {
                    rig.0[0].recall_own(JOB);
                    own.fill(0x7e);
                }
            }
            assert!(result(rig) == values(expected), "{op:?} in {place}, after {recall_after}");
        }
    }
}

#[test]
fn a_slot_forgets_them_with_their_round() {
    let (rig, first, second) = (&mut rig(2), values(1.0), values(20.0));
    // SAFETY: the values never change.
    assert_eq!(unsafe { lend(rig, header(Op::Sum, OWN, 0), &first) }, Verdict::Added);
    // SAFETY: as above.
    assert_eq!(unsafe { lend(rig, header(Op::Sum, OWN, 0), &second) }, Verdict::Repeated);
    send(rig, header(Op::Sum, 1, 0), &values(2.0));
    assert!(result(rig) == values(3.0));

    // A new epoch gives the next round up.
    // SAFETY: as above.
    unsafe { lend(rig, header(Op::Sum, OWN, 1), &first) };
    let mut copied = second.clone();
    rig.0[0].serve_own(1, &header(Op::Sum, OWN, 5), &copied, &mut Outbox::default());
    copied.fill(0x7e);
    send(rig, header(Op::Sum, 1, 5), &values(2.0));
    assert!(result(rig) == values(22.0));
}

#[test]
fn an_all_gather_passes_them_on_though_an_empty_request_came_first() {
    let (rig, own) = (&mut rig(3), values(5.0));
    let gather = |kind, rank| {
        let mut header = Header { kind, is_owner: rank == OWN, ..header(Op::Sum, rank, 0) };
        header.block.operation.pattern = Pattern::AllGather(3);
        header
    };
    let ask = |rig: &mut Rig, rank| {
        let refusal = send(rig, gather(Kind::Request, rank), &[0; 4]).1.remove(0);
        let ticket: &Ticket = refusal.last_chunk().unwrap();
        send(rig, gather(Kind::Request, rank), ticket).0
    };
    assert_eq!(ask(rig, 1), Verdict::Added);
    // SAFETY: the values never change.
    assert_eq!(unsafe { lend(rig, gather(Kind::Data, OWN), &own) }, Verdict::Added);
    assert_eq!(ask(rig, 2), Verdict::Completed);
    assert!(result(rig) == own);
}
