//! The generator's job. All ranks share one IP address, and differ in UDP port or queue pair.

use std::net::Ipv4Addr;

use anyhow::{Context, Result};
use swml_proto::{RdmaSessionRequest, UdpSessionRequest, session_client::SessionClient};
use swml_wire::{MacAddr, PayloadSize, Transport};

use super::{
    Format,
    named::{self, Streams},
};

/// Packets in flight from all workers together. They fit any back end's ring.
const IN_FLIGHT: u16 = 960;
/// The worker's end of each slot's queue pair is this plus the slot.
pub const FIRST_QPN: u32 = 0x100;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Peer {
    Switch,
    Echo,
}

#[derive(Clone, Copy, Debug)]
pub struct Job {
    pub backend: &'static str,
    pub peer: Peer,
    pub transport: Transport,
    pub format: Format,
    pub workers: u8,
    pub slots: u16,
    /// The generator loses this share of its requests, and of the replies.
    pub loss: f64,
}

impl Job {
    /// Returns a job that sends 1024 B payloads over UDP to the switch, with no loss.
    pub fn new(backend: &'static str, workers: u8) -> Self {
        let size = PayloadSize::from_bytes(1024).expect("a payload size");
        let slots = IN_FLIGHT / u16::from(workers);
        Self {
            backend,
            peer: Peer::Switch,
            transport: Transport::Udp,
            format: Format::Tofino(size),
            workers,
            slots,
            loss: 0.0,
        }
    }

    /// Rank `r` sends `r + 1` times a sequence, so the sum is this many times that.
    pub fn sum_factor(&self) -> u32 {
        let workers = u32::from(self.workers);
        workers * (workers + 1) / 2
    }

    /// Registers every rank, each with its UDP port, and returns the switch's addresses.
    pub fn register(
        &mut self,
        controller: &str,
        ip: Ipv4Addr,
        ports: &[u16],
    ) -> Result<(MacAddr, Ipv4Addr, Option<Streams>)> {
        let Format::Tofino(size) = self.format else {
            let (mac, ip, streams) = named::join(self, controller, ip)?;
            return Ok((mac, ip, Some(streams)));
        };
        let (num_workers, ipv4, packet_size) = (self.workers.into(), ip.into(), size.code().into());
        let register = async {
            let client = SessionClient::connect(format!("http://{controller}")).await;
            let mut client =
                client.with_context(|| format!("cannot reach the controller at {controller}"))?;
            let mut switch = (0, 0);
            for (rank, &port) in (0..).zip(ports) {
                switch = match self.transport {
                    Transport::Udp => {
                        let request = UdpSessionRequest {
                            rank,
                            num_workers,
                            ipv4,
                            packet_size,
                            source_ports: vec![port.into()],
                            ..Default::default()
                        };
                        let reply = client.udp_session(request).await?.into_inner();
                        (reply.mac, reply.ipv4)
                    }
                    Transport::Roce => {
                        let qpns: Vec<_> = (FIRST_QPN..).take(self.slots.into()).collect();
                        let (psns, message_size) = (vec![0; qpns.len()], size.bytes() as u32);
                        let request = RdmaSessionRequest {
                            rank,
                            num_workers,
                            ipv4,
                            packet_size,
                            message_size,
                            qpns,
                            psns,
                            ..Default::default()
                        };
                        let reply = client.rdma_session(request).await?.into_inner();
                        (reply.mac, reply.ipv4)
                    }
                };
            }
            Ok((MacAddr::from_u64(switch.0), switch.1.into(), None))
        };
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(register)
    }
}
