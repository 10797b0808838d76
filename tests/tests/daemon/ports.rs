//! A cable for each worker, with the daemon as the Ethernet switch between them.

use std::time::Duration;

use swml_tests::{
    Controller, Daemon, Netns, Peer, Station, Veth,
    frames::{self, Datagram},
    wait_until,
};

use crate::{
    rig::{Backend, QUIET},
    traffic::{Round, UdpJob},
};

test_on!(kernel:
    workers_ping_each_other_and_the_switch,
    workers_register_and_sum_over_their_own_cables,
    frames_are_flooded_until_learned_and_again_once_aged,
    a_configured_mac_is_never_flooded_or_moved,
    a_dead_port_does_not_hold_up_the_others,
);

const SWITCH: Station = Station::SWITCH;
/// Reserved for experiments, so the kernel ignores it.
const ETHER_TYPE: u16 = 0x88b5;

struct Star {
    daemon: Daemon,
    host: Netns,
    workers: [Netns; 3],
    peers: [Peer; 3],
}

impl Star {
    fn new(backend: Backend, arguments: &str) -> Self {
        let (host, workers) = (Netns::private(), [(); 3].map(|()| Netns::private()));
        for (index, worker) in workers.iter().enumerate() {
            Veth::default().connect((&host, &format!("port{index}")), (worker, "eth0"));
        }
        let backend = backend.flag();
        let daemon = Daemon::start(
            &host,
            &format!(
                "--interface port0 --interface port1 --interface port2 {backend} \
                 --ip {} --mac {} --idle-sleep 1 {arguments}",
                SWITCH.ip,
                SWITCH.mac_text()
            ),
        );
        let peers = workers.each_ref().map(|worker| Peer::open(worker, "eth0"));
        Self { daemon, host, workers, peers }
    }

    fn assign_addresses(&self) {
        for (rank, worker) in self.workers.iter().enumerate() {
            worker.assign("eth0", Station::worker(rank));
        }
    }

    /// Sends a frame into `port`, and returns the ports that it came out of, unchanged.
    fn deliveries(&self, port: usize, from: Station, to: Station) -> Vec<usize> {
        let frame = frames::ethernet(from, to, ETHER_TYPE, &[7; 100]);
        // A broadcast behind it marks the end on every other port.
        let marker =
            frames::ethernet(from, Station { mac: [0xff; 6], ..to }, ETHER_TYPE, &[8; 100]);
        self.peers[port].send(&frame);
        self.peers[port].send(&marker);
        let copies = |index: usize| {
            let arrivals = std::iter::repeat_with(move || self.peers[index].receive());
            let copies = arrivals.take_while(|next| *next != marker).filter(|next| *next == frame);
            vec![index; copies.count()]
        };
        let ports = (0..3).filter(|&index| index != port).flat_map(copies).collect();
        assert_eq!(self.peers[port].receive_within(Duration::ZERO), None, "a frame came back");
        ports
    }

    #[track_caller]
    fn complete(&self, job: &UdpJob, round: Round) {
        for (peer, request) in self.peers.iter().zip(job.requests(round)) {
            peer.send(&request);
        }
        for (peer, reply) in self.peers.iter().zip(job.replies(round)) {
            let mut arrivals = std::iter::repeat_with(|| peer.receive());
            assert_eq!(arrivals.find(|frame| Datagram::parse(frame).is_some()), Some(reply));
        }
    }
}

fn workers_ping_each_other_and_the_switch(backend: Backend) {
    let star = Star::new(backend, "");
    star.assign_addresses();
    for (rank, worker) in star.workers.iter().enumerate() {
        for target in [Station::worker((rank + 1) % 3), SWITCH] {
            let report = worker.sh(&format!("ping -c 2 -i 0.05 -s 1472 -w 60 {}", target.ip));
            assert!(!report.contains("DUP"), "{report}");
        }
    }
}

fn workers_register_and_sum_over_their_own_cables(backend: Backend) {
    let star = Star::new(backend, "");
    star.assign_addresses();
    let job = UdpJob::new(SWITCH, (0..3).map(Station::worker).collect(), 1024);
    for (rank, worker) in star.workers.iter().enumerate() {
        let controller = Controller::connect(worker, (SWITCH.ip, 50099).into());
        let response =
            controller.udp_session(job.workers[rank].udp_session(rank, 3, 1024)).unwrap();
        assert_eq!(Station::from_numbers(response.mac, response.ipv4), SWITCH);
    }
    (0..3).for_each(|turn| star.complete(&job, Round::nth(0, turn)));
}

fn frames_are_flooded_until_learned_and_again_once_aged(backend: Backend) {
    let [a, b, c] = [0, 1, 2].map(Station::worker);
    let star = Star::new(backend, "");
    assert_eq!(star.deliveries(0, a, b), [1, 2]);
    assert_eq!(star.deliveries(1, b, a), [0]);
    assert_eq!(star.deliveries(0, a, b), [1]);
    // A station behind the same port, then one that moves.
    assert_eq!(star.deliveries(0, c, a), [0; 0]);
    assert_eq!(star.deliveries(2, c, a), [0]);
    assert_eq!(star.deliveries(1, b, c), [2]);
    let tagged = Station { vlan: Some(0x2005), ..a };
    assert_eq!(star.deliveries(0, tagged, Station::numbered(77)), [1, 2]);

    let star = Star::new(backend, "--mac-ageing 1");
    star.deliveries(1, b, a);
    wait_until("the address to age", || star.deliveries(0, a, b) == [1, 2]);
}

fn a_configured_mac_is_never_flooded_or_moved(backend: Backend) {
    let [a, b] = [0, 1].map(Station::worker);
    let star = Star::new(backend, &format!("--static-mac {}=port2", b.mac_text()));
    assert_eq!(star.deliveries(0, a, b), [2]);
    star.deliveries(1, b, a);
    assert_eq!(star.deliveries(0, a, b), [2]);

    star.daemon.wait_for_log("02:00:00:00:00:02 is configured on port2 but heard on port1");
    let forwarding = || star.daemon.try_admin("show forwarding").success();
    assert!(forwarding().contains("configured, but heard on port1"), "{}", forwarding());
    star.deliveries(2, b, a);
    assert!(!forwarding().contains("heard on"), "{}", forwarding());
}

fn a_dead_port_does_not_hold_up_the_others(backend: Backend) {
    let mut star = Star::new(backend, "--ring-size 256");
    let job = UdpJob::new(SWITCH, (0..2).map(Station::worker).collect(), 256);
    let job = job.register(&star.daemon.controller());
    let flooded = frames::ethernet(job.workers[0], Station::numbered(77), ETHER_TYPE, &[0; 100]);
    for (turn, fault) in (0..).zip(["ip link set port2 down", "ip link delete port2"]) {
        star.host.sh(fault);
        // More than the dead port's ring holds.
        for _ in 0..600 {
            star.peers[0].send(&flooded);
            while star.peers[1].receive() != flooded {}
        }
        star.complete(&job, Round::nth(0, turn));
    }
    std::thread::sleep(QUIET);
    assert!(star.daemon.is_running());
}
