//! A worker's protocol, with frames in place of its sockets.

use std::{net::Ipv4Addr, time::Duration};

use fastrand::Rng;
use swml_switch::{MemberSpec, QueuePairSpec};
use swml_wire::{
    Datagram, HeaderTemplate, MacAddr, Route, Transport, UdpPorts,
    roce::{MASK_24, SwitchQpn},
    switchml,
};
use swml_worker_core::{
    Error,
    tofino::{
        Exchange,
        roce::{Connection, Queues, Registration},
        udp,
    },
};

use crate::{call::Slice, scenario::Scenario};

pub const SWITCH_IP: Ipv4Addr = Ipv4Addr::new(198, 18, 1, 254);
pub const SWITCH_MAC: MacAddr = MacAddr::from_u64(0x0200_0000_01fe);
const FIRST_UDP_PORT: u16 = 4000;
/// This is far longer than any wait that loss alone can cause.
const TIMEOUT: Duration = Duration::from_secs(60);
/// Launches that must fail use this one, so that they spend less time retransmitting.
const SHORT_TIMEOUT: Duration = Duration::from_millis(700);

enum Framing {
    Udp { template: HeaderTemplate, ports: Vec<u16> },
    Roce(Queues),
}

pub struct Rank {
    pub exchange: Exchange,
    framing: Framing,
    /// The values of the current call, or else of the last.
    pub slice: Slice,
}

impl Rank {
    /// The rank, and what it would have registered. Ranks share hosts in pairs.
    pub fn new(scenario: &Scenario, rank: usize, rng: &mut Rng) -> (Self, MemberSpec) {
        let (plan, host) = (scenario.plan(), rank as u8 / 2 + 1);
        let route = Route {
            source_mac: MacAddr::from_u64(0x0200_0000_0000 | u64::from(host)),
            destination_mac: SWITCH_MAC,
            vlan: None,
            source_ip: Ipv4Addr::new(198, 18, 0, host),
            destination_ip: SWITCH_IP,
            dscp: 0,
        };
        let mut member = MemberSpec::udp(route.source_ip);
        let framing = if scenario.is_roce {
            // The PSNs of both directions wrap early in the launch.
            let own = Registration::new(rank, rng.u32(..), MASK_24 - rng.u32(..12));
            let pair = |qpn| Some(QueuePairSpec { qpn, psn: own.first_psn });
            member.rkey = own.rkey;
            member.queue_pairs = (own.first_qpn..).take(plan.channels).map(pair).collect();
            let peers = (0..plan.channels as u16).map(|queue| Connection {
                qpn: SwitchQpn { rank: rank as u8, queue }.number(),
                psn: MASK_24 - rng.u32(..12),
                partition: 0xffff,
            });
            Framing::Roce(Queues::new(plan, route, own, peers))
        } else {
            let first = FIRST_UDP_PORT + (rank * scenario.udp_ports) as u16;
            member.source_ports = (first..).take(scenario.udp_ports).collect();
            let template = HeaderTemplate::new(&route, Transport::Udp);
            Framing::Udp { template, ports: member.source_ports.clone() }
        };
        let timeout = if scenario.trouble.is_some() { SHORT_TIMEOUT } else { TIMEOUT };
        let mut exchange = Exchange::new(plan, timeout);
        exchange.set_cores(scenario.cores, if scenario.is_roce { 1 } else { scenario.stripe });
        (Self { exchange, framing, slice: Slice::Integers(Vec::new()) }, member)
    }

    pub fn begin(&mut self, input: &Slice, now: Duration) {
        self.slice = input.clone();
        self.exchange.begin(&self.slice.values(), now);
    }

    /// The frames to send now, each with the number of its flow.
    pub fn due_frames(&mut self, now: Duration) -> Vec<(usize, Vec<u8>)> {
        let (values, mut frames) = (self.slice.values(), Vec::new());
        while let Some(request) = self.exchange.next_request(&values, now) {
            match &mut self.framing {
                Framing::Udp { template, ports } => {
                    let flow = request.channel % ports.len();
                    let mut datagram = vec![0; udp::datagram_len(self.exchange.plan().payload)];
                    udp::write(&self.exchange, &request, &values, &mut datagram);
                    let (source, destination) = (ports[flow], *switchml::PORTS.start());
                    frames.push((flow, template.wrap(UdpPorts { source, destination }, &datagram)));
                }
                Framing::Roce(queues) => {
                    let send = &mut |frame: &[u8]| frames.push((request.channel, frame.to_vec()));
                    queues.write(&self.exchange, &request, &values, send);
                }
            }
        }
        frames
    }

    /// Takes any frame that reached this rank's host.
    pub fn receive(&mut self, frame: &[u8], now: Duration) -> Result<(), Error> {
        let values = &mut self.slice.values();
        match &mut self.framing {
            Framing::Roce(queues) => queues.read(&mut self.exchange, frame, values, now),
            Framing::Udp { ports, .. } => match Datagram::in_frame(frame).unwrap() {
                datagram if ports.contains(&datagram.ports.destination) => {
                    udp::read(&mut self.exchange, datagram.payload, values, now)
                }
                _ => Ok(()),
            },
        }
    }
}

/// The ranks on the host that a frame from the switch is for. On shaped links each has its own.
pub fn addressees(frame: &[u8], scenario: &Scenario) -> std::ops::Range<usize> {
    let Datagram { destination, ports, .. } = Datagram::in_frame(frame).unwrap();
    if scenario.shaping.is_none() {
        let first = usize::from(destination.octets()[3] - 1) * 2;
        return first..scenario.hosts.len().min(first + 2);
    }
    let rank = match scenario.is_roce {
        true => usize::from(ports.source as u8),
        false => usize::from(ports.destination - FIRST_UDP_PORT) / scenario.udp_ports,
    };
    rank..rank + 1
}
