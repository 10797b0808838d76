//! A port that has stopped sending starts again by itself, and says so while it cannot.

use std::{thread, time::Duration};

use swml_tests::{Daemon, Lan, Netns, Peer, Station, Veth, frames, wait_for, wait_until};

use crate::{
    admin::{assert_says, await_drops, show, telemetry::get},
    rig::Backend,
    traffic::{Round, UdpJob},
};

test_on!(kernel:
    a_port_sends_again_after_flaps_under_load,
    a_port_that_withholds_completions_is_unhealthy_until_it_sends_again,
    a_port_that_refuses_every_frame_is_unhealthy_until_it_sends_again,
);

const METRICS: &str = "127.0.0.1:9464";

fn health(host: &Netns) -> (String, String) {
    get(host, METRICS.parse().unwrap(), "GET /healthz")
}

/// Sends `frame` until `expected` comes out at `far`.
fn repeat_until_it_passes(near: &Peer, frame: &[u8], far: &Peer, expected: &[u8]) {
    wait_until("the port to send again", || {
        near.send(frame);
        std::iter::from_fn(|| far.receive_within(Duration::from_millis(5)))
            .any(|got| got == expected)
    });
}

/// A switch, its host, and the far ends of its ports `in` and `out`.
fn two_ports(backend: Backend) -> (Daemon, Netns, [Netns; 2]) {
    let (host, ends) = (Netns::private(), [(); 2].map(|()| Netns::private()));
    Veth::default().connect((&host, "in"), (&ends[0], "eth0"));
    Veth::default().connect((&host, "out"), (&ends[1], "eth0"));
    let arguments = format!(
        "--interface in --interface out --ip 198.18.0.254 {} --metrics {METRICS} --idle-sleep 1",
        backend.flag()
    );
    (Daemon::start(&host, &arguments), host, ends)
}

/// A frame that the switch only forwards.
fn passing(byte: u8) -> Vec<u8> {
    frames::ethernet(Station::worker(0), Station::worker(1), 0x88b5, &[byte; 1000])
}

fn a_port_sends_again_after_flaps_under_load(backend: Backend) {
    let (daemon, host, ends) = two_ports(backend);
    let [near, far] = ends.each_ref().map(|end| Peer::open(end, "eth0"));
    for flap in 1..=4 {
        // The port runs out of buffers before the daemon learns that its link is down.
        thread::scope(|scope| {
            let down = scope.spawn(|| host.sh("ip link set out down"));
            let frame = passing(0);
            (0..1_000_000).take_while(|_| !down.is_finished()).for_each(|_| near.send(&frame));
            (0..5000).for_each(|_| near.send(&frame));
        });
        wait_until("the log to name the flap", || {
            daemon.log().matches("link down").count() == flap
        });
        host.sh("ip link set out up");
        repeat_until_it_passes(&near, &passing(flap as u8), &far, &passing(flap as u8));
    }
    assert!(!daemon.log().contains("resetting"), "it needed a reset");
}

fn a_port_that_withholds_completions_is_unhealthy_until_it_sends_again(backend: Backend) {
    let lan = Lan::new(1);
    let daemon = lan.serve(&format!("{} --metrics {METRICS} --idle-sleep 1", backend.flag()));
    let job = UdpJob::new(Station::SWITCH, vec![Station::worker(0)], 1024);
    let (job, worker) = (job.register(&daemon.controller()), Peer::open(&lan.workers[0], "eth0"));
    // On veth a frame completes when it leaves the last queue, and this one barely drains.
    lan.fabric.sh("tc qdisc add dev worker0 root tbf rate 8bit burst 1600 limit 100000000");
    let request = job.request(0, Round::default());
    let complaint = wait_for("the health check to fail", || {
        (0..500).for_each(|_| worker.send(&request));
        Some(health(&lan.switch)).filter(|(status, _)| status == "503")
    });
    assert_says(&complaint.1, &["port eth0 has stopped sending"]);
    assert_eq!(show(&daemon, "ports")[0]["fault"], complaint.1.trim());
    daemon.wait_for_log("resetting port eth0");
    await_drops(&daemon, "tx_blocked");

    lan.fabric.sh("tc qdisc delete dev worker0 root");
    let next = Round::nth(0, 1);
    repeat_until_it_passes(&worker, &job.request(0, next), &worker, &job.reply(0, next));
    wait_until("the health check to pass", || health(&lan.switch).0 == "200");
}

fn a_port_that_refuses_every_frame_is_unhealthy_until_it_sends_again(backend: Backend) {
    let (_daemon, host, ends) = two_ports(backend);
    let [near, far] = ends.each_ref().map(|end| Peer::open(end, "eth0"));
    // A veth refuses a frame that is too long for its peer.
    ends[1].sh("ip link set eth0 mtu 500");
    let complaint = wait_for("the health check to fail", || {
        near.send(&passing(1));
        Some(health(&host)).filter(|(status, _)| status == "503")
    });
    assert_says(&complaint.1, &["port out has stopped sending", "refuses every frame", "MTU"]);

    ends[1].sh("ip link set eth0 mtu 1500");
    repeat_until_it_passes(&near, &passing(2), &far, &passing(2));
    wait_until("the health check to pass", || health(&host).0 == "200");
}
