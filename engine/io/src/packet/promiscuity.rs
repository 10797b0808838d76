use std::io;

use socket2::Socket;

use crate::{Filter, OpenError, error::During, interface::Interface, netlink::Netlink, sys};

/// Promiscuous mode as a socket's membership, which the kernel ends when the process does.
pub struct Promiscuity {
    socket: Socket,
    netlink: Netlink,
    index: u32,
    is_on: bool,
}

impl Promiscuity {
    pub fn new(interface: &Interface) -> Result<Self, OpenError> {
        let socket = super::new_socket()?;
        let netlink = Netlink::open().during("open a netlink socket")?;
        Ok(Self { socket, netlink, index: interface.index, is_on: false })
    }

    pub fn apply(&mut self, filter: &Filter) -> io::Result<()> {
        let wanted = filter.needs_promiscuity(Interface::by_index(&self.netlink, self.index)?.mac);
        if wanted != self.is_on {
            let membership = libc::packet_mreq {
                mr_ifindex: self.index as i32,
                mr_type: libc::PACKET_MR_PROMISC as u16,
                mr_alen: 0,
                mr_address: [0; 8],
            };
            let change =
                if wanted { libc::PACKET_ADD_MEMBERSHIP } else { libc::PACKET_DROP_MEMBERSHIP };
            sys::set_option(&self.socket, libc::SOL_PACKET, change, &membership)?;
            self.is_on = wanted;
        }
        Ok(())
    }
}
