//! Checks of the interface and its driver.

use swml_config::DEFAULT_STRIPE;
use swml_io::{Backend, Link};
use swml_wire::{PayloadSize, roce, switchml};

use super::{
    facts::{Facts, Nic},
    finding::{Finding, Level::*, quoted},
};

/// Stock worker thread `t` sends from this port plus `t`.
const FIRST_STOCK_PORT: usize = 4000;
const DEFAULT_STOCK_THREADS: usize = 4;
/// A driver without multi-buffer XDP needs each frame in one page. This is ENA's limit, the lowest.
const ONE_PAGE_MTU: usize = 3498;

pub fn examine(facts: &Facts, nic: &Nic) -> Vec<Finding> {
    let subject = Subject { facts, nic, name: quoted(&nic.interface.name) };
    let mut checks: Vec<fn(&_) -> _> = vec![Subject::link, Subject::mtu];
    if facts.backend == Backend::AfXdp {
        checks.extend([Subject::xdp_mode, Subject::xdp_mtu, Subject::queues, Subject::steering]);
    }
    checks.extend([
        Subject::offloads,
        Subject::veth,
        Subject::rx_ring,
        Subject::pauses,
        Subject::connectx,
    ]);
    checks.iter().filter_map(|check| check(&subject)).collect()
}

struct Subject<'a> {
    facts: &'a Facts,
    nic: &'a Nic,
    /// The interface, ready for a shell.
    name: String,
}

