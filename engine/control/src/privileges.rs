//! Capabilities. They belong to a thread, and new threads inherit them.

use caps::{CapSet, Capability, CapsHashSet, errors::CapsError};
use swml_config::Settings;
use swml_io::Backend;

/// Gives up every capability. Call it once ports and files are open, before threads start.
///
/// Those needed to change a filter or to open a port again stay permitted, and are raised only then.
pub fn drop_capabilities(settings: &Settings) -> Result<(), CapsError> {
    use Capability::*;
    let mut kept: CapsHashSet = caps::read(None, CapSet::Permitted)?;
    // Older container runtimes cannot grant CAP_BPF, and the kernel takes CAP_SYS_ADMIN for it.
    let bpf = if kept.contains(&CAP_BPF) { CAP_BPF } else { CAP_SYS_ADMIN };
    let needed: &[_] = match settings.backend {
        Backend::AfXdp => &[bpf, CAP_PERFMON, CAP_NET_ADMIN, CAP_NET_RAW, CAP_IPC_LOCK],
        Backend::AfPacket => &[CAP_NET_ADMIN, CAP_NET_RAW],
        Backend::Dpdk => &[CAP_NET_ADMIN],
        Backend::Udp => &[],
    };
    kept.retain(|capability| needed.contains(capability));
    caps::clear(None, CapSet::Effective)?;
    caps::clear(None, CapSet::Inheritable)?;
    caps::set(None, CapSet::Permitted, &kept)
}

/// Runs `action` with the capabilities that were kept. If they cannot be raised, it fails and says so.
pub(crate) fn with_capabilities<T>(action: impl FnOnce() -> T) -> T {
    let before = caps::read(None, CapSet::Effective).unwrap_or_default();
    caps::read(None, CapSet::Permitted)
        .and_then(|kept| caps::set(None, CapSet::Effective, &kept))
        .ok();
    let outcome = action();
    caps::set(None, CapSet::Effective, &before)
        .expect("a thread can always lower its capabilities");
    outcome
}
