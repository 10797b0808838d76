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
use swml_io::{Backend, Filter, Port, PortOptions};
use swml_tests::{Daemon, Loopback, Veth, wait_until};

use super::{Lab, ROUTE, millis, on_cpu};
use crate::{
    load::{Frames, Generator, Job, Link, Peer, Sockets, remote},
    turns::{Comparison, Spread, compare},
};

const TURN: Duration = millis(80);
const TURNS: usize = 15;
/// A generator that waits less than this is the slower side.
const OUTRUNS_ABOVE: f64 = 0.1;

pub const CONTROLLER: &str = "127.0.0.1:50099";

impl Lab {
    /// It sleeps soon after its turn, and leaves its CPU to the baseline.
    pub fn serve(&self, arguments: &str) -> Daemon {
        Daemon::start(&self.netns, &format!("{arguments} --cores {} --idle-sleep 3", self.cpus[1]))
    }

    pub fn serve_raw(&self, arguments: &str) -> Daemon {
        self.serve(&format!("{arguments} --ip {} --listen {CONTROLLER}", ROUTE.destination_ip))
    }

    /// Lays a cable to the interface `far`, and opens its near end with AF_XDP.
    pub fn xdp_cable(&self, far: &str) -> Result<Port> {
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

fn against_echo<L: Link + Send>(
    lab: &Lab,
    mut to_daemon: Generator<L>,
    mut to_echo: Generator<L>,
    mut echo: impl FnMut() + Send,
) -> Result<Comparison> {
    let (mut idle_with_daemon, mut idle_with_echo) = (Vec::new(), Vec::new());
    let turn = |generator: &mut Generator<L>, idle: &mut Vec<f64>| {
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
        scope.spawn(|| on_cpu(lab.cpus[1], echo_when_woken));
        let wake = wake;
        let echo_turn = || {
            is_echoing.store(true, Relaxed);
            wake.send(())?;
            let rate = turn(&mut to_echo, &mut idle_with_echo);
            is_echoing.store(false, Relaxed);
            rate
        };
        let daemon_turn = || turn(&mut to_daemon, &mut idle_with_daemon);
        on_cpu(lab.cpus[0], || compare(lab.turns(TURNS), daemon_turn, echo_turn))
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
    lab: &Lab,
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
    against_echo(lab, to_daemon, to_echo, &mut echo)
}

pub fn af_xdp(lab: &Lab) -> Result<Comparison> {
    let mut ports = [lab.xdp_cable("daemon")?, lab.xdp_cable("echo")?];
    let _daemon = lab.serve_raw("--interface daemon");
    on_raw_ports(
        lab,
        "af-xdp",
        &mut ports,
        swml_io::echo::open(&lab.port(Backend::AfXdp, "echo", ""))?,
    )
}

pub fn memif(lab: &Lab) -> Result<Comparison> {
    const EAL: &str = "--no-pci --no-huge";
    let _daemon = lab.serve_raw(&format!(
        "--backend dpdk --interface net_memif0 --eal '{EAL} --vdev=net_memif0,role=server,socket=daemon'"
    ));
    // Only the first device to name a socket can listen on it.
    let eal = format!(
        "{EAL} --log-level=lib.eal:error --vdev=net_memif2,role=server,socket=echo \
         --vdev=net_memif0,socket=daemon,rsize=11 --vdev=net_memif1,socket=echo,rsize=11"
    );
    let port = |name| lab.port(Backend::Dpdk, name, &eal);
    let echo = swml_io::echo::open(&port("net_memif2"))?;
    let mut ports = [swml_io::open(&port("net_memif0"))?, swml_io::open(&port("net_memif1"))?];
    for port in &mut ports {
        wait_until("memif to connect", || port.device.status().link == swml_io::LinkState::Up);
    }
    on_raw_ports(lab, "dpdk", &mut ports, echo)
}

pub fn udp(lab: &Lab) -> Result<Comparison> {
    let loopback = Loopback::claim();
    let _daemon = lab.serve(&loopback.arguments());
    let (job, ip) = (Job::new("udp", 4), Ipv4Addr::LOCALHOST);
    let to_daemon = remote::on_sockets(&loopback.controller_address().to_string(), ip, job)?;

    let socket = Sockets::bind_one(ip, 0, job.size)?;
    let to_echo = Sockets::bind(ip, &job)?;
    to_echo.connect(SocketAddrV4::new(ip, socket.local_addr()?.port()))?;
    let mut train = vec![0; 1 << 16];
    let echo = || {
        if let Ok((len, sender)) = socket.recv_from(&mut train) {
            socket.send_to(&train[..len], sender).ok();
        }
    };
    against_echo(lab, to_daemon, Generator::new(to_echo, Job { peer: Peer::Echo, ..job }), echo)
}
