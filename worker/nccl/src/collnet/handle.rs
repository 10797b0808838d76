//! What `listen` tells the other nodes. It runs before the plugin learns which node is which.

use std::net::TcpListener;

use ipnet::IpNet;
use swml_io::interface::Interface;
use swml_worker::networks::{pack, unpack};

use crate::{abi::HANDLE_BYTES, devices::Device};

/// It changes with the layout of a handle, or of the star's messages.
const MAGIC: [u8; 8] = *b"swmlstr2";
/// This holds 22 addresses of IPv4, or 6 of IPv6.
const ADDRESS_BYTES: usize = 110;

/// NCCL does not align it.
#[repr(C)]
pub struct Handle {
    magic: [u8; 8],
    pub secret: [u8; 8],
    port: [u8; 2],
    /// Packed addresses, and then zeros.
    addresses: [u8; ADDRESS_BYTES],
}

const _: () = assert!(size_of::<Handle>() <= HANDLE_BYTES);

impl Handle {
    pub fn is_ours(&self) -> bool {
        self.magic == MAGIC
    }

    /// It is 0 if the node cannot listen.
    pub fn port(&self) -> u16 {
        u16::from_be_bytes(self.port)
    }

    pub fn nets(&self) -> Vec<IpNet> {
        unpack(&self.addresses)
    }
}

/// Every node opens one, since any may turn out to be the hub.
pub struct Listener {
    /// NCCL forgets a listener after a failure, so forming the star takes the socket away.
    pub socket: Option<TcpListener>,
}

impl Listener {
    pub fn open() -> Self {
        let socket = swml_io::wildcard::tcp(0).ok();
        Self { socket: socket.filter(|it| it.set_nonblocking(true).is_ok()) }
    }

    pub fn handle(&self) -> Handle {
        let port = self.socket.as_ref().and_then(|it| it.local_addr().ok()).map(|it| it.port());
        let (secret, port) = (swml_io::random().to_be_bytes(), port.unwrap_or(0).to_be_bytes());
        let (mut addresses, packed) = ([0; _], pack(own_nets(), ADDRESS_BYTES));
        addresses[..packed.len()].copy_from_slice(&packed);
        Handle { magic: MAGIC, secret, port, addresses }
    }
}

/// An address for each of NCCL's devices. NCCL can use a link-local one, which a share cannot, and
/// another of the same interface then stands in for it.
fn own_nets() -> Vec<IpNet> {
    let usable = |device: &Device| match device.address {
        IpNet::V6(net) if net.addr().is_unicast_link_local() => {
            Interface::find(device.name.to_str().ok()?).ok()?.nets().next()
        }
        net => Some(net),
    };
    Device::all().iter().filter_map(usable).collect()
}
