use std::net::{Ipv4Addr, SocketAddrV4};

use socket2::{Domain, Socket, Type};
use swml_wire::{roce, switchml};

use super::{Promiscuity, program};
use crate::{Filter, OpenError, error::During, interface::Interface};

/// What a port needs of an interface whose frames the kernel sees too.
pub struct SharedInterface {
    promiscuity: Promiscuity,
    /// Sockets on this address that discard the kernel's copies of our packets, which it would
    /// otherwise answer with ICMP "port unreachable".
    sinks: Option<(Ipv4Addr, Vec<Socket>)>,
}

impl SharedInterface {
    pub fn new(interface: &Interface) -> Result<Self, OpenError> {
        Ok(Self { promiscuity: Promiscuity::new(interface)?, sinks: None })
    }

    pub fn apply(&mut self, filter: &Filter) -> Result<(), OpenError> {
        match (filter, &self.sinks) {
            (Filter::SharedAddress { ip, .. }, Some((bound, _))) if ip == bound => {}
            (&Filter::SharedAddress { ip, .. }, _) => self.sinks = Some((ip, bind_sinks(ip)?)),
            _ => self.sinks = None,
        }
        self.promiscuity.apply(filter).during("change promiscuous mode")
    }
}

fn bind_sinks(ip: Ipv4Addr) -> Result<Vec<Socket>, OpenError> {
    let new_sink = || {
        let socket = Socket::new(Domain::IPV4, Type::DGRAM, None).during("open a UDP socket")?;
        socket
            .attach_filter(&program::take_nothing())
            .during("filter a UDP socket")
            .map(|()| socket)
    };
    let sink = |port| {
        let socket = new_sink()?;
        crate::udp::bind(&socket, (ip, port).into()).map(|()| socket)
    };
    let mut sockets = match switchml::PORTS.map(sink).collect() {
        // The kernel does not answer for an address that it lacks.
        Err(OpenError::AddressNotLocal(_)) => Vec::new(),
        sockets => sockets?,
    };
    // Soft-RoCE may have this port, and then the kernel sends no ICMP either.
    let roce = SocketAddrV4::new(ip, roce::PORT).into();
    sockets.extend(Some(new_sink()?).filter(|socket| socket.bind(&roce).is_ok()));
    Ok(sockets)
}
