//! Jobs that spread their calls over several daemons, and over shares in their own ranks.

mod addresses;
mod asynchronous;
mod daemons;
mod departures;
mod footprint;
mod hosts;
mod introductions;
mod ipv6;
mod meeting;
mod mismatches;
mod paths;
mod regrouping;
mod results;
mod scale;
mod segments;
mod stalls;
mod threads;
mod views;

use swml_tests::{Daemon, Lan, Netns, Process, TIMEOUT, wait_until};
use swml_worker::{Error, Options, Worker};

use super::in_parallel;

/// The addresses of a [`Lan`]'s switch, and of its first host.
const SWITCH: &str = "198.18.0.254";
const FIRST_HOST: &str = "198.18.0.1";
const ENDLESS: &str = "--elements 20000 --iterations 100000000 --delay 1 --call-timeout 1800";

fn serve(host: &Netns, arguments: &str) -> Daemon {
    Daemon::start(host, &format!("--interface eth0 --backend udp --idle-sleep 0 {arguments}"))
}

/// Without `controllers`, the ranks meet at the first host.
fn options(controllers: &str, rank: usize, workers: usize, embed: bool) -> Options {
    let mut options = Options::new(controllers, rank, workers);
    (options.timeout, options.embed) = (TIMEOUT, embed);
    options.job = Some("default".into());
    options.rendezvous = Some(FIRST_HOST.into());
    options
}

/// `places` has the host of each rank.
fn try_join(
    lan: &Lan,
    places: &[usize],
    controllers: &str,
    embed: bool,
) -> Vec<Result<Worker, Error>> {
    in_parallel(places, |rank, &host| {
        lan.workers[host].enter();
        Worker::join(&options(controllers, rank, places.len(), embed))
    })
}

/// Joins a rank on each of `hosts`. `adjust` changes its options.
fn join_with(hosts: &[Netns], embed: bool, adjust: impl Fn(&mut Options) + Sync) -> Vec<Worker> {
    in_parallel(hosts, |rank, host| {
        let mut options = options("", rank, hosts.len(), embed);
        adjust(&mut options);
        host.enter();
        Worker::join(&options).unwrap()
    })
}

fn join(lan: &Lan, places: &[usize], controllers: &str, embed: bool) -> Vec<Worker> {
    try_join(lan, places, controllers, embed).into_iter().map(Result::unwrap).collect()
}

/// Starts `swml allreduce` for each of `places`.
fn start(lan: &Lan, places: &[usize], arguments: &str) -> Vec<Process> {
    let start = |(rank, &host): (usize, &usize)| {
        Process::spawn(lan.workers[host].swml(&format!(
            "allreduce --rank {rank} --workers {} --timeout 60 {arguments}",
            places.len()
        )))
    };
    places.iter().enumerate().map(start).collect()
}

fn wait_until_joined(ranks: &[Process]) {
    wait_until("all to join", || ranks.iter().all(|rank| rank.stdout().contains("in flight")));
}

/// Values that differ with the rank, the call and the position, and whose sums wrap.
fn input(rank: usize, call: usize, len: usize) -> Vec<i32> {
    (0..len).map(|at| ((rank + 1) * (at + call + 1)).wrapping_mul(0x9e37_79b9) as i32).collect()
}

fn sums(ranks: usize, call: usize, len: usize) -> Vec<i32> {
    input(ranks * (ranks + 1) / 2 - 1, call, len)
}

fn check_sums(workers: &mut [Worker], lengths: &[usize]) {
    let ranks = workers.len();
    in_parallel(workers, |rank, worker| {
        for (call, &len) in lengths.iter().enumerate() {
            let mut values = input(rank, call, len);
            worker.allreduce(&mut values).unwrap();
            assert!(values == sums(ranks, call, len), "rank {rank} has wrong sums of {len}");
        }
    });
}

/// The IP addresses of a worker's shares, sorted.
fn share_ips(worker: &Worker) -> Vec<String> {
    let mut ips: Vec<_> = worker.shares().iter().map(|it| it.address.ip().to_string()).collect();
    ips.sort();
    ips
}
