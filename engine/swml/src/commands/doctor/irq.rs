//! Reads which CPUs a device's interrupts may go to.

use std::path::Path;

use super::{
    files::{core_list, entries, name_of},
    pci::{DEVICES, Pci},
};

#[derive(Clone)]
pub struct Interrupt {
    pub number: u32,
    /// The CPUs that it may go to.
    pub cores: Vec<usize>,
}

impl Interrupt {
    /// Lists those of a device that its driver uses.
    pub fn all(pci: &Pci) -> Vec<Self> {
        let read = |number: u32| {
            // A handler has a directory there.
            entries(format!("/proc/irq/{number}")).find(|entry| entry.is_dir())?;
            Some(Self {
                number,
                cores: core_list(format!("/proc/irq/{number}/smp_affinity_list"))?,
            })
        };
        let numbers = entries(Path::new(DEVICES).join(&pci.address).join("msi_irqs"));
        let mut all: Vec<_> = numbers.filter_map(|it| read(name_of(&it).parse().ok()?)).collect();
        all.sort_by_key(|interrupt| interrupt.number);
        all
    }
}
