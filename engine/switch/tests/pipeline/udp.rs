//! What the cores of a UDP job must agree on.

use swml_switch::{JobSpec, Verdict};
use swml_wire::switchml::Header;

use crate::rig::{Rig, SIZE, UdpPacket, bytes};

pub fn packet(rank: u8, header: Header, value: i32) -> UdpPacket {
    let values = bytes(&vec![value; SIZE.elements() << header.size_code]);
    UdpPacket { rank, port: 4000, header, values }
}

#[test]
fn a_job_without_a_size_takes_that_of_its_first_packet_on_every_core() {
    let mut rig = Rig::udp(2, &JobSpec::udp(1, None, false));
    let mut send = |size_code, slot| {
        rig.send_udp(&packet(0, Header { size_code, slot, ..Header::default() }, 1)).0
    };
    assert_eq!(send(3, 0), Verdict::Completed);
    assert_eq!(send(1, 1), Verdict::WrongSize);
    assert_eq!(send(3, 1), Verdict::Completed);
}
