//! The daemon against an echo that neither copies nor reads, on the same back end.

use std::{
    net::{Ipv4Addr, SocketAddrV4},
    sync::{
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc,
    },
    thread,
    time::Duration,
};

use anyhow::Result;
use nix::sys::socket::{setsockopt, sockopt};
use swml_io::{Backend, Filter, Port, PortOptions};
use swml_tests::{Daemon, Loopback, Veth, wait_until};

use super::{ROUTE, Testbed, millis, on_cpu};
use crate::{
    load::{DataPath, Frames, Generator, Job, Peer, Sockets, remote},
    turns::{Comparison, Spread, compare},
};

const TURN: Duration = millis(80);
const TURNS: usize = 15;
/// A generator that waits less than this is the slower side.
const OUTRUNS_ABOVE: f64 = 0.1;

pub const CONTROLLER: &str = "127.0.0.1:50099";

impl Testbed {
    /// Starts a daemon that sleeps soon after its turn, and leaves its CPU to the baseline.
    pub fn serve(&self, arguments: &str) -> Daemon {
        Daemon::start(&self.netns, &format!("{arguments} --cores {} --idle-sleep 3", self.cpus[1]))
    }

    pub fn serve_raw(&self, arguments: &str) -> Daemon {
        self.serve(&format!("{arguments} --ip {} --listen {CONTROLLER}", ROUTE.destination_ip))
    }

    /// Creates a veth pair with one end named `far`, and opens the other end with AF_XDP.
    pub fn xdp_veth(&self, far: &str) -> Result<Port> {
        let near = format!("to-{far}");
        Veth::default().connect((&self.netns, &near), (&self.netns, far));
        Ok(swml_io::open(&self.port(Backend::AfXdp, &near, ""))?)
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

/// Runs the two generators in turns. `echo` is polled on the daemon's CPU during its own turns.
fn against_echo<P: DataPath + Send>(
    testbed: &Testbed,
    mut to_daemon: Generator<P>,
    mut to_echo: Generator<P>,
    mut echo: impl FnMut() + Send,
) -> Result<Comparison> {
    let (mut idle_with_daemon, mut idle_with_echo) = (Vec::new(), Vec::new());
    let turn = |generator: &mut Generator<P>, idle: &mut Vec<f64>| {
        thread::sleep(millis(5));
        let measured = generator.run(TURN)?;
        idle.push(measured.generator_idle);
        Ok(measured.mpps * 1e6)
    };
    // Each side keeps its thread, since DPDK gives every new one a cache of buffers for good.
    let (is_echoing, (wake, woken)) = (&AtomicBool::new(false), mpsc::channel());
    let echo_when_woken = move || {
        for () in woken {
            while is_echoing.load(Relaxed) {
                echo();
            }
        }
        Ok(())
    };
    let comparison = thread::scope(|scope| {
        scope.spawn(|| on_cpu(testbed.cpus[1], echo_when_woken));
        let wake = wake;
        let echo_turn = || {
            is_echoing.store(true, Relaxed);
            wake.send(())?;
            let rate = turn(&mut to_echo, &mut idle_with_echo);
            is_echoing.store(false, Relaxed);
            rate
        };
        let daemon_turn = || turn(&mut to_daemon, &mut idle_with_daemon);
        on_cpu(testbed.cpus[0], || compare(testbed.turns(TURNS), daemon_turn, echo_turn))
    })?;

    let describe = |peer: &str, idle: Vec<f64>| {
        let idle = Spread::of(idle).median;
        let verb = if idle > OUTRUNS_ABOVE { "outruns" } else { "cannot outrun" };
        format!("{verb} the {peer} (idle {:.0}%)", idle * 100.0)
    };
    let note = format!(
        "the generator {} and {}",
        describe("daemon", idle_with_daemon),
        describe("echo", idle_with_echo)
    );
    Ok(Comparison { note: Some(note), ..comparison })
}

fn on_raw_ports(
    testbed: &Testbed,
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
    against_echo(testbed, to_daemon, to_echo, &mut echo)
}

pub fn af_xdp(testbed: &Testbed) -> Result<Comparison> {
    let mut ports = [testbed.xdp_veth("daemon")?, testbed.xdp_veth("echo")?];
    let _daemon = testbed.serve_raw("--interface daemon");
    let echo = swml_io::echo::open(&testbed.port(Backend::AfXdp, "echo", ""))?;
    on_raw_ports(testbed, "af-xdp", &mut ports, echo)
}

pub fn memif(testbed: &Testbed) -> Result<Comparison> {
    const EAL: &str = "--no-pci --no-huge";
    let _daemon = testbed.serve_raw(&format!(
        "--backend dpdk --interface net_memif0 --eal '{EAL} --vdev=net_memif0,role=server,socket=daemon'"
    ));
    // Only the first device to name a socket can listen on it.
    let eal = format!(
        "{EAL} --log-level=lib.eal:error --vdev=net_memif2,role=server,socket=echo \
         --vdev=net_memif0,socket=daemon,rsize=11 --vdev=net_memif1,socket=echo,rsize=11"
    );
    let port = |name| testbed.port(Backend::Dpdk, name, &eal);
    let echo = swml_io::echo::open(&port("net_memif2"))?;
    let mut ports = [swml_io::open(&port("net_memif0"))?, swml_io::open(&port("net_memif1"))?];
    for port in &mut ports {
        wait_until("memif to connect", || port.device.status().link == swml_io::LinkState::Up);
    }
    on_raw_ports(testbed, "dpdk", &mut ports, echo)
}

pub fn udp(testbed: &Testbed) -> Result<Comparison> {
    let loopback = Loopback::claim();
    let _daemon = testbed.serve(&loopback.arguments());
    let (job, ip) = (Job::new("udp", 4), Ipv4Addr::LOCALHOST);
    let to_daemon = remote::on_sockets(&loopback.controller_address().to_string(), ip, job)?;

    // The echo makes the cheapest calls there are. Its socket cuts each write up as the read was
    // merged.
    let socket = Sockets::bind_one(ip)?;
    setsockopt(&socket, sockopt::UdpGsoSegment, &(job.datagram_len() as i32))?;
    let to_echo = Sockets::bind(ip, &job)?;
    to_echo.connect(SocketAddrV4::new(ip, socket.local_addr()?.port()))?;
    let mut message = vec![0; 1 << 16];
    let echo = || {
        if let Ok((len, sender)) = socket.recv_from(&mut message) {
            socket.send_to(&message[..len], sender).ok();
        }
    };
    against_echo(testbed, to_daemon, Generator::new(to_echo, Job { peer: Peer::Echo, ..job }), echo)
}
