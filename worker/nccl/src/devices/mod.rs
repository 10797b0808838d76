//! The interfaces that NCCL's own sockets would use, which are the plugin's devices.

mod rdma;
pub mod settings;

use std::{
    cmp::Reverse,
    ffi::{CString, c_int},
    fs,
    net::{IpAddr, Ipv6Addr, SocketAddr, ToSocketAddrs},
    os::unix::ffi::OsStringExt,
    sync::OnceLock,
};

use ipnet::IpNet;
use nix::{
    ifaddrs::{InterfaceAddress, getifaddrs},
    net::if_::{InterfaceFlags, if_nametoindex},
    sys::socket::SockaddrStorage,
};
pub use rdma::{reason_to_step_aside, steps_aside};
use settings::NameList;
use swml_io::ethtool::Ethtool;

use crate::abi::{Failure, Status};

const MAX_DEVICES: usize = 16;
/// What NCCL assumes of a link that does not tell its speed.
const DEFAULT_MEGABITS: u32 = 10_000;

pub struct Device {
    pub name: CString,
    pub pci_path: Option<CString>,
    pub megabits: u32,
    pub address: IpNet,
    /// The interface's index, which a link-local address needs.
    scope: u32,
}

impl Device {
    /// The fastest comes first.
    pub fn all() -> &'static [Self] {
        static ALL: OnceLock<Vec<Device>> = OnceLock::new();
        ALL.get_or_init(|| {
            let mut chosen = choose();
            chosen.sort_by_cached_key(|it| Reverse(it.megabits()));
            chosen.into_iter().map(Self::new).collect()
        })
    }

    pub fn at(index: c_int) -> Result<&'static Self, Failure> {
        let device = usize::try_from(index).ok().and_then(|index| Self::all().get(index));
        device.ok_or_else(|| Status::InvalidArgument.because(format!("there is no device {index}")))
    }

    /// An address of this host's or of a peer's, as it is seen from this device.
    pub fn socket_address(&self, ip: IpAddr, port: u16) -> SocketAddr {
        let mut address = SocketAddr::new(ip, port);
        if let SocketAddr::V6(address) = &mut address
            && address.ip().is_unicast_link_local()
        {
            address.set_scope_id(self.scope);
        }
        address
    }

    /// The PCI vendor.
    pub fn vendor(&self) -> Option<u16> {
        let text = fs::read_to_string(format!("{}/vendor", self.pci_path.as_ref()?.to_str().ok()?));
        u16::from_str_radix(text.ok()?.trim().strip_prefix("0x")?, 16).ok()
    }

    fn new(candidate: Candidate) -> Self {
        let pci_path = fs::canonicalize(format!("/sys/class/net/{}/device", candidate.name)).ok();
        Self {
            pci_path: pci_path.and_then(|it| CString::new(it.into_os_string().into_vec()).ok()),
            megabits: candidate.megabits().unwrap_or(DEFAULT_MEGABITS),
            address: candidate.address,
            scope: if_nametoindex(candidate.name.as_str()).unwrap_or(0),
            name: CString::new(candidate.name).expect("it came from C"),
        }
    }
}

/// One address of an interface.
#[derive(Clone)]
struct Candidate {
    name: String,
    address: IpNet,
    is_running: bool,
}

impl Candidate {
    fn new(entry: InterfaceAddress) -> Option<Self> {
        let ip = |address: SockaddrStorage| {
            let v4 = address.as_sockaddr_in().map(|it| IpAddr::from(it.ip()));
            v4.or(address.as_sockaddr_in6().map(|it| it.ip().into()))
        };
        Some(Self {
            address: IpNet::with_netmask(ip(entry.address?)?, ip(entry.netmask?)?).ok()?,
            is_running: entry.flags.contains(InterfaceFlags::IFF_RUNNING),
            name: entry.interface_name,
        })
    }

    fn megabits(&self) -> Option<u32> {
        Ethtool::open(&self.name).ok()?.megabits_per_second()
    }
}

fn choose() -> Vec<Candidate> {
    let all: Vec<_> = getifaddrs().into_iter().flatten().filter_map(Candidate::new).collect();
    if let Some(list) = settings::text("NCCL_SOCKET_IFNAME").filter(|it| it.len() > 1) {
        return named(&all, &list);
    }
    let best = std::iter::once(named(&all, "ib"));
    let next = std::iter::once_with(|| beside_root(&all).into_iter().collect());
    let last = ["^docker,lo,virbr", "docker", "lo", "virbr"].map(|list| named(&all, list));
    best.chain(next).chain(last).find(|found| !found.is_empty()).unwrap_or_default()
}

/// The first usable address of each interface in `list`.
fn named(all: &[Candidate], list: &str) -> Vec<Candidate> {
    let (list, family) = (NameList::parse(list), settings::text("NCCL_SOCKET_FAMILY"));
    let is_usable = |ip: IpAddr| {
        let other_family = if ip.is_ipv4() { "AF_INET6" } else { "AF_INET" };
        ip != Ipv6Addr::LOCALHOST && family.as_deref() != Some(other_family)
    };
    let mut found: Vec<Candidate> = Vec::new();
    for it in all.iter().filter(|it| it.is_running && is_usable(it.address.addr())) {
        if list.admits(&it.name, None) && found.iter().all(|earlier| earlier.name != it.name) {
            found.push(it.clone());
        }
    }
    found.truncate(MAX_DEVICES);
    found
}

/// The address in the subnet of the one that `NCCL_COMM_ID` names.
fn beside_root(all: &[Candidate]) -> Option<Candidate> {
    let root = settings::text("NCCL_COMM_ID")?.to_socket_addrs().ok()?.next()?;
    all.iter().find(|it| it.address.contains(&root.ip())).cloned()
}
