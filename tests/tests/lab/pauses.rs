//! Readers, ranks and jobs that do nothing for longer than a timeout.

use std::{net::UdpSocket, thread, time::Duration};

use nix::sys::signal::Signal;
use swml_proto::keepalive;
use swml_tests::{
    Lan, Loopback, Process, TIMEOUT, frames::SWITCHML_PORT, require_root, wait_until,
};
use swml_worker::{Options, Worker};

#[test]
fn a_trace_outlasts_a_pause_of_its_reader() {
    let subnet = Loopback::claim();
    let daemon = subnet.serve("--idle-sleep 1");
    let mut trace = Process::spawn(daemon.admin_command("trace 400"));
    trace.wait_for_log("Tracing");
    trace.signal(Signal::SIGSTOP);
    let socket = UdpSocket::bind((subnet.worker(0).ip, 0)).unwrap();
    let send = |count| {
        let to = (subnet.switch_ip(), SWITCHML_PORT);
        (0..count).for_each(|_| _ = socket.send_to(&[0; 4000], to).unwrap());
    };
    // These overfill the socket, and then the reader stays away for longer than a request may take.
    (0..20).for_each(|_| {
        send(10);
        thread::sleep(Duration::from_millis(10));
    });
    thread::sleep(Duration::from_secs(22));
    trace.signal(Signal::SIGCONT);
    wait_until("the trace to end", || {
        send(50);
        !trace.is_running()
    });
    assert_eq!(trace.wait().success().lines().count(), 400);
}

#[test]
fn a_rank_that_is_stopped_for_longer_than_keepalive_or_joining_allow_stays() {
    require_root!();
    let lan = Lan::new(2);
    let _daemon = lan.serve("--idle-sleep 0");
    let jobs = ["udp", "roce"].map(|transport| {
        let job = format!("--job {transport} --transport {transport} --iterations 3 --delay 500");
        let start = |rank: usize| {
            Process::spawn(lan.workers[rank].swml(&format!(
                "allreduce --controller {} --rank {rank} --workers 2 --elements 1000 {job} \
                 --timeout 12 --call-timeout 1800",
                lan.controller_address()
            )))
        };
        let ranks = [0, 1].map(start);
        wait_until("rank 1 to join", || ranks[1].stdout().contains("in flight"));
        ranks[1].signal(Signal::SIGSTOP);
        ranks
    });
    thread::sleep(keepalive::TIMEOUT + Duration::from_secs(2));
    jobs.iter().for_each(|[_, stopped]| stopped.signal(Signal::SIGCONT));
    jobs.into_iter().flatten().for_each(|mut rank| drop(rank.wait().success()));
}

#[test]
fn a_job_whose_calls_ended_long_ago_does_not_wait_for_its_daemon_to_leave() {
    require_root!();
    let lan = Lan::new(3);
    let mut daemon = lan.serve_on(2);
    let rank = |rank: usize| {
        lan.workers[rank].enter();
        let mut options = Options::new("198.18.0.3", rank, 2);
        (options.job, options.timeout) = (Some("idle".into()), 100 * TIMEOUT);
        let (mut worker, mut values) = (Worker::join(&options).unwrap(), [1]);
        worker.allreduce(&mut values).unwrap();
        assert_eq!(values, [2]);
        worker
    };
    let workers = thread::scope(|scope| {
        [0, 1].map(|it| scope.spawn(move || rank(it))).map(|it| it.join().unwrap())
    });
    thread::sleep(Duration::from_secs(22));
    daemon.stop(Signal::SIGKILL);
    let leaving = thread::spawn(|| drop(workers));
    wait_until("the ranks to leave", || leaving.is_finished());
}
