//! Where the demo runs: the best back end that this user may have, and a daemon on it.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};

use anyhow::{Context, Result, bail};
use nix::unistd::geteuid;
use swml_io::Backend;
use swml_wire::Transport;

use super::{
    daemon::Daemon,
    network::{INTERFACE, Network, SWITCH_IP},
};
use crate::output::remark_line;

/// The back end that the demo falls back on, since it needs no privileges.
pub fn unprivileged(transport: Transport) -> Backend {
    if transport == Transport::Roce { Backend::AfPacket } else { Backend::Udp }
}

/// A ready daemon, which threads started from this one can reach.
pub struct Testbed {
    pub backend: Backend,
    /// Where the daemon runs, in words.
    pub place: &'static str,
    pub controller: SocketAddr,
    pub daemon: Daemon,
}

impl Testbed {
    pub fn start(backend: Option<Backend>, transport: Transport) -> Result<Self> {
        let unprivileged = unprivileged(transport);
        match backend {
            Some(Backend::Udp) if transport == Transport::Roce => {
                bail!("the udp back end cannot carry RoCE: leave out --backend, or use af-packet")
            }
            Some(backend) => Self::with(backend),
            None if !geteuid().is_root() => Self::with(unprivileged),
            None => Self::with(Backend::AfXdp).or_else(|error| {
                remark_line(format_args!(
                    "note: using {}, as af-xdp failed: {error:#}",
                    unprivileged.name()
                ));
                Self::with(unprivileged)
            }),
        }
    }

    fn with(backend: Backend) -> Result<Self> {
        if backend == Backend::Udp {
            return Self::on_loopback();
        }
        let (network, place) = match Network::create() {
            Ok(network) => (network, "on veth, in a private network namespace"),
            Err(error) if backend == Backend::AfXdp => {
                return Err(error.context("af-xdp needs root's capabilities"));
            }
            Err(_) => (Network::create_as_user()?, "on veth, in a user namespace"),
        };
        let controller = SocketAddr::from((SWITCH_IP, swml_proto::DEFAULT_PORT));
        network.switch.enter()?;
        let daemon =
            Daemon::start(&["--backend", backend.name(), "--interface", INTERFACE], controller)?;
        network.workers.enter()?;
        Ok(Self { backend, place, controller, daemon })
    }

    /// The switch's UDP ports are fixed, so an address of its own keeps it apart from other daemons.
    fn on_loopback() -> Result<Self> {
        let ip = Ipv4Addr::new(127, fastrand::u8(1..255), fastrand::u8(..), fastrand::u8(1..255));
        let controller = TcpListener::bind((ip, 0)).and_then(|free| free.local_addr());
        let controller = controller.context("cannot use loopback: `ip link set lo up`")?;
        let arguments = ["--backend", "udp", "--interface", "lo", "--ip", &ip.to_string()];
        let daemon = Daemon::start(&arguments, controller)?;
        Ok(Self { backend: Backend::Udp, place: "on loopback", controller, daemon })
    }
}
