//! Predicts the AF_XDP mode that the daemon will get, without attaching anything.

use swml_io::ethtool::XdpFeatures;

use super::{
    drivers::Quirk,
    facts::{Facts, Nic},
};

/// The largest MTU that the kernel lets zero-copy have with one 4096 B buffer for each frame.
const SINGLE_BUFFER_ZERO_COPY_MTU: usize = 3814;
/// This MTU is enough for payloads of 2048 B, in whole KiB of buffer.
const MODEST_MTU: usize = 3046;

/// The modes are ordered from the slowest to the fastest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mode {
    Generic,
    Copy,
    ZeroCopy,
}

impl Mode {
    pub fn name(self) -> &'static str {
        match self {
            Self::Generic => "generic",
            Self::Copy => "copy",
            Self::ZeroCopy => "zero-copy",
        }
    }
}

/// The settings that decide an interface's mode.
#[derive(Clone, Copy)]
pub struct Settings {
    pub mtu: usize,
    pub lacks_spare_queues: bool,
    /// Whether it merges frames, in a way that makes its driver refuse XDP.
    pub merges: bool,
    pub lacks_zero_copy_memlock: bool,
}

impl Settings {
    pub fn present(facts: &Facts, nic: &Nic) -> Self {
        let channels = nic.channels;
        let is_merging = nic.offloads.lro || nic.offloads.hardware_gro;
        Self {
            mtu: nic.interface.mtu,
            lacks_spare_queues: nic.traits().has(Quirk::SpareQueues)
                && (channels.rx != channels.tx || 2 * channels.rx > channels.max),
            merges: is_merging && nic.traits().has(Quirk::NoMerging) || must_merge(nic),
            lacks_zero_copy_memlock: !facts.can_lock(facts.locked_mebibytes(nic, true)),
        }
    }

    /// The settings after every fix that is printed.
    pub fn best(facts: &Facts, nic: &Nic) -> Self {
        let present = Self::present(facts, nic);
        let fixed = Self {
            lacks_spare_queues: nic.traits().has(Quirk::SpareQueues)
                && 2 * facts.core_count() > nic.channels.max,
            merges: must_merge(nic),
            lacks_zero_copy_memlock: false,
            ..present
        };
        let mtu = present.mtu.min(nic.traits().single_buffer_mtu).min(MODEST_MTU);
        let lowered = Self { mtu, ..fixed };
        if lowered.mode(facts, nic) > fixed.mode(facts, nic) { lowered } else { fixed }
    }

    pub fn mode(self, facts: &Facts, nic: &Nic) -> Mode {
        let xdp = features(facts, nic);
        let fits_driver = xdp.multi_buffer || self.mtu <= nic.traits().single_buffer_mtu;
        let fits_zero_copy = xdp.zero_copy_multi_buffer || self.mtu <= SINGLE_BUFFER_ZERO_COPY_MTU;
        if !xdp.redirect
            || !fits_driver
            || self.lacks_spare_queues
            || self.merges
            || facts.needs_generic_xdp.is_some()
        {
            Mode::Generic
        } else if xdp.zero_copy
            && fits_zero_copy
            && !nic.bypasses_dma_api
            && !self.lacks_zero_copy_memlock
        {
            Mode::ZeroCopy
        } else {
            Mode::Copy
        }
    }
}

/// Whether hardware GRO is on for good, as some hypervisors have it for virtio.
fn must_merge(nic: &Nic) -> bool {
    nic.offloads.hardware_gro && !nic.changeable.hardware_gro
}

/// What the driver can do with XDP once nothing is in its way.
pub fn features(facts: &Facts, nic: &Nic) -> XdpFeatures {
    let (present, known) = (Settings::present(facts, nic), nic.traits().xdp);
    // Some drivers report no features at all while a setting rules XDP out.
    let is_reliable =
        |xdp: &XdpFeatures| xdp.redirect || !(present.merges || present.lacks_spare_queues);
    let multi_buffer = known.multi_buffer && facts.kernel_version() >= (5, 19);
    nic.xdp.filter(is_reliable).unwrap_or(XdpFeatures { multi_buffer, ..known })
}
