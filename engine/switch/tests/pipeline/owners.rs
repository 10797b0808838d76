//! Blocks with an owner: who gets values, who a receipt, and that a forged address gets nothing long.

use swml_switch::Verdict;
use swml_wire::native::{Header, Kind, Operation, Pattern};

use crate::{
    native::{Reply, SUM, asking, at, data, pair, rig, send, send_from},
    rig::Rig,
};

/// Rank 1 owns the block.
fn packet(pattern: Pattern, rank: u8, round: u64) -> Header {
    let is_owner = rank == 1;
    let kind = if pattern.sends_values(is_owner) { Kind::Data } else { Kind::Request };
    Header { kind, is_owner, ..asking(Operation { pattern, ..SUM }, data(rank, round)) }
}

fn scatter(rank: u8) -> Header {
    packet(Pattern::ReduceScatter(2), rank, 0)
}

fn gather(rank: u8, round: u64) -> Header {
    packet(Pattern::AllGather(2), rank, round)
}

/// The host, kind and body of each reply.
fn brief((verdict, replies): (Verdict, Vec<Reply>)) -> (Verdict, Vec<(u8, Kind, Vec<u8>)>) {
    let host = |to| (0..9).find(|&host| at(host) == to).unwrap();
    (verdict, replies.into_iter().map(|(to, header, body)| (host(to), header.kind, body)).collect())
}

fn ticket_of(rig: &mut Rig, host: u8) -> Vec<u8> {
    let (verdict, mut replies) = brief(send_from(rig, at(host), &gather(0, 0).wrap(&[0; 4])));
    assert_eq!(
        (verdict, replies.len(), replies[0].0, replies[0].1),
        (Verdict::Probed, 1, host, Kind::Ticket)
    );
    replies.remove(0).2
}

#[test]
fn only_the_owner_gets_a_reduce_scatters_values_however_often_it_asks() {
    let rig = &mut rig();
    let (result, receipt) = ((1, Kind::Result, pair(3)), (0, Kind::Receipt, vec![]));
    assert_eq!(send(rig, scatter(1), &pair(1)).0, Verdict::Added);
    let both = vec![result.clone(), receipt.clone()];
    assert_eq!(brief(send(rig, scatter(0), &pair(2))), (Verdict::Completed, both));
    assert_eq!(brief(send(rig, scatter(0), &pair(2))), (Verdict::Resent, vec![receipt]));
    assert_eq!(brief(send(rig, scatter(1), &pair(1))), (Verdict::Resent, vec![result]));
}

#[test]
fn a_request_with_its_ticket_gets_the_owners_values() {
    let rig = &mut rig();
    let (ticket, result) = (ticket_of(rig, 0), (0, Kind::Result, pair(7)));
    assert_eq!(send(rig, gather(1, 0), &pair(7)), (Verdict::Added, vec![]));
    let both = vec![result.clone(), (1, Kind::Receipt, vec![])];
    assert_eq!(brief(send(rig, gather(0, 0), &ticket)), (Verdict::Completed, both));
    assert_eq!(brief(send(rig, gather(0, 0), &ticket)), (Verdict::Resent, vec![result]));
}

#[test]
fn an_address_that_has_not_shown_its_own_ticket_gets_no_values() {
    let rig = &mut rig();
    let ticket = ticket_of(rig, 0);
    assert_eq!(send(rig, gather(0, 0), &ticket).0, Verdict::Added);
    // A query turns the rank's replies to another address, as a change of NAT would.
    send_from(rig, at(5), &Header { kind: Kind::Query, ..data(0, 0) }.wrap(&[0]));
    let only_receipt = vec![(1, Kind::Receipt, vec![])];
    assert_eq!(brief(send(rig, gather(1, 0), &pair(7))), (Verdict::Completed, only_receipt));
    assert_eq!(send_from(rig, at(5), &gather(0, 0).wrap(&ticket)).0, Verdict::Probed);

    let request = gather(0, 0).wrap(&ticket_of(rig, 5));
    assert_eq!(brief(send_from(rig, at(5), &request)).1, [(5, Kind::Result, pair(7))]);
}

#[test]
fn a_block_with_two_owners_or_none_never_completes() {
    for is_owner in [true, false] {
        let rig = &mut rig();
        let verdicts =
            [0, 1].map(|rank| send(rig, Header { is_owner, ..scatter(rank) }, &pair(1)).0);
        assert_eq!(verdicts, [Verdict::Added, Verdict::BadHeader]);
    }
    let rig = &mut rig();
    for header in [
        Header { is_owner: false, ..gather(1, 0) },
        Header { is_owner: true, ..data(0, 0) },
        Header { is_final: true, ..scatter(0) },
    ] {
        assert_eq!(send(rig, header, &pair(1)), (Verdict::BadHeader, vec![]));
    }
}
