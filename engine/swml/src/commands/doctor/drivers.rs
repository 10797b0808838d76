//! What the kernel does not tell about each NIC driver. It comes from the source of Linux 6.1,
//! 6.12 and 7.3, for 4 KiB pages.

use swml_io::ethtool::XdpFeatures;

#[derive(Clone, Copy)]
pub struct Traits {
    /// What the driver has in Linux 6.1. Later kernels say so themselves.
    pub xdp: XdpFeatures,
    /// The largest MTU at which it takes an XDP program, unless it has multi-buffer XDP.
    pub single_buffer_mtu: usize,
    pub quirks: &'static [Quirk],
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Quirk {
    /// It refuses XDP unless half of its queues are spare.
    SpareQueues,
    /// It refuses XDP while LRO or hardware GRO is on.
    NoMerging,
    /// Its steering rules match only Ethernet headers.
    NoUdpRules,
    /// It refuses `ethtool -L` while it has steering rules, or `irdma` is loaded.
    LockedQueues,
}

const NONE: XdpFeatures = XdpFeatures {
    redirect: false,
    zero_copy: false,
    multi_buffer: false,
    zero_copy_multi_buffer: false,
};
const COPY: XdpFeatures = XdpFeatures { redirect: true, ..NONE };
const JUMBO_COPY: XdpFeatures = XdpFeatures { multi_buffer: true, ..COPY };
const ZERO_COPY: XdpFeatures = XdpFeatures { zero_copy: true, ..COPY };

impl Traits {
    pub fn of(driver: &str) -> Self {
        use Quirk::*;
        let (xdp, single_buffer_mtu, quirks): (_, _, &[_]) = match driver {
            "mlx5_core" => (ZERO_COPY, 3498, &[NoMerging]),
            "mlx4_en" => (COPY, 3498, &[]),
            "ice" => (ZERO_COPY, 3046, &[LockedQueues]),
            "i40e" => (ZERO_COPY, 3050, &[]),
            "ixgbe" => (ZERO_COPY, 3050, &[NoMerging]),
            "igb" => (COPY, 3046, &[NoUdpRules]),
            "igc" => (ZERO_COPY, 1500, &[NoUdpRules]),
            "bnxt_en" => (JUMBO_COPY, 3502, &[]),
            "virtio_net" => (COPY, 4064, &[]),
            "vmxnet3" => (NONE, 3494, &[]),
            "hv_netvsc" => (COPY, 3506, &[NoMerging]),
            "ena" => (COPY, 3498, &[SpareQueues]),
            "gve" => (NONE, 2032, &[SpareQueues, NoMerging]),
            "veth" => (JUMBO_COPY, 3506, &[]),
            "tun" => (COPY, usize::MAX, &[]),
            // Most drivers keep each frame in one page.
            _ => (NONE, 3498, &[]),
        };
        Self { xdp, single_buffer_mtu, quirks }
    }

    pub fn has(&self, quirk: Quirk) -> bool {
        self.quirks.contains(&quirk)
    }
}
