//! Several jobs side by side, one for each controller port.

use std::time::{Duration, Instant};

use swml_tests::{require_root, wait_until};

use crate::{
    registration::assert_refused,
    rig::{Backend, QUIET, Rig},
    traffic::{Message, RoceJob, Round, Shape, UdpJob},
};

/// On loopback the rig has a controller already, so this makes two jobs there as well.
const SECOND: &str = "--listen {ip}:50100";
/// How long an address stays a job's own after that job was last used.
const ACTIVE: Duration = Duration::from_secs(10);

fn second_job(rig: &Rig, bytes: usize) -> UdpJob {
    UdpJob::new(rig.switch, rig.workers(2..5), bytes).register(&rig.daemon.controller_of_job(1))
}

#[test]
fn replacing_resetting_or_flooding_one_job_changes_no_result_of_another() {
    let rig = Rig::new(Backend::Loopback, SECOND);
    let job = UdpJob::start(&rig, 2, 256);
    let [first, second, third, fourth] = [0, 1, 2, 3].map(|turn| Round::nth(0, turn));
    job.complete_despite(&rig, first, || second_job(&rig, 256).complete(&rig, first));
    job.complete_despite(&rig, second, || second_job(&rig, 1024).complete(&rig, second));
    job.complete_despite(&rig, third, || {
        let other = second_job(&rig, 256);
        for slot in (0..16384).step_by(16) {
            other.complete(&rig, Round::nth(slot, 2));
        }
    });
    job.complete_despite(&rig, fourth, || drop(rig.daemon.try_admin("reset 50100").success()));
    rig.expect_silence();
}

#[test]
fn each_job_has_its_own_barrier() {
    let rig = Rig::new(Backend::Loopback, SECOND);
    let controllers = [0, 1].map(|job| rig.daemon.controller_of_job(job));
    let waiting = controllers.each_ref().map(|controller| controller.barrier(2));
    std::thread::sleep(QUIET);
    for (controller, waiting) in controllers.iter().zip(waiting) {
        assert!(!waiting.is_answered());
        controller.barrier(2).wait().and(waiting.wait()).unwrap();
    }
}

#[test]
fn udp_and_roce_jobs_run_side_by_side() {
    require_root!();
    let rig = Rig::new(Backend::AfXdp, "--listen {ip}:1 --listen {ip}:2 --listen {ip}:3");
    let udp = UdpJob::start(&rig, 2, 256);
    // Both RoCE jobs get the same QPNs from the switch.
    let mut roce = [1, 2].map(|job| {
        let (controller, workers) =
            (rig.daemon.controller_of_job(job), rig.workers(2 * job..2 * job + 2));
        RoceJob::register(&controller, rig.switch, workers, Shape::default())
    });
    for turn in 0..3 {
        let message = Message { queue: 0, turn };
        udp.complete_despite(&rig, Round::nth(0, turn.into()), || {
            rig.send_all(&roce[0].request(0, message));
            roce[1].complete(&rig, message);
            rig.exchange(&roce[0].request(1, message), &roce[0].replies(message));
        });
    }
}

#[test]
fn an_address_can_be_taken_from_an_idle_job_only() {
    let rig = Rig::new(Backend::Loopback, SECOND);
    let job = UdpJob::start(&rig, 2, 256);
    let other_job = rig.daemon.controller_of_job(1);
    let take = || other_job.udp_session(rig.worker(1).udp_session(0, 1, 256));

    // Traffic keeps the address for longer than its registration would.
    let (registered, mut turn) = (Instant::now(), 0);
    while registered.elapsed() < ACTIVE + ACTIVE / 5 {
        job.complete_despite(&rig, Round::nth(0, turn), || {
            assert_refused(take(), &[&rig.worker(1).ip.to_string(), "50099"]);
        });
        turn += 1;
        std::thread::sleep(QUIET);
    }

    wait_until("the idle job to give the address up", || take().is_ok());
    UdpJob::new(rig.switch, rig.workers(1..2), 256).complete(&rig, Round::default());
    rig.expect_silence();
}

#[test]
fn an_idle_job_expires_and_frees_its_memory() {
    let rig = Rig::new(Backend::Loopback, "--job-expiry 3");
    let before = rig.daemon.resident_kib();
    let job = UdpJob::start(&rig, 1, 4096);
    job.complete(&rig, Round::default());
    let small = rig.daemon.resident_kib();
    assert!(small < before + (8 << 10), "one slot took {} KiB", small - before);
    (1..4096).for_each(|slot| job.complete(&rig, Round::nth(slot, 0)));
    assert!(rig.daemon.resident_kib() > small + (15 << 10));

    wait_until("the memory to be freed", || rig.daemon.resident_kib() < small + (4 << 10));
    rig.send(&job.request(0, Round::nth(0, 1)));
    rig.expect_silence();
    UdpJob::start(&rig, 1, 256).complete(&rig, Round::default());
}

#[test]
fn windows_that_may_overflow_the_ring_get_a_warning() {
    require_root!();
    let rig = Rig::new(Backend::AfXdp, "");
    UdpJob::start(&rig, 8, 256);
    assert!(!rig.daemon.log().contains("--ring-size"));
    UdpJob::start(&rig, 32, 256);
    rig.daemon.wait_for_log("--ring-size");
}
