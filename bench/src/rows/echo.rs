//! The daemon against an echo that neither copies nor reads, on the same back end.

use std::{
    net::{Ipv4Addr, SocketAddrV4},
    sync::{
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc,
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use nix::sys::socket::{setsockopt, sockopt};
use swml_io::{Backend, Filter, Port, PortOptions};
use swml_tests::{Daemon, Loopback, Veth, wait_until};

use super::{ROUTE, Testbed, millis, on_cpu};
use crate::{
    load::{DataPath, Frames, Generator, Job, Measurement, Peer, Sockets, remote},
    turns::{Comparison, compare},
};

const TURN: Duration = millis(80);
const TURNS: usize = 15;

pub const CONTROLLER: &str = "127.0.0.1:50099";

const EAL: &str = "--no-pci --no-huge";
/// DPDK starts once, so these are the devices of all rows. Only the first to name a socket can
/// listen on it.
const MEMIFS: &str = "--vdev=net_memif2,role=server,socket=echo \
    --vdev=net_memif0,socket=daemon,rsize=11 --vdev=net_memif1,socket=echo,rsize=11 \
    --vdev=net_memif3,socket=native,rsize=11";

impl Testbed {
    /// Starts a daemon that sleeps soon after its turn, and leaves its CPU to the baseline.
    pub fn serve(&self, arguments: &str) -> Daemon {
        Daemon::start(&self.netns, &format!("{arguments} --cores {} --idle-sleep 3", self.cpus[1]))
    }

    pub fn serve_raw(&self, arguments: &str) -> Daemon {
        self.serve(&format!("{arguments} --ip {} --listen {CONTROLLER}", ROUTE.destination_ip))
    }

    /// Creates a veth pair with one end named `far`, and opens the other end with AF_XDP.
    pub fn xdp_veth(&self, far: &str, mtu: usize) -> Result<Port> {
        let near = format!("to-{far}");
        Veth { mtu, ..Veth::default() }.connect((&self.netns, &near), (&self.netns, far));
        Ok(swml_io::open(&self.port(Backend::AfXdp, &near, ""))?)
    }

    /// Starts a daemon on the memif socket `socket`.
    pub fn serve_memif(&self, socket: &str) -> Daemon {
        let eal = format!("{EAL} --vdev=net_memif0,role=server,socket={socket}");
        self.serve_raw(&format!("--backend dpdk --interface net_memif0 --eal '{eal}'"))
    }

    /// Opens a client of [`MEMIFS`], and waits for its server.
    pub fn memif_client(&self, name: &str) -> Result<Port> {
        let mut port = swml_io::open(&self.memif(name))?;
        wait_until("memif to connect", || port.device.status().link == swml_io::LinkState::Up);
        Ok(port)
    }

    fn memif(&self, name: &str) -> PortOptions {
        self.port(Backend::Dpdk, name, &format!("{EAL} --log-level=lib.eal:error {MEMIFS}"))
    }

    fn port(&self, backend: Backend, interface: &str, eal: &str) -> PortOptions {
        PortOptions {
            backend,
            interface: interface.into(),
            filter: Filter::Everything,
            cores: vec![self.cpus[0]],
            ring_size: 4096,
            eal_args: eal.split_whitespace().map(Into::into).collect(),
        }
    }
}

/// The seconds that the daemon's core has spent on frames, and how many those were.
fn work_of(daemon: &Daemon) -> Result<(f64, f64)> {
    let status = daemon.admin("show cores");
    let read = |key| status[0][key].as_f64().with_context(|| format!("no {key}"));
    Ok((read("busy_seconds")?, read("packets")?))
}

/// Lets the other side fall asleep, and then runs `generator`.
fn turn<P: DataPath>(generator: &mut Generator<P>) -> Result<Measurement> {
    thread::sleep(millis(5));
    generator.run(TURN)
}

/// Returns the packets of one turn, for each second that the daemon's core spent on them.
pub fn daemon_turn<P: DataPath>(daemon: &Daemon, generator: &mut Generator<P>) -> Result<f64> {
    let before = work_of(daemon)?;
    turn(generator)?;
    let (seconds, packets) = work_of(daemon)?;
    Ok((packets - before.1) / (seconds - before.0))
}

/// Runs the two generators in turns. `echo` is polled on the daemon's CPU during its own turns, and
/// returns how many packets it sent back.
///
/// No generator on one CPU outruns an echo on another. So each side's rate is its packets over the
/// time that it spent on them, which leaves out the polls that found nothing.
fn against_echo<P: DataPath + Send>(
    testbed: &Testbed,
    daemon: &Daemon,
    mut to_daemon: Generator<P>,
    mut to_echo: Generator<P>,
    mut echo: impl FnMut() -> usize + Send,
) -> Result<Comparison> {
    // Each side keeps its thread, since DPDK gives every new one a cache of buffers for good.
    let is_echoing = &AtomicBool::new(false);
    let ((wake, woken), (report, reported)) = (mpsc::channel(), mpsc::channel());
    let echo_when_woken = move || {
        for () in woken {
            let (mut packets, mut busy, mut now) = (0, Duration::ZERO, Instant::now());
            while is_echoing.load(Relaxed) {
                let count = echo();
                let began = std::mem::replace(&mut now, Instant::now());
                busy += if count > 0 { now - began } else { Duration::ZERO };
                packets += count;
            }
            report.send(packets as f64 / busy.as_secs_f64())?;
        }
        Ok(())
    };
    thread::scope(|scope| {
        scope.spawn(|| on_cpu(testbed.cpus[1], echo_when_woken));
        let echo_turn = move || {
            is_echoing.store(true, Relaxed);
            wake.send(())?;
            let outcome = turn(&mut to_echo);
            is_echoing.store(false, Relaxed);
            outcome.and(Ok(reported.recv()?))
        };
        let daemon_turn = || daemon_turn(daemon, &mut to_daemon);
        on_cpu(testbed.cpus[0], || compare(testbed.turns(TURNS), daemon_turn, echo_turn))
    })
}

fn on_raw_ports(
    testbed: &Testbed,
    daemon: &Daemon,
    name: &'static str,
    ports: &mut [Port; 2],
    mut echo: swml_io::echo::Echo,
) -> Result<Comparison> {
    let job = Job::new(name, 4);
    let to_daemon = remote::on_lane(CONTROLLER, ROUTE.source_ip, ports[0].lanes.remove(0), job)?;
    let to_echo = Generator::new(
        Frames::new(ports[1].lanes.remove(0), &ROUTE, &job),
        Job { peer: Peer::Echo, ..job },
    );
    against_echo(testbed, daemon, to_daemon, to_echo, &mut echo)
}

pub fn af_xdp(testbed: &Testbed) -> Result<Comparison> {
    let mut ports = [testbed.xdp_veth("daemon", 1500)?, testbed.xdp_veth("echo", 1500)?];
    let daemon = testbed.serve_raw("--interface daemon");
    let echo = swml_io::echo::open(&testbed.port(Backend::AfXdp, "echo", ""))?;
    on_raw_ports(testbed, &daemon, "af-xdp", &mut ports, echo)
}

pub fn memif(testbed: &Testbed) -> Result<Comparison> {
    let daemon = testbed.serve_memif("daemon");
    let echo = swml_io::echo::open(&testbed.memif("net_memif2"))?;
    let mut ports = [testbed.memif_client("net_memif0")?, testbed.memif_client("net_memif1")?];
    on_raw_ports(testbed, &daemon, "dpdk", &mut ports, echo)
}

pub fn udp(testbed: &Testbed) -> Result<Comparison> {
    let loopback = Loopback::claim();
    let daemon = testbed.serve(&loopback.arguments());
    let (job, ip) = (Job::new("udp", 4), Ipv4Addr::LOCALHOST);
    let to_daemon = remote::on_sockets(&loopback.controller_address().to_string(), ip, job)?;

    // The echo makes the cheapest calls there are. Its socket cuts each write up as the read was
    // merged.
    let socket = Sockets::bind_one(ip)?;
    setsockopt(&socket, sockopt::UdpGsoSegment, &(job.format.datagram_len() as i32))?;
    let to_echo = Sockets::bind(ip, &job)?;
    to_echo.connect(SocketAddrV4::new(ip, socket.local_addr()?.port()))?;
    let mut message = vec![0; 1 << 16];
    let echo = || {
        let Ok((len, sender)) = socket.recv_from(&mut message) else { return 0 };
        socket.send_to(&message[..len], sender).map_or(0, |len| len / job.format.datagram_len())
    };
    against_echo(
        testbed,
        &daemon,
        to_daemon,
        Generator::new(to_echo, Job { peer: Peer::Echo, ..job }),
        echo,
    )
}
