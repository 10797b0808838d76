//! Hosts with several ways to the switch, or with a router on the way.

use std::{net::Ipv4Addr, slice};

use swml_tests::{Lan, Netns, Peer, Veth, frames::Datagram, require_root};
use swml_worker::Transport;

use super::{check_sums, join};
use crate::rig::QUIET;

fn allreduce(lan: &Lan, host: &Netns, arguments: &str) -> swml_tests::Finished {
    let job = format!("--controller {} --rank 0 --workers 1", lan.controller_address());
    swml_tests::Process::run(host.swml(&format!("allreduce {job} --elements 1000 {arguments}")))
}

fn saw_requests(peer: &Peer) -> bool {
    std::iter::from_fn(|| peer.receive_within(QUIET)).any(|frame| Datagram::parse(&frame).is_some())
}

#[test]
fn packets_leave_by_the_named_interface_or_the_route_is_named() {
    require_root!();
    let lan = Lan::new(1);
    let host = &lan.workers[0];
    Veth::default().connect((host, "eth1"), (&lan.fabric, "second"));
    lan.fabric.sh("ip link set second master br0");
    host.sh("ip address add 198.18.0.2/24 dev eth1; ip link property add dev eth1 altname enp1s0");
    let _daemon = lan.serve("");
    let [first, second] = ["worker0", "second"].map(|port| Peer::open(&lan.fabric, port));
    let sums_through_eth1 = |arguments| {
        allreduce(&lan, host, arguments).success();
        assert_eq!([&first, &second].map(saw_requests), [false, true], "{arguments}");
    };

    sums_through_eth1("--interface enp1s0 --transport roce");
    let message = allreduce(&lan, host, "--interface enp1s0").failure(&["through eth0, not eth1"]);
    host.sh(message.split('`').nth(1).unwrap());
    sums_through_eth1("--interface enp1s0");

    host.sh("ip route delete 198.18.0.254; ip rule add from 198.18.0.2 table 7
        ip route add 198.18.0.0/24 dev eth1 table 7");
    sums_through_eth1("--interface eth1");
}

#[test]
fn sums_cross_a_router() {
    require_root!();
    let lan = Lan::new(2);
    let (router, far) = (&lan.workers[1], Netns::private());
    Veth::default().connect((&far, "eth0"), (router, "eth1"));
    router.sh("ip address add 198.18.1.254/24 dev eth1; echo 1 >/proc/sys/net/ipv4/ip_forward");
    far.sh("ip address add 198.18.1.1/24 dev eth0; ip route add default via 198.18.1.254");
    lan.switch.sh("ip route add 198.18.1.0/24 via 198.18.0.2");
    let _daemon = lan.serve("--allow 198.18.0.0/15");
    let hosts = [far, lan.workers[0].clone()];
    let own_ip = Some(Ipv4Addr::new(198, 18, 1, 77).into());
    for (transport, ip) in
        [(Transport::Udp, None), (Transport::Roce, None), (Transport::Roce, own_ip)]
    {
        for tofino_format in [false, true] {
            let mut workers = join(&hosts, lan.controller_address(), |options| {
                options.tofino_format = tofino_format;
                (options.transport, options.ip) = (transport, ip.filter(|_| options.rank == 0));
            });
            check_sums(&mut workers, &[3000]);
        }
    }
}

#[test]
fn roce_passes_the_router_by_if_the_switch_is_on_its_link() {
    require_root!();
    let lan = Lan::new(1);
    let _daemon = lan.serve("--ip 198.18.5.254");
    // Nobody has this router's address.
    lan.workers[0].sh("ip route add default via 198.18.0.99");
    let mut workers = join(slice::from_ref(&lan.workers[0]), lan.controller_address(), |options| {
        options.transport = Transport::Roce;
    });
    check_sums(&mut workers, &[3000]);
}

#[test]
fn roce_on_an_interface_that_leads_elsewhere_says_so() {
    require_root!();
    let lan = Lan::new(1);
    let host = &lan.workers[0];
    Veth::default().connect((host, "eth1"), (&lan.fabric, "nowhere"));
    host.sh("ip address add 198.18.1.1/24 dev eth1");
    let _daemon = lan.serve("");
    let run = || allreduce(&lan, host, "--interface eth1 --transport roce");
    run().failure(&["the switch at 198.18.0.254 does not answer ARP on eth1"]);
    host.sh("ip route add default via 198.18.1.254");
    run().failure(&["the router at 198.18.1.254 does not answer ARP on eth1"]);
}
