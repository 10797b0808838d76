//! What `listen` tells the other nodes. It runs before the plugin learns which node is which.

use std::net::{Ipv4Addr, TcpListener};

use ipnet::{IpNet, Ipv4Net};
use swml_worker::networks::{PackedNet, pack, unpack};

use crate::{abi::HANDLE_BYTES, devices::Device};

/// It changes with the layout of a handle, or of the star's messages.
const MAGIC: [u8; 8] = *b"swmlstr1";
const MAX_ADDRESSES: usize = 16;

/// NCCL does not align it.
#[repr(C)]
pub struct Handle {
    magic: [u8; 8],
    pub secret: [u8; 8],
    port: [u8; 2],
    /// The unused ones are zero.
    addresses: [PackedNet; MAX_ADDRESSES],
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

    pub fn nets(&self) -> Vec<Ipv4Net> {
        self.addresses.iter().filter_map(unpack).filter(|it| !it.addr().is_unspecified()).collect()
    }
}

/// Every node opens one, since any may turn out to be the hub.
pub struct Listener {
    /// NCCL forgets a listener after a failure, so forming the star takes the socket away.
    pub socket: Option<TcpListener>,
}

impl Listener {
    pub fn open() -> Self {
        let socket = TcpListener::bind((Ipv4Addr::UNSPECIFIED, 0)).ok();
        Self { socket: socket.filter(|it| it.set_nonblocking(true).is_ok()) }
    }

    pub fn handle(&self) -> Handle {
        let port = self.socket.as_ref().and_then(|it| it.local_addr().ok()).map(|it| it.port());
        let (secret, port) = (swml_io::random().to_be_bytes(), port.unwrap_or(0).to_be_bytes());
        let mut addresses = [PackedNet::default(); MAX_ADDRESSES];
        let nets = Device::all().iter().filter_map(|device| match device.address {
            IpNet::V4(net) => Some(pack(net)),
            IpNet::V6(_) => None,
        });
        addresses.iter_mut().zip(nets).for_each(|(place, net)| *place = net);
        Handle { magic: MAGIC, secret, port, addresses }
    }
}
