//! Two hosts and a cable, made of network namespaces that have no name and so end with the demo.

use std::{
    fs::{self, File},
    io,
    net::Ipv4Addr,
    os::fd::AsRawFd,
};

use anyhow::{Context, Result};
use nix::{
    libc,
    sched::{CloneFlags, setns, unshare},
    unistd::{getegid, geteuid},
};
use swml_io::{
    interface::Interface,
    netlink::{Netlink, link_header, push_attribute},
};

/// The name of the cable's end on both hosts.
pub const INTERFACE: &str = "swml0";
pub const SWITCH_IP: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 254);
const WORKERS_IP: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
const PREFIX_LEN: u8 = 24;
const VETH_INFO_PEER: u16 = 1;

/// A network namespace.
pub struct Host(File);

pub struct Network {
    pub switch: Host,
    pub workers: Host,
}

impl Host {
    fn current() -> io::Result<Self> {
        File::open("/proc/thread-self/ns/net").map(Self)
    }

    /// Makes a host, and enters it.
    fn create() -> Result<Self> {
        unshare(CloneFlags::CLONE_NEWNET).context("cannot create a network namespace")?;
        bring_up("lo")?;
        Ok(Self::current()?)
    }

    /// Moves this thread here, with the threads and processes that it starts from now on.
    pub fn enter(&self) -> Result<()> {
        setns(&self.0, CloneFlags::CLONE_NEWNET).context("cannot enter a network namespace")
    }
}

impl Network {
    /// On failure, this thread still has a loopback interface that works.
    pub fn create() -> Result<Self> {
        let original = Host::current().context("cannot read /proc")?;
        Self::connect_hosts().inspect_err(|_| drop(original.enter()))
    }

    /// Does what [`Network::create`] does, without privileges. The process must have only one thread.
    pub fn create_as_user() -> Result<Self> {
        become_root_of_a_user_namespace()
            .and_then(|()| Self::connect_hosts())
            .context("this system keeps user namespaces from this user, so run the demo as root")
    }

    fn connect_hosts() -> Result<Self> {
        let switch = Host::create()?;
        let workers = Host::create()?;
        add_veth(&switch).context("cannot create a veth pair")?;
        for (host, ip) in [(&switch, SWITCH_IP), (&workers, WORKERS_IP)] {
            host.enter()?;
            add_address(bring_up(INTERFACE)?, ip).context("cannot add an address")?;
        }
        Ok(Self { switch, workers })
    }
}

fn become_root_of_a_user_namespace() -> Result<()> {
    let (user, group) = (geteuid(), getegid());
    unshare(CloneFlags::CLONE_NEWUSER).context("cannot create a user namespace")?;
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("0 {user} 1"))?;
    Ok(fs::write("/proc/self/gid_map", format!("0 {group} 1"))?)
}

fn add_veth(far_end: &Host) -> io::Result<()> {
    let named_link = || {
        let mut link = link_header(0, 0);
        push_attribute(&mut link, libc::IFLA_IFNAME, INTERFACE.as_bytes());
        link
    };
    let (mut link, mut peer, mut info, mut data) = (named_link(), named_link(), vec![], vec![]);
    push_attribute(&mut peer, libc::IFLA_NET_NS_FD, &far_end.0.as_raw_fd().to_ne_bytes());
    push_attribute(&mut data, VETH_INFO_PEER, &peer);
    push_attribute(&mut info, libc::IFLA_INFO_KIND, b"veth");
    push_attribute(&mut info, libc::IFLA_INFO_DATA, &data);
    push_attribute(&mut link, libc::IFLA_LINKINFO, &info);
    Netlink::open()?.request(libc::RTM_NEWLINK, libc::NLM_F_CREATE, &link).map(drop)
}

/// Returns the interface's index.
fn bring_up(name: &str) -> Result<u32> {
    let index = Interface::find(name)?.index;
    let up = link_header(index, libc::IFF_UP as u32);
    let outcome = Netlink::open()?.request(libc::RTM_SETLINK, 0, &up);
    outcome.map(|_| index).with_context(|| format!("cannot bring {name} up"))
}

fn add_address(index: u32, ip: Ipv4Addr) -> io::Result<()> {
    let mut address = vec![libc::AF_INET as u8, PREFIX_LEN, 0, libc::RT_SCOPE_UNIVERSE];
    address.extend(index.to_ne_bytes());
    push_attribute(&mut address, libc::IFA_LOCAL, &ip.octets());
    Netlink::open()?.request(libc::RTM_NEWADDR, 0, &address).map(drop)
}
