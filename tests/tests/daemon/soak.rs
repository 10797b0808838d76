//! Launch after launch of real workers on two jobs, with 1% loss, junk frames and workers killed.

use std::{
    env, thread,
    time::{Duration, Instant},
};

use fastrand::Rng;
use nix::sys::signal::Signal;
use swml_tests::{
    Daemon, Lan, Peer, Process, Station,
    frames::{self, Block, SWITCHML_PORT},
    require_root, wait_until,
};

/// The number of hosts in each of the two jobs.
const HOSTS: usize = 3;
const PORTS: [u16; 2] = [50099, 50100];
const ALLOWED_GROWTH_KIB: u64 = 4 << 10;

fn setting(name: &str) -> Option<u64> {
    env::var(name).ok().map(|text| text.parse().expect(name))
}

/// Starts every rank of one launch, with settings chosen at random.
fn start_launch(lan: &Lan, job: usize, iterations: usize, random: &mut Rng) -> Vec<Process> {
    let workers = random.usize(2..=HOSTS);
    let arguments = format!(
        "allreduce --controller {}:{} --workers {workers} --iterations {iterations} --json \
         --elements {},{} --type {} --transport {} --payload {} --window {} {}",
        Station::SWITCH.ip,
        PORTS[job],
        random.usize(1..300),
        random.usize(1..20_000),
        ["i32", "f32"][random.usize(..2)],
        ["udp", "roce"][random.usize(..2)],
        128 << random.u8(..4),
        1 << random.u8(3..9),
        ["", "--tofino-format"][random.usize(..2)],
    );
    let hosts = lan.workers[job * HOSTS..][..workers].iter().enumerate();
    let start = |(rank, host): (usize, &swml_tests::Netns)| {
        Process::spawn(host.swml(&format!("{arguments} --rank {rank}")))
    };
    hosts.map(start).collect()
}

/// Kills ranks one by one, in set-up or in their calls. None may have seen a wrong sum by then.
fn kill_launch(mut ranks: Vec<Process>, random: &mut Rng) {
    random.shuffle(&mut ranks);
    for (killed, mut rank) in ranks.into_iter().enumerate() {
        thread::sleep(Duration::from_millis(random.u64(..200)));
        if rank.is_running() {
            rank.stop(Signal::SIGKILL);
        } else {
            assert!(killed > 0, "a rank ended by itself");
            rank.wait().failure(&["has left the job"]);
        }
    }
}

/// Sends well-formed packets from an unknown host, cut ones from a worker's address, and noise.
fn send_junk(peer: &Peer, random: &mut Rng) {
    let stranger = Station::worker(2 * HOSTS);
    for _ in 0..50 {
        let block = Block { slot: random.u16(..16), values: vec![1; 64], ..Block::default() };
        let frame =
            |from| frames::udp(from, Station::SWITCH, (4000, SWITCHML_PORT), &block.to_bytes());
        let spoofed = Station { mac: stranger.mac, ..Station::worker(random.usize(..2 * HOSTS)) };
        let noise: Vec<u8> = (0..random.usize(12..1000)).map(|_| random.u8(..)).collect();
        peer.send(&frame(stranger));
        peer.send(&frame(spoofed)[..random.usize(14..300)]);
        peer.send(&frames::roce(spoofed, Station::SWITCH, 1, &noise));
    }
}

/// Resident KiB once there is no job, and no more than `descriptors` are open.
fn at_rest(daemon: &Daemon, descriptors: usize) -> u64 {
    daemon.try_admin("reset").success();
    wait_until("descriptors to be closed", || daemon.open_descriptors() <= descriptors);
    daemon.resident_kib()
}

#[test]
fn no_wrong_sum_and_no_growth() {
    require_root!();
    let length = Duration::from_secs(setting("SWML_SOAK_SECONDS").unwrap_or(20));
    let seed = setting("SWML_SOAK_SEED").unwrap_or_else(|| fastrand::u64(..));
    println!("SWML_SOAK_SEED={seed}");
    let mut random = Rng::with_seed(seed);

    let lan = Lan::new(2 * HOSTS + 1);
    let listen = PORTS.map(|port| format!("--listen 0.0.0.0:{port}")).join(" ");
    let daemon = lan.serve(&format!("{listen} --idle-sleep 1"));
    daemon.try_admin(&format!("set loss --ingress 0.01 --egress 0.01 --seed {seed}")).success();
    let descriptors = daemon.open_descriptors();
    let peer = Peer::open(&lan.workers[2 * HOSTS], "eth0");

    let (start, mut rounds, mut early_kib) = (Instant::now(), 0, None);
    while rounds < 6 || start.elapsed() < length {
        let victim = random.usize(..2);
        let to_kill = start_launch(&lan, victim, 1_000_000, &mut random);
        let mut ranks = start_launch(&lan, 1 - victim, 5, &mut random);
        send_junk(&peer, &mut random);
        kill_launch(to_kill, &mut random);
        ranks.extend(start_launch(&lan, victim, 5, &mut random));
        wait_until("the launches to end", || {
            send_junk(&peer, &mut random);
            !ranks.iter_mut().any(Process::is_running)
        });
        for rank in &mut ranks {
            assert_eq!(rank.wait().json()["verified"], true);
        }
        rounds += 1;
        if early_kib.is_none() && rounds >= 3 && start.elapsed() > length / 5 {
            early_kib = Some(at_rest(&daemon, descriptors));
        }
        // This leaves the machine to other tests for half of the time.
        thread::sleep(Duration::from_millis(500));
    }

    let (early_kib, late_kib) = (early_kib.unwrap(), at_rest(&daemon, descriptors));
    println!("{rounds} rounds of 3 launches; resident KiB went from {early_kib} to {late_kib}");
    assert!(late_kib < early_kib + ALLOWED_GROWTH_KIB);
}