impl Subject<'_> {
    fn link(&self) -> Option<Finding> {
        let (interface, name) = (&self.nic.interface, &self.name);
        let is_raw = self.facts.backend != Backend::Udp;
        Some(if !interface.enabled {
            Problem.of("link", format!("{name} is down")).fix(format!("ip link set {name} up"))
        } else if is_raw && (interface.is_loopback || !interface.is_ethernet) {
            Problem.of("link", format!("{name} is not an Ethernet interface: use --backend udp"))
        } else if interface.link != Link::Up {
            Warning
                .of("link", format!("{name} has no carrier: check its cable, or bring its peer up"))
        } else {
            let driver = Some(self.nic.driver.name.as_str()).filter(|name| !name.is_empty());
            Fine.of("link", format!("{name} is up, with driver {}", driver.unwrap_or("unknown")))
        })
    }

    fn mtu(&self) -> Option<Finding> {
        let mtu = self.nic.interface.mtu;
        let raise = |to| format!("ip link set {} mtu {to}", self.name);
        let overhead =
            if self.facts.backend == Backend::Udp { switchml::OVERHEAD } else { roce::OVERHEAD };
        Some(match PayloadSize::largest_within(mtu, overhead) {
            None => {
                Problem.of("mtu", format!("{mtu} is too small for any payload")).fix(raise(1500))
            }
            Some(size) if size.bytes() < 1024 => {
                Warning.of("mtu", format!("{mtu} allows payloads of only {size}")).fix(raise(1500))
            }
            Some(PayloadSize::MAX) => Fine.of("mtu", format!("{mtu} allows every payload size")),
            Some(size) => Fine.of(
                "mtu",
                format!("{mtu} allows payloads of {size}; 4200 on the whole path allows 4096 B"),
            ),
        })
    }

    fn xdp_mode(&self) -> Option<Finding> {
        let name = &self.name;
        if self.nic.interface.has_xdp_program {
            let detail = "another XDP program is attached: stop its daemon, or remove it";
            return Some(Problem.of("xdp", detail).fix(format!("ip link set {name} xdp off")));
        }
        Some(match self.nic.xdp {
            None => Note.of("xdp", "this kernel does not tell the mode in advance; `swml serve` logs it"),
            Some(xdp) if xdp.zero_copy => Fine.of("xdp", "zero-copy mode"),
            Some(xdp) if xdp.redirect => Fine.of("xdp", "copy mode; the driver has no zero-copy"),
            Some(_) if self.nic.driver.name == "veth" => Warning.of(
                "xdp",
                format!("generic mode, which is slow, because the peer has more queues: run `ethtool -L PEER tx {}`", self.nic.channels.rx),
            ),
            Some(_) => Warning.of("xdp", "generic mode, which is slow: the driver offers no XDP as it is set up"),
        })
    }

    fn xdp_mtu(&self) -> Option<Finding> {
        let mtu = self.nic.interface.mtu;
        let is_new_enough = self.facts.kernel_version() >= (6, 6);
        let has_multi_buffer = self.nic.xdp.is_some_and(|xdp| xdp.multi_buffer || !xdp.redirect);
        let needs_less = mtu > ONE_PAGE_MTU
            && (!is_new_enough || !has_multi_buffer || self.nic.driver.name == "ena");
        needs_less.then(|| {
            Warning
                .of(
                    "xdp-mtu",
                    format!("the driver or kernel has no multi-buffer XDP for an MTU of {mtu}"),
                )
                .fix(format!("ip link set {} mtu {ONE_PAGE_MTU}", self.name))
        })
    }

    fn queues(&self) -> Option<Finding> {
        let (channels, cores) = (&self.nic.channels, self.facts.core_count());
        let queues = channels.rx.min(channels.tx);
        let set = |count| format!("ethtool -L {} {}", self.name, channels.arguments(count));
        let found = |level: super::Level, why: &str| {
            level.of("queues", format!("{queues} for {cores} poll core(s){why}"))
        };
        // These drivers need a spare transmit queue for each one that XDP is on.
        let wants_spares = matches!(self.nic.driver.name.as_str(), "ena" | "virtio_net" | "gve");
        Some(if cores > channels.max {
            found(
                Problem,
                &format!(", and the device can have only {}: use fewer cores", channels.max),
            )
        } else if queues < cores {
            found(Problem, ", and each core needs one").fix(set(cores))
        } else if wants_spares && queues > 1 && queues > channels.max / 2 {
            let half = (channels.max / 2).max(1);
            found(Warning, &format!("; this driver may refuse XDP with more than {half}"))
                .fix(set(half.min(cores)))
        } else if queues > cores {
            found(Note, "; each extra one costs memory and polling").fix(set(cores))
        } else {
            found(Fine, "")
        })
    }

    /// Rules that put each stock worker thread's packets on the queue of the core that owns its slots.
    fn steering(&self) -> Option<Finding> {
        let (name, cores) = (&self.name, self.facts.core_count());
        if cores == 1 {
            return None;
        }
        let detail = format!(
            "these rules avoid hand-off between cores, if --stripe ({DEFAULT_STRIPE}) is twice a worker thread's window"
        );
        let rule = |thread| {
            let (source, destination) = (FIRST_STOCK_PORT + thread, switchml::PORTS.start());
            format!(
                "ethtool -N {name} flow-type udp4 src-port {source} dst-port {destination} action {}",
                thread % cores
            )
        };
        let finding = Note.of("steering", detail).fix(format!("ethtool -K {name} ntuple on"));
        Some((0..cores.max(DEFAULT_STOCK_THREADS)).map(rule).fold(finding, Finding::fix))
    }

    fn offloads(&self) -> Option<Finding> {
        let (on, is_veth) = (self.nic.offloads, self.nic.driver.name == "veth");
        let turn = |settings: &str| format!("ethtool -K {} {settings}", self.name);
        let sees_merged_frames = match self.facts.backend {
            Backend::Dpdk => return None,
            Backend::Udp if on.gro || is_veth => {
                return Some(Fine.of("offloads", "datagrams can arrive merged"));
            }
            Backend::Udp => {
                return Some(
                    Warning.of("offloads", "GRO is off, which is slow").fix(turn("gro on")),
                );
            }
            Backend::AfXdp => self.nic.xdp.is_none_or(|xdp| !xdp.redirect),
            Backend::AfPacket => true,
        };
        let hides_tags = on.strips_vlan && !is_veth && self.facts.backend == Backend::AfXdp;
        let harmful = [
            (hides_tags, "rxvlan off", "the NIC strips VLAN tags before XDP sees them"),
            (on.lro, "lro off", "LRO merges frames"),
            (on.gro && sees_merged_frames, "gro off", "GRO can merge frames"),
        ];
        let (settings, harms): (Vec<_>, Vec<_>) = harmful
            .into_iter()
            .filter(|offload| offload.0)
            .map(|(_, setting, harm)| (setting, harm))
            .unzip();
        Some(if harms.is_empty() {
            Fine.of("offloads", "none changes the switch's frames")
        } else {
            Warning.of("offloads", harms.join("; ")).fix(turn(&settings.join(" ")))
        })
    }

    fn veth(&self) -> Option<Finding> {
        let detail = "the peer may send merged frames and unfinished checksums: run `ethtool -K PEER tx off` at its end";
        (self.nic.driver.name == "veth" && self.facts.backend != Backend::Udp)
            .then(|| Note.of("veth", detail))
    }

    fn rx_ring(&self) -> Option<Finding> {
        let ring = self.nic.rx_ring.filter(|_| self.facts.backend != Backend::Dpdk)?;
        let wanted = ring.max.min(swml_config::DEFAULT_RING_SIZE);
        Some(if ring.size < wanted {
            Warning
                .of(
                    "nic-ring",
                    format!(
                        "it holds {} frames, and a burst from several workers can overflow it",
                        ring.size
                    ),
                )
                .fix(format!("ethtool -G {} rx {wanted}", self.name))
        } else {
            Fine.of("nic-ring", format!("it holds {} frames", ring.size))
        })
    }

    fn pauses(&self) -> Option<Finding> {
        Some(if self.nic.sends_pauses? {
            Fine.of("pause", "the NIC sends pause frames")
        } else {
            Note.of(
                "pause",
                "the NIC drops frames when it is full, and stock workers do not survive loss",
            )
            .fix(format!("ethtool -A {} rx on tx on", self.name))
        })
    }

    fn connectx(&self) -> Option<Finding> {
        let is_exposed = matches!(self.facts.backend, Backend::AfXdp | Backend::AfPacket);
        let pci = self
            .facts
            .pci
            .as_ref()
            .filter(|pci| is_exposed && pci.driver == "mlx5_core" && pci.has_rdma)?;
        let detail = format!(
            "this ConnectX can take UDP port {} for its own RDMA engine. For RoCE jobs, turn that off; the link will restart",
            roce::PORT
        );
        let device = format!("pci/{}", pci.address);
        Some(
            Warning
                .of("connectx", detail)
                .fix(format!(
                    "devlink dev param set {device} name enable_roce value false cmode driverinit"
                ))
                .fix(format!("devlink dev reload {device}")),
        )
    }
}
