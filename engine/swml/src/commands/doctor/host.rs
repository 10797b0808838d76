//! Checks of the kernel, this process's privileges, and memory.

use caps::Capability::{self, *};
use swml_config::DEFAULT_RING_SIZE;
use swml_io::Backend;

use super::{
    facts::Facts,
    finding::{Finding, Level::*, quoted},
    mode::{Mode, Settings},
};

pub fn examine(facts: &Facts) -> Vec<Finding> {
    let checks = [kernel, capabilities, memlock, socket_buffers, cores, numa, bridge];
    checks.iter().filter_map(|check| check(facts)).collect()
}

fn kernel(facts: &Facts) -> Option<Finding> {
    let (release, is_xdp) = (&facts.kernel, facts.backend == Backend::AfXdp);
    let lacks = |what| format!("Linux {release} {what}: upgrade it, or use --backend af-packet");
    Some(match facts.kernel_version() {
        version if is_xdp && version < (5, 9) => Problem.of("kernel", lacks("is older than 5.9")),
        _ if is_xdp && !facts.has_af_xdp => {
            Problem.of("kernel", lacks("was built without CONFIG_XDP_SOCKETS"))
        }
        version if version < (5, 0) => {
            Warning.of("kernel", format!("Linux {release} is older than 5.0: upgrade it"))
        }
        _ => Fine.of("kernel", format!("Linux {release}")),
    })
}

fn capabilities(facts: &Facts) -> Option<Finding> {
    const CHECK: &str = "capabilities";
    let needed: &[Capability] = match facts.backend {
        Backend::AfXdp if facts.in_user_namespace => {
            let detail =
                "BPF does not work in a user namespace: leave it, or use --backend af-packet";
            return Some(Problem.of(CHECK, detail));
        }
        Backend::AfXdp => &[CAP_NET_ADMIN, CAP_NET_RAW, CAP_BPF],
        Backend::AfPacket => &[CAP_NET_RAW],
        Backend::Dpdk => return None,
        Backend::Udp => return Some(Fine.of(CHECK, "the udp back end needs none")),
    };
    let has = |capability: &Capability| {
        facts.capabilities.contains(capability)
            || *capability == CAP_BPF && facts.capabilities.contains(&CAP_SYS_ADMIN)
    };
    let missing: Vec<_> =
        needed.iter().filter(|needed| !has(needed)).map(|c| c.to_string()).collect();
    let needed = needed.iter().map(|c| c.to_string()).collect::<Vec<_>>();
    if missing.is_empty() {
        return Some(Fine.of(CHECK, needed.join(", ")));
    }
    let grant = format!(
        "setcap {},cap_ipc_lock+ep {}",
        needed.join(",").to_lowercase(),
        quoted(&facts.program)
    );
    Some(
        Problem
            .of(CHECK, format!("missing {}: run as root, or grant them", missing.join(", ")))
            .fix(grant),
    )
}

fn memlock(facts: &Facts) -> Option<Finding> {
    let nic = facts.nic.as_ref().filter(|_| facts.backend == Backend::AfXdp)?;
    let is_zero_copy = Settings::best(facts, nic).mode(facts, nic) == Mode::ZeroCopy;
    let needed = facts.locked_mebibytes(nic, is_zero_copy);
    if facts.can_lock(needed) {
        return Some(Fine.of("memlock", format!("{needed} MiB of packet buffers can be locked")));
    }
    // The daemon falls back on copy mode, which needs less.
    let level = if facts.can_lock(facts.locked_mebibytes(nic, false)) { Warning } else { Problem };
    let limit = facts.memlock_bytes >> 20;
    let detail = format!("the limit is {limit} MiB, and packet buffers need {needed} MiB");
    Some(level.of("memlock", detail).fix("ulimit -l unlimited"))
}

fn socket_buffers(facts: &Facts) -> Option<Finding> {
    let limit = facts.rmem_max.filter(|_| facts.backend == Backend::Udp)?;
    let wanted = swml_io::udp_buffer_len(DEFAULT_RING_SIZE);
    let is_exempt = facts.capabilities.contains(&CAP_NET_ADMIN) && !facts.in_user_namespace;
    Some(if is_exempt || limit >= wanted {
        Fine.of("buffers", format!("each socket can hold {DEFAULT_RING_SIZE} packets"))
    } else {
        Warning
            .of(
                "buffers",
                format!("sockets are limited to {limit} B, so large windows may lose packets"),
            )
            .fix(format!("sysctl -w net.core.rmem_max={wanted} net.core.wmem_max={wanted}"))
    })
}

fn cores(facts: &Facts) -> Option<Finding> {
    let is_missing =
        |core: &&usize| !facts.online_cores.is_empty() && !facts.online_cores.contains(core);
    let core = facts.cores.iter().find(is_missing)?;
    Some(
        Problem.of(
            "cores",
            format!("core {core} does not exist: give --cores some that `lscpu` lists"),
        ),
    )
}

fn numa(facts: &Facts) -> Option<Finding> {
    let Some((node, local)) = facts.pci.as_ref().and_then(|pci| pci.node.as_ref()) else {
        return Some(Fine.of("numa", "the device is on no particular node"));
    };
    Some(match facts.poll_cores().iter().find(|core| !local.contains(core)) {
        None => Fine.of("numa", format!("the poll cores are on node {node}, with the NIC")),
        Some(core) => {
            let better = local[local.len().saturating_sub(facts.core_count())..]
                .iter()
                .map(usize::to_string);
            let better = better.collect::<Vec<_>>().join(",");
            Warning.of(
                "numa",
                format!("core {core} is not on node {node} with the NIC: use --cores {better}"),
            )
        }
    })
}

fn bridge(facts: &Facts) -> Option<Finding> {
    let detail =
        "a Linux bridge here would drop the stock DPDK worker's frames, for their checksums";
    facts
        .bridge_filters
        .then(|| Note.of("bridge", detail).fix("sysctl -w net.bridge.bridge-nf-call-iptables=0"))
}
