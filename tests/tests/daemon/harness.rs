//! The harness against the kernel and the captures, since every other test trusts it.

use swml_tests::{
    Lan, Peer, Station, capture_path,
    frames::{self, Datagram},
    require_root,
};

#[test]
fn the_builders_make_the_recorded_replies() {
    for name in ["udp-int32-256B-2w.pcap", "roce-float32-1024B-2w.pcap"] {
        let mut replies = frames::read_pcap(capture_path(name));
        replies.retain(|frame| frame[11] == Station::SWITCH.mac[5]);
        assert!(replies.len() >= 64);
        for reply in replies {
            Datagram::from_switch(&reply);
        }
    }
}

#[test]
fn a_peer_talks_to_the_kernel_across_a_lan_and_keeps_tags() {
    require_root!();
    let lan = Lan::new(1);
    let (worker, switch) = (Station::worker(0), Station::SWITCH);
    let near = Peer::open(&lan.workers[0], "eth0");
    near.send(&frames::arp_request(worker, switch.ip));
    assert_eq!(near.receive(), frames::arp_reply(switch, worker));

    let far = Peer::open(&lan.switch, "eth0");
    let tagged = frames::udp(Station { vlan: Some(0x6005), ..worker }, switch, (1, 2), &[3; 40]);
    near.send(&tagged);
    assert_eq!(far.receive(), tagged);
}
