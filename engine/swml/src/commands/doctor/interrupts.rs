//! Keeps a NIC's interrupts from taking a poll core's time.

use swml_io::Backend;

use super::{
    finding::{Finding, Level::*, quoted},
    mode::{Mode, Settings},
    subject::Subject,
};

impl Subject<'_> {
    pub fn interrupts(&self) -> Option<Finding> {
        let (facts, polling) = (self.facts, self.facts.poll_cores());
        let is_spare = |core: &&usize| !polling.contains(core);
        let near = self.nic.pci.as_ref()?.node.as_ref().map(|(_, cores)| &cores[..]);
        let near = near.filter(|cores| cores.iter().any(|core| is_spare(&core)));
        let spare: Vec<_> = near.unwrap_or(&facts.online_cores).iter().filter(is_spare).collect();
        if self.nic.interrupts.is_empty() || spare.is_empty() || facts.backend == Backend::Dpdk {
            return None;
        }
        let misplaced =
            self.nic.interrupts.iter().filter(|it| !it.cores.iter().all(|core| is_spare(&core)));
        let moves: Vec<_> = misplaced
            .zip(spare.iter().cycle())
            .map(|(it, core)| format!("echo {core} >/proc/irq/{}/smp_affinity_list", it.number))
            .collect();
        Some(if moves.is_empty() {
            Fine.of("interrupts", "none of the NIC's can go to a poll core")
        } else {
            let detail = format!(
                "{} of the NIC's can go to a poll core, and take its time. If irqbalance runs, also \
                 put the poll cores in its IRQBALANCE_BANNED_CPULIST",
                moves.len()
            );
            Note.of("interrupts", detail).fixes(moves)
        })
    }

    pub fn busy_poll(&self) -> Option<Finding> {
        if Settings::best(self.facts, self.nic).mode(self.facts, self.nic) != Mode::ZeroCopy {
            return None;
        }
        if self.nic.defers_interrupts {
            return Some(Fine.of("busy-poll", "the poll cores run the driver themselves"));
        }
        let set = |(name, value)| {
            let file = format!("/sys/class/net/{}/{name}", self.nic.interface.name);
            format!("echo {value} >{}", quoted(&file))
        };
        let detail = "with deferred interrupts the poll cores run the driver themselves, and need no \
                      other CPU";
        let settings = [("napi_defer_hard_irqs", 2), ("gro_flush_timeout", 200_000)];
        Some(Note.of("busy-poll", detail).fixes(settings.map(set)))
    }
}
