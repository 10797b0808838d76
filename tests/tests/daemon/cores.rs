//! Two poll cores on four queues, with each worker on a queue of its own.

use nix::{
    sched::{CpuSet, sched_getaffinity},
    unistd::Pid,
};
use swml_tests::{Veth, skip};

use crate::{
    rig::{Backend, Plan, Rig},
    traffic::{Message, RoceJob, Round, Shape, UdpJob},
};

test_on!(sums_are_exact_under_any_steering: af_xdp AfXdp, af_packet AfPacket, udp Udp);
test_on!(kernel: replies_leave_in_psn_order, one_core_reads_every_queue);

const QUEUES: usize = 4;

fn rig_with_cores(backend: Backend, count: usize) -> Option<Rig> {
    let allowed = sched_getaffinity(Pid::this()).unwrap();
    let cpus = (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu).unwrap());
    let cpus: Vec<_> = cpus.take(count).map(|cpu| cpu.to_string()).collect();
    if cpus.len() < count {
        skip(&format!("{count} CPUs"));
        return None;
    }
    let arguments = format!("--cores {} --stripe 4", cpus.join(","));
    let veth = Veth { queues: QUEUES, mtu: 1500 };
    let rig = Plan { veth, ..Plan::new(backend, &arguments) }.build();
    assert_eq!(rig.daemon.controller().describe().unwrap().cores as usize, count);
    Some(rig)
}

/// Fills each queue with one rank's frames while the daemon is stopped, so that its cores race.
fn send_on_separate_queues(
    rig: &Rig,
    shift: usize,
    mut frames_of: impl FnMut(usize) -> Vec<Vec<u8>>,
) {
    rig.while_paused(|| {
        for rank in 0..QUEUES {
            // Transmit packet steering: every CPU sends on this queue and no other.
            rig.far().sh(&format!(
                "cd /sys/class/net/eth0/queues
                for map in tx-*/xps_cpus; do echo 0 >$map; done
                grep Cpus_allowed: /proc/self/status | cut -f 2 >tx-{}/xps_cpus",
                (rank + shift) % QUEUES
            ));
            rig.send_all(&frames_of(rank));
        }
    });
    if rig.backend == Backend::AfXdp {
        let counters = rig.host.sh("ethtool -S eth0 | grep 'rx_queue_._xdp_redirect'");
        assert_eq!(counters.lines().filter(|line| !line.ends_with(" 0")).count(), QUEUES);
    }
}

fn sum_udp_windows(rig: &Rig) {
    let job = UdpJob::start(rig, QUEUES, 256);
    for turn in 0..4 {
        let rounds = || (0..256).map(|slot| Round::nth(slot, turn));
        let window = |rank| rounds().map(|round| job.request(rank, round)).collect();
        send_on_separate_queues(rig, turn as usize, window);
        rig.expect(&rounds().flat_map(|round| job.replies(round)).collect::<Vec<_>>());
    }
    rig.expect_silence();
}

fn sums_are_exact_under_any_steering(backend: Backend) {
    if let Some(rig) = rig_with_cores(backend, 2) {
        sum_udp_windows(&rig);
    }
}

fn one_core_reads_every_queue(backend: Backend) {
    sum_udp_windows(&rig_with_cores(backend, 1).unwrap());
}

fn replies_leave_in_psn_order(backend: Backend) {
    let Some(rig) = rig_with_cores(backend, 2) else { return };
    // A message spans several stripes.
    let mut job =
        RoceJob::start(&rig, QUEUES, Shape { packets: 16, queues: 16, ..Shape::default() });
    for turn in 0..4 {
        let messages = || (0..16).map(|queue| Message { queue, turn });
        let window = |rank| messages().flat_map(|message| job.request(rank, message)).collect();
        send_on_separate_queues(&rig, turn.into(), window);
        rig.expect(&messages().flat_map(|message| job.replies(message)).collect::<Vec<_>>());
    }
    rig.expect_silence();
}
