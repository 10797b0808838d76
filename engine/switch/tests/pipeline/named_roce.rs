//! Named RoCE jobs, which only their partition keys tell apart, and their probes.

use swml_switch::{JobId, JobSpec, Layout, MemberSpec, QueuePairSpec, Verdict, job_partition};
use swml_wire::{
    Datagram, Transport, UdpPorts, icrc,
    native::{Header, Kind},
    roce::{self, Bth, DEFAULT_PARTITION, Immediate, Reth, SwitchQpn, Write},
};

use crate::{
    native::{JOB, key},
    rig::{Rig, SIZE, bytes, ip, template},
};

const PORTS: UdpPorts = UdpPorts { source: 0xc000, destination: roce::PORT };

/// A stock job and two named ones, each of two ranks. All of them are on host 0.
fn rig() -> Rig {
    let queue_pairs = vec![Some(QueuePairSpec { qpn: 7, psn: 0 })];
    let members = vec![MemberSpec { queue_pairs, ..MemberSpec::udp(ip(0)) }; 2];
    let mut spec = JobSpec::roce(2, SIZE, 1, 1, true);
    let mut rig = Rig::new(2, &spec, &members);
    for job in [JOB, JOB + 1] {
        (spec.key, spec.partition) = (Some(key(job)), partition(job));
        rig.add_named_job(job, &spec, &members);
    }
    rig
}

fn partition(job: JobId) -> u16 {
    job_partition(job, 1)
}

/// A message of one packet, whose values are its partition key.
fn message(partition: u16, rank: u8, round: u8) -> Vec<u8> {
    let reth = Some(Reth { rkey: Reth::pool_key(0, round % 2), ..Reth::default() });
    let write = Write { reth, is_last: true, immediate: Some(Immediate::default()) };
    let mut payload = vec![0; write.payload_len(SIZE.bytes())];
    let values = write.write(SwitchQpn { rank, queue: 0 }.number(), round.into(), &mut payload);
    values.copy_from_slice(&bytes(&[partition.into(); SIZE.elements()]));
    Bth::set_partition(&mut payload, partition);
    let mut frame = template(0, Transport::Roce).wrap(PORTS, &payload);
    icrc::seal(&mut frame[14..]);
    frame
}

fn in_send(datagram: &[u8]) -> Vec<u8> {
    let mut template = template(0, Transport::Roce);
    let mut frame = vec![0; template.frame_len(roce::send::OVERHEAD + datagram.len())];
    roce::send::write(&mut template, PORTS, 0, &mut frame, |body| body.copy_from_slice(datagram));
    frame
}

#[test]
fn jobs_on_one_address_and_source_port_each_get_their_own_sums() {
    let mut rig = rig();
    let partitions = [partition(JOB), DEFAULT_PARTITION, partition(JOB + 1)];
    for (round, rank) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
        for partition in partitions {
            let (_, replies) = rig.send(&message(partition, rank, round));
            assert_eq!(replies.len(), 2 * usize::from(rank));
            for reply in replies {
                let datagram = Datagram::in_frame(&reply).unwrap();
                let (bth, body) = Bth::parse(datagram.payload).unwrap();
                assert!(icrc::is_valid(datagram.packet) && bth.partition == partition);
                let sums = bytes(&[2 * i32::from(partition); SIZE.elements()]);
                assert_eq!(Write::parse(bth.opcode, body).unwrap().1, sums);
            }
        }
    }
}

#[test]
fn a_known_flow_does_not_let_an_earlier_jobs_partition_key_in() {
    let mut rig = rig();
    assert_eq!(rig.send(&message(partition(JOB), 0, 0)).0, Verdict::Added);
    assert_eq!(rig.send(&message(job_partition(JOB, 0), 1, 0)), (Verdict::WrongPartition, vec![]));
}

#[test]
fn a_probe_in_a_send_is_echoed_in_one_of_the_same_length() {
    let mut rig = rig();
    let mut forming = JobSpec::native(2, key(JOB), Layout::default());
    forming.transport = Transport::Roce;
    rig.add_named_job(JOB, &forming, &[MemberSpec::udp(ip(0))]);
    for job in [JOB, JOB + 1] {
        let probe = Header { kind: Kind::Probe, key: key(job), round: 3, ..Header::default() };
        let request = in_send(&probe.wrap(&[7; 1000]));
        let (verdict, replies) = rig.send(&request);
        assert_eq!((verdict, replies.len(), replies[0].len()), (Verdict::Probed, 1, request.len()));
        let datagram = Datagram::in_frame(&replies[0]).unwrap();
        assert!(icrc::is_valid(datagram.packet) && datagram.ports.destination == roce::PORT);
        let (bth, body) = Bth::parse(datagram.payload).unwrap();
        assert_eq!(bth.qpn, roce::send::ECHO_QPN);
        assert_eq!(body, Header { kind: Kind::Echo, ..probe }.wrap(&[7; 1000]));
    }
}

#[test]
fn a_roce_job_takes_no_native_packet_but_its_own_probes() {
    let mut rig = rig();
    let data = Header { key: key(JOB), ..Header::default() };
    let stranger = Header { kind: Kind::Probe, key: key(JOB + 2), ..data };
    assert_eq!(rig.send(&in_send(&stranger.wrap(&[]))), (Verdict::UnknownJob, vec![]));
    for datagram in [data.wrap(&[]), Header { kind: Kind::Query, ..data }.wrap(&[0; 4])] {
        assert_eq!(rig.send(&in_send(&datagram)), (Verdict::BadHeader, vec![]));
        let ports = UdpPorts { source: 4000, destination: 0xbee0 };
        let frame = template(9, Transport::Udp).wrap(ports, &datagram);
        assert_eq!(rig.send(&frame), (Verdict::BadHeader, vec![]));
    }
    assert_eq!(rig.send(&message(partition(JOB), 0, 0)).0, Verdict::Added);
}
