//! The XDP programs that an interface has already, and who attached them.

use std::io;

use nix::libc;
use swml_io::netlink::{self, Netlink, attribute, u32_at};

use super::files::{entries, field, name_of, read};

const LINK_HEADER_LEN: usize = 16;
/// The attribute of `IFLA_XDP` for each hook's program, and iproute2's word for the hook.
const HOOKS: [(u16, &str); 3] = [(5, "xdpdrv"), (6, "xdpgeneric"), (7, "xdpoffload")];

#[derive(Clone)]
pub struct Attached {
    /// iproute2's word for the program's hook. Its plain `xdp` would name only the hook that suits
    /// the driver best.
    pub hook: &'static str,
    /// The process that holds it by a BPF link, which `ip link` cannot remove.
    pub holder: Option<String>,
}

pub fn programs(interface: u32) -> io::Result<Vec<Attached>> {
    let request = netlink::link_header(interface, 0);
    let link = Netlink::open()?.request(libc::RTM_GETLINK, 0, &request)?.concat();
    let xdp = link.get(LINK_HEADER_LEN..).and_then(|all| attribute(all, libc::IFLA_XDP));
    let on = |(key, hook)| {
        let program = u32_at(attribute(xdp?, key)?, 0);
        Some(Attached { hook, holder: holder(program, interface) })
    };
    Ok(HOOKS.into_iter().filter_map(on).collect())
}

fn holder(program: u32, interface: u32) -> Option<String> {
    let is_link = |info: String| {
        (field(&info, "prog_id"), field(&info, "ifindex")) == (Some(program), Some(interface))
    };
    let process = entries("/proc")
        .find(|process| entries(process.join("fdinfo")).filter_map(read).any(is_link))?;
    Some(format!("process {} ({})", name_of(&process), read::<String>(process.join("comm"))?))
}
