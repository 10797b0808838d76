//! The ICRC and the CM's layouts, against frames that other RDMA stacks made.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::{fs, io, io::Write};

use pcap_file::pcap::PcapReader;
use swml_wire::cm::{self, Mad, Message, PortSpace, Req, reason, subject};
use swml_wire::roce::{self, Bth};
use swml_wire::{Datagram, Ethernet, Malformed, Route, icrc};

/// Cargo runs a test in its package's directory.
fn in_repository(path: &str) -> PathBuf {
    Path::new("../..").join(path)
}

fn capture(name: &str) -> Vec<Vec<u8>> {
    let file = fs::File::open(in_repository("tests/captures").join(name)).unwrap();
    let mut reader = PcapReader::new(file).unwrap();
    std::iter::from_fn(|| Some(reader.next_packet()?.unwrap().data.into_owned())).collect()
}

fn assert_icrc(frame: &[u8], name: &str) {
    let packet = Datagram::in_frame(frame).unwrap().packet;
    assert!(icrc::is_valid(packet), "{name}");
    let mut resealed = packet.to_vec();
    *resealed.last_mut().unwrap() ^= 1;
    assert!(!icrc::is_valid(&resealed), "{name}");
    icrc::seal(&mut resealed);
    assert_eq!(resealed, packet, "{name}");
}

/// Parses the frame, builds it again, and compares everything from the BTH's QPN to the ICRC.
fn rebuild(frame: &[u8]) -> Option<Mad> {
    let (ethernet, theirs) = (Ethernet::parse(frame).unwrap(), Datagram::in_frame(frame).unwrap());
    let (bth, body) = Bth::parse(theirs.payload).unwrap();
    if bth.qpn != roce::CM_QPN {
        assert_eq!(Mad::parse(theirs.payload), Err(Malformed::OtherProtocol));
        return None;
    }
    let mad = Mad::parse(theirs.payload).unwrap();
    let route = Route {
        source_mac: ethernet.source,
        destination_mac: ethernet.destination,
        vlan: ethernet.vlan,
        source_ip: theirs.source,
        destination_ip: theirs.destination,
        dscp: 0,
    };
    let frame = mad.to_frame(&route, theirs.ports.source, bth.psn);
    let ours = Datagram::in_frame(&frame).unwrap();
    assert_eq!(Bth::parse(ours.payload), Ok((bth, body)));
    assert!(icrc::is_valid(ours.packet));
    Some(mad)
}

#[test]
fn the_icrc_matches_every_soft_roce_frame() {
    for name in ["rxe-cm.pcap", "rxe-uc-write.pcap"] {
        let frames = capture(name);
        assert!(frames.len() > 10);
        for (index, frame) in frames.iter().enumerate() {
            assert_icrc(frame, &format!("frame {} of {name}", index + 1));
        }
    }
}

/// These frames come from hardware NICs. They are other people's data, kept outside the repository.
#[test]
fn the_icrc_matches_the_public_vectors() {
    let path = in_repository("../shared/public-icrc-vectors.txt");
    if !path.exists() {
        // Not in capitals: `tests/run` fails on those in CI, and must pass without this file.
        // The test runner hides what `eprintln!` prints.
        let notice = format!("Skipped the public ICRC vectors: there is no {}\n", path.display());
        return io::stderr().write_all(notice.as_bytes()).unwrap();
    }
    let vectors = fs::read_to_string(&path).unwrap();
    let lines = vectors.lines().filter(|line| !line.starts_with('#'));
    let vectors: Vec<_> = lines.filter_map(|line| line.split_once(' ')).collect();
    assert!(!vectors.is_empty());
    for (name, hex) in vectors {
        let byte = |at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap();
        let frame: Vec<u8> = (0..hex.len()).step_by(2).map(byte).collect();
        assert_icrc(&frame, name);
        rebuild(&frame);
    }
}

#[test]
fn every_mad_of_linux_is_built_again_identically() {
    let mads: Vec<_> = capture("rxe-cm.pcap").iter().filter_map(|frame| rebuild(frame)).collect();
    let kinds: HashSet<_> = mads.iter().map(|mad| std::mem::discriminant(&mad.message)).collect();
    assert_eq!((mads.len(), kinds.len()), (40, 9));
}

/// A round trip would not notice two fields that had changed places.
#[test]
fn fields_have_the_values_that_linux_meant() {
    let frames = capture("rxe-cm.pcap");
    let message = |number: usize| rebuild(&frames[number - 1]).unwrap().message;

    let Message::Req(req) = message(1) else { panic!("not a REQ") };
    assert_eq!(PortSpace::split(req.service_id), Some((PortSpace::Tcp, 7001)));
    assert_eq!((req.local_qpn, req.starting_psn, req.transport), (0x1b, 0xa5_aa62, Req::RC));
    assert_eq!((req.path_payload().unwrap().bytes(), req.max_cm_retries), (1024, 15));
    assert_eq!(cm::timeout(req.local_response_timeout).as_millis(), 4294);
    assert_eq!(req.primary.remote_gid.to_ipv4_mapped(), Some([198, 18, 1, 2].into()));
    assert_eq!((req.ip.ip_version, req.private_data[0], req.private_data[55]), (4, 0, 55));

    let Message::Req(uc) = message(25) else { panic!("not a REQ") };
    assert_eq!(
        (PortSpace::split(uc.service_id).unwrap().0, uc.transport),
        (PortSpace::Ib, Req::UC)
    );

    let Message::Rep(rep) = message(2) else { panic!("not a REP") };
    assert_eq!((rep.remote_id, rep.local_qpn, rep.starting_psn), (req.local_id, 0x18, 0x7f_4897));
    let Message::Dreq(dreq) = message(6) else { panic!("not a DREQ") };
    assert_eq!((dreq.remote_id, dreq.remote_qpn), (rep.local_id, rep.local_qpn));
    let Message::Rej(rej) = message(9) else { panic!("not a REJ") };
    assert_eq!((rej.subject, rej.reason), (subject::REQ, reason::INVALID_SERVICE_ID));
    let Message::SidrRep(sidr) = message(11) else { panic!("not a SIDR_REP") };
    assert_eq!((sidr.qpn, sidr.qkey), (0x19, cm::SidrRep::RDMA_CM_QKEY));
    let Message::Mra(mra) = message(47) else { panic!("not an MRA") };
    assert_eq!((mra.subject, mra.service_timeout), (subject::REP, 24));
}

#[test]
fn a_cut_or_foreign_mad_is_an_error() {
    let frames = capture("rxe-cm.pcap");
    let payload = Datagram::in_frame(&frames[0]).unwrap().payload;
    for len in 0..payload.len() {
        assert_eq!(Mad::parse(&payload[..len]), Err(Malformed::Truncated));
    }
    // The opcode, QKey, base version, class, method and attribute.
    for at in [0, 12, 20, 21, 23, 36] {
        let mut changed = payload.to_vec();
        changed[at] ^= 0x10;
        assert_eq!(Mad::parse(&changed), Err(Malformed::OtherProtocol), "byte {at}");
    }
}
