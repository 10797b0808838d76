//! What a guest is made of, and how QEMU is told.

use crate::Station;

/// Debian's kernels, by their names in `tests/prepare`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kernel {
    Oldest,
    #[default]
    Newest,
}

impl Kernel {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Oldest => "oldest",
            Self::Newest => "newest",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Nic {
    /// Zero-copy needs `iommu_platform`, with which the driver uses the kernel's DMA mappings.
    Virtio {
        queues: usize,
        iommu_platform: bool,
    },
    Igb,
    E1000e,
    Vmxnet3,
}

impl Nic {
    /// As QEMU makes it by default.
    pub const VIRTIO: Self = Self::Virtio { queues: 1, iommu_platform: false };
    pub const VIRTIO_WITH_IOMMU: Self = Self::Virtio { queues: 1, iommu_platform: true };

    /// The MAC of a guest's NIC number `index`, and an address for it that no other host has.
    pub const fn station(index: usize) -> Station {
        Station::numbered(200 + index as u8)
    }

    /// Each NIC has a root port, and so a bus, of its own.
    pub fn pci_address(index: usize) -> String {
        format!("0000:{:02x}:00.0", index + 1)
    }

    /// The kernel module.
    pub fn driver(self) -> &'static str {
        match self {
            Self::Virtio { .. } => "virtio_net",
            Self::Igb => "igb",
            Self::E1000e => "e1000e",
            Self::Vmxnet3 => "vmxnet3",
        }
    }

    pub(super) fn tap_queues(self) -> usize {
        match self {
            Self::Virtio { queues, .. } => queues,
            _ => 1,
        }
    }

    fn arguments(self, index: usize) -> String {
        let model = match self {
            Self::Virtio { queues, iommu_platform } => format!(
                "virtio-net-pci,iommu_platform={iommu_platform},mq={},vectors={}",
                queues > 1,
                2 * queues + 2
            ),
            _ => self.driver().into(),
        };
        format!(
            "-netdev tap,id=tap{index},ifname=tap{index},queues={},script=no,downscript=no \
             -device pcie-root-port,id=port{index},chassis={index} \
             -device {model},id=eth{index},bus=port{index},netdev=tap{index},romfile=,mac={} ",
            self.tap_queues(),
            Self::station(index).mac_text()
        )
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Hardware<'a> {
    pub kernel: Kernel,
    /// They become `eth0`, `eth1`...
    pub nics: &'a [Nic],
    /// With more than one, an emulated guest sometimes hangs as it boots.
    pub cpus: usize,
    /// Which `vfio-pci` needs.
    pub iommu: bool,
    /// The host's systemd and udev run the guest.
    pub systemd: bool,
}

impl Default for Hardware<'_> {
    fn default() -> Self {
        Self { kernel: Kernel::default(), nics: &[], cpus: 1, iommu: false, systemd: false }
    }
}

impl Hardware<'_> {
    pub(super) fn qemu_arguments(&self) -> Vec<String> {
        let iommu = if self.iommu { "-device intel-iommu,intremap=on" } else { "" };
        let nics: String = self.nics.iter().zip(0..).map(|(nic, i)| nic.arguments(i)).collect();
        let machine = format!(
            "-machine q35,sata=off,smbus=off,i8042=off -accel tcg -cpu max,la57=off -smp {} -m 1024 \
             -nodefaults -display none -no-reboot {iommu} {nics} -append",
            self.cpus
        );
        // Hardening and self-tests only slow an emulated CPU.
        let mut kernel = String::from(
            "console=ttyS0 quiet panic=-1 no_timer_check mitigations=off cryptomgr.notests \
             norandmaps init_on_alloc=0 net.ifnames=0 intel_iommu=on",
        );
        if self.systemd {
            // The tests load the drivers, and do without these slow parts of a boot.
            kernel += " modprobe.blacklist=virtio_net,igb,e1000e,vmxnet3 systemd.unit=basic.target \
                       systemd.condition-needs-update=no systemd.mask=ldconfig.service \
                       systemd.mask=systemd-udev-trigger.service \
                       -- /usr/lib/systemd/systemd";
        }
        machine.split_whitespace().map(String::from).chain([kernel]).collect()
    }
}
