//! Checks for the `af-xdp` back end: its mode, and the queues that it needs.

use swml_config::DEFAULT_STRIPE;
use swml_wire::switchml;

use super::{
    drivers::Quirk,
    facts::Nic,
    finding::{
        Finding,
        Level::{self, *},
    },
    mode::{self, Mode, Settings},
    subject::Subject,
};

/// Stock worker thread `t` sends from this port plus `t`.
const FIRST_STOCK_PORT: usize = 4000;
const DEFAULT_STOCK_THREADS: usize = 4;
/// The largest MTU that AF_XDP carries without multi-buffer.
const SINGLE_BUFFER_MTU: usize = 3822;

impl Subject<'_> {
    pub fn xdp(&self) -> Option<Finding> {
        self.other_program().or_else(|| Some(self.xdp_mode()))
    }

    fn other_program(&self) -> Option<Finding> {
        let programs = &self.nic.programs;
        if let Some(holder) = programs.iter().find_map(|program| program.holder.as_ref()) {
            let detail = format!("{holder} has an XDP program attached: stop that process");
            return Some(Problem.of("xdp", detail));
        }
        let detail = "another XDP program is attached. If it cannot be removed, `bpftool link` \
                      shows the link that holds it";
        let removals = programs.iter().map(|p| format!("ip link set {} {} off", self.name, p.hook));
        (!programs.is_empty()).then(|| Problem.of("xdp", detail).fixes(removals))
    }

    fn xdp_mode(&self) -> Finding {
        let (facts, nic) = (self.facts, self.nic);
        let best = Settings::best(facts, nic);
        let (now, then) = (Settings::present(facts, nic).mode(facts, nic), best.mode(facts, nic));
        let features = mode::features(facts, nic);
        let detail = match now {
            _ if then > now => {
                format!("{} mode, and {} after the fixes", now.name(), then.name())
            }
            Mode::ZeroCopy => "zero-copy mode".into(),
            Mode::Copy if features.zero_copy => {
                "copy mode; zero-copy needs the hypervisor to set iommu_platform=on".into()
            }
            Mode::Copy => "copy mode; the driver has no zero-copy".into(),
            Mode::Generic => format!("generic mode, which is slow: {}", self.why_generic(best)),
        };
        if now == Mode::Generic { Warning } else { Fine }.of("xdp", detail)
    }

    fn why_generic(&self, settings: Settings) -> String {
        let nic = self.nic;
        if let Some(reason) = &self.facts.needs_generic_xdp {
            reason.clone()
        } else if settings.lacks_spare_queues {
            "the driver takes XDP only while half of its queues are spare".into()
        } else if settings.merges {
            "the hypervisor does not let the driver turn hardware GRO off".into()
        } else if nic.driver.name == "veth" {
            format!("the peer has more queues; run `ethtool -L PEER tx {}`", nic.channels.rx)
        } else if nic.xdp.is_some() {
            "the driver offers no XDP".into()
        } else {
            "the driver is not known to have XDP, and this kernel does not tell".into()
        }
    }

    pub fn xdp_mtu(&self) -> Option<Finding> {
        let (facts, nic) = (self.facts, self.nic);
        let (mtu, best) = (nic.interface.mtu, Settings::best(facts, nic));
        if best.mtu == mtu {
            let detail = "before Linux 6.6, AF_XDP carries payloads of at most 2048 B";
            return (mtu > SINGLE_BUFFER_MTU && facts.kernel_version() < (6, 6))
                .then(|| Note.of("xdp-mtu", detail));
        }
        let finding = match (Settings { mtu, ..best }).mode(facts, nic) {
            Mode::Generic => {
                Warning.of("xdp-mtu", format!("the driver refuses XDP at an MTU of {mtu}"))
            }
            _ => Note.of(
                "xdp-mtu",
                format!("the driver has no zero-copy at an MTU of {mtu}; a lower one rules out payloads of 4096 B"),
            ),
        };
        Some(finding.fix(format!("ip link set {} mtu {}", self.name, best.mtu)))
    }

    pub fn queues(&self) -> Option<Finding> {
        let (channels, cores) = (&self.nic.channels, self.facts.core_count());
        let queues = channels.rx.min(channels.tx);
        let found = |level: Level, why: &str| {
            level.of("queues", format!("{queues} for {cores} poll core(s){why}"))
        };
        let half = channels.max / 2;
        // One member of a bond with enough queues lets the daemon start.
        let has_enough = |member: &Nic| member.channels.rx >= cores;
        let is_covered =
            self.facts.has_members_queues() && self.facts.lower_nics.iter().any(has_enough);
        let too_few = if is_covered { Note } else { Problem };
        Some(if cores > channels.max {
            let why = format!(", and the device can have only {}: use fewer cores", channels.max);
            found(too_few, &why)
        } else if queues < cores {
            self.give_each_core_a_queue(found(too_few, ", and each core needs one"))
        } else if Settings::present(self.facts, self.nic).lacks_spare_queues && half > 0 {
            let why = format!("; this driver refuses XDP with more than {half}");
            if cores <= half {
                self.give_each_core_a_queue(found(Warning, &why))
            } else {
                found(Warning, &format!("{why}: use fewer cores"))
            }
        } else if queues > cores && !self.nic.interface.is("veth") {
            // A veth with fewer queues than its peer would refuse XDP.
            self.give_each_core_a_queue(found(Note, "; each extra one costs memory and polling"))
        } else {
            found(Fine, "")
        })
    }

    fn give_each_core_a_queue(&self, mut finding: Finding) -> Finding {
        let (name, nic, cores) = (&self.name, self.nic, self.facts.core_count());
        let is_locked = nic.traits().has(Quirk::LockedQueues);
        // Rules may also point at the queues that would go.
        if nic.steering_rules > 0 && (is_locked || cores < nic.channels.rx) {
            finding.detail +=
                &format!(". Delete the rules that `ethtool -n {name}` lists, and run this again");
            return finding;
        }
        let set = format!("ethtool -L {name} {}", nic.channels.arguments(cores));
        if is_locked && nic.pci.as_ref().is_some_and(|pci| pci.has_rdma_device) {
            finding.detail += ". RDMA on this host's Intel NICs stops for the change";
            return finding.fix("modprobe -r irdma").fix(set).fix("modprobe irdma");
        }
        finding.fix(set)
    }

    /// Suggests rules that put each stock worker thread's packets on the queue of the core that
    /// owns its slots.
    pub fn steering(&self) -> Option<Finding> {
        let (name, nic, cores) = (&self.name, self.nic, self.facts.core_count());
        if cores == 1 || cores > nic.channels.max {
            return None;
        }
        if !(nic.offloads.ntuple || nic.changeable.ntuple) || nic.traits().has(Quirk::NoUdpRules) {
            let detail = "the device has no rules for UDP ports, so cores will hand stock workers' packets over";
            return Some(Note.of("steering", detail));
        }
        if nic.steering_rules > 0 {
            let detail = format!("`ethtool -n {name}` lists its {} rules", nic.steering_rules);
            return Some(Fine.of("steering", detail));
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
        Some(
            Note.of("steering", detail)
                .fixes((!nic.offloads.ntuple).then(|| format!("ethtool -K {name} ntuple on")))
                .fixes((0..cores.max(DEFAULT_STOCK_THREADS)).map(rule)),
        )
    }
}
