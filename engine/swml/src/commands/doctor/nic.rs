//! Checks of the interface and its driver.

use swml_io::{Backend, Hazard, LinkState};
use swml_wire::{PayloadSize, roce, switchml};

use super::{
    drivers::Quirk,
    facts::{Facts, Nic},
    finding::{Finding, Level::*},
    mode::{Mode, Settings},
    subject::{Check, Subject},
};

/// This MTU is enough for the largest payload.
const JUMBO_MTU: usize = 4200;

pub fn examine<'a>(facts: &'a Facts, nic: &'a Nic) -> Vec<Finding> {
    let port = [Subject::new(facts, nic)];
    let lower: Vec<_> = facts.lower_nics.iter().map(|nic| Subject::new(facts, nic)).collect();
    let hardware = if lower.is_empty() { &port[..] } else { &lower };
    let mut findings = Vec::new();
    let mut run = |subjects: &[Subject<'a>], checks: &[Check<'a>]| {
        for subject in subjects {
            findings.extend(checks.iter().filter_map(|check| subject.run(*check)));
        }
    };
    // This check's fix recreates the interface, which would undo any fix before it.
    run(hardware, &[Subject::connectx]);
    run(&port, &[Subject::link, Subject::address, Subject::mtu]);
    if facts.backend == Backend::AfXdp {
        run(&port, &[Subject::xdp, Subject::xdp_mtu]);
        let owners = if facts.has_members_queues() { hardware } else { &port };
        run(owners, &[Subject::queues, Subject::steering]);
    }
    run(hardware, &[Subject::offloads, Subject::veth, Subject::rx_ring, Subject::pauses]);
    if facts.backend == Backend::AfXdp {
        run(&port, &[Subject::busy_poll]);
    }
    run(hardware, &[Subject::interrupts]);
    let warn = |hazard: &Hazard| Warning.of(hazard.check, &hazard.detail).fixes(hazard.fix.clone());
    findings.extend(facts.hazards.iter().map(warn));
    findings
}

impl Subject<'_> {
    /// With a raw back end, an interface without any address may be meant for an `--ip` of its own.
    fn address(&self) -> Option<Finding> {
        let (why, has_only_ipv6) = self.facts.no_address.as_ref()?;
        let level =
            if *has_only_ipv6 || self.facts.backend == Backend::Udp { Problem } else { Fine };
        Some(level.of("address", why))
    }

    fn link(&self) -> Option<Finding> {
        let (interface, name) = (&self.nic.interface, &self.name);
        let is_raw = self.facts.backend != Backend::Udp;
        Some(if !interface.enabled {
            Problem.of("link", format!("{name} is down")).fix(format!("ip link set {name} up"))
        } else if is_raw && (interface.is_loopback || !interface.is_ethernet) {
            Problem.of("link", format!("{name} is not an Ethernet interface: use --backend udp"))
        } else if interface.link != LinkState::Up {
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
            Some(size) => {
                let (facts, nic) = (self.facts, self.nic);
                let best = Settings::best(facts, nic);
                let jumbo = Settings { mtu: JUMBO_MTU, ..best }.mode(facts, nic);
                let mut detail = format!(
                    "{mtu} allows payloads of {size}; {JUMBO_MTU} on the whole path allows 4096 B"
                );
                if facts.backend == Backend::AfXdp && jumbo < best.mode(facts, nic) {
                    detail += &format!(", but only in {} mode", jumbo.name());
                }
                Fine.of("mtu", detail)
            }
        })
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
            Backend::AfXdp => {
                let (facts, port) = (self.facts, self.port());
                Settings::best(facts, port).mode(facts, port) == Mode::Generic
            }
            Backend::AfPacket => true,
        };
        // A port on a VLAN interface has no use for the tags.
        let needs_tags = self.facts.backend == Backend::AfXdp && !self.port().interface.is("vlan");
        let hides_tags = on.strips_vlan && needs_tags && !is_veth;
        let minds_hardware_gro = sees_merged_frames || self.nic.traits().has(Quirk::NoMerging);
        let can = self.nic.changeable;
        let offloads = [
            (
                hides_tags,
                can.strips_vlan,
                "rxvlan",
                "the NIC strips VLAN tags before XDP sees them",
            ),
            (on.lro, can.lro, "lro", "LRO merges frames"),
            (
                on.hardware_gro && minds_hardware_gro,
                can.hardware_gro,
                "rx-gro-hw",
                "hardware GRO merges frames",
            ),
            (on.gro && sees_merged_frames, can.gro, "gro", "GRO can merge frames"),
        ];
        let (mut harms, mut settings) = (Vec::new(), Vec::new());
        for (_, is_changeable, name, harm) in offloads.into_iter().filter(|offload| offload.0) {
            harms.push(if is_changeable {
                harm.into()
            } else {
                format!("{harm}, which cannot be turned off")
            });
            settings.extend(is_changeable.then(|| format!("{name} off")));
        }
        Some(if harms.is_empty() {
            Fine.of("offloads", "none changes the switch's frames")
        } else if settings.is_empty() {
            Note.of("offloads", harms.join("; "))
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
        let drops = "the NIC drops frames when it is full, and stock workers do not survive loss";
        Some(if self.nic.has_pfc {
            Fine.of("pause", "priority flow control is on, in place of pause frames")
        } else if self.nic.sends_pauses? {
            Fine.of("pause", "the NIC sends pause frames")
        } else if self.nic.pci.as_ref().is_some_and(|pci| pci.is_virtual_function) {
            Note.of("pause", format!("{drops}: turn pause frames on at its physical function"))
        } else {
            Note.of("pause", format!("{drops}. The other end of the link must allow pauses too"))
                .fix(format!("ethtool -A {} rx on tx on", self.name))
        })
    }

    fn connectx(&self) -> Option<Finding> {
        let (facts, interface, name) = (self.facts, &self.nic.interface, &self.name);
        let is_exposed = matches!(facts.backend, Backend::AfXdp | Backend::AfPacket);
        let pci = self.nic.pci.as_ref();
        let pci = pci.filter(|pci| is_exposed && pci.driver == "mlx5_core" && pci.has_roce)?;
        let device = format!("pci/{}", pci.address);
        let turn_off = [
            format!("devlink dev param set {device} name enable_roce value false cmode driverinit"),
            format!("devlink dev reload {device}"),
        ];
        let detail = format!(
            "this ConnectX can take UDP port {} for its own RDMA engine. For RoCE jobs, turn that off",
            roce::PORT
        );
        if facts.is_stacked {
            let detail = format!(
                "{detail} before a bond, bridge or VLAN is set up on it: `{}`",
                turn_off.join("; ")
            );
            return Some(Warning.of("connectx", detail));
        }
        let detail = format!(
            "{detail}. That recreates {name} without its routes and ethtool settings, so log in another way, and run this again afterwards"
        );
        let addresses =
            interface.ipv4.iter().map(|ip| format!("ip address replace {ip} dev {name}"));
        Some(
            Warning
                .of("connectx", detail)
                .fixes(turn_off)
                .fix("udevadm settle")
                .fix(format!("ip link set {name} mtu {} up", interface.mtu))
                .fixes(addresses),
        )
    }
}
