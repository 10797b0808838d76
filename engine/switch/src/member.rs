//! What a core knows of a rank: how it registered, and the way back to it.

use std::net::IpAddr;

use swml_wire::{Ethernet, HeaderTemplate, MacAddr, Route, Transport, UdpPorts, native::Ticket};

use crate::{
    MemberCounters, Nanos, PortId, Recipient, Settings, Steering,
    arrival::{Arrival, IpVersion, Sender},
    flows::Flows,
    queue_pair::{QueuePair, QueuePairSpec},
};

/// A rank, as it registered.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MemberSpec {
    pub ip: IpAddr,
    /// The UDP ports that it sends from. If empty, all of `ip` is this rank's.
    pub source_ports: Vec<u16>,
    pub rkey: u32,
    /// RoCE has an entry for each of the job's queues, which is `None` until it is connected.
    pub queue_pairs: Vec<Option<QueuePairSpec>>,
}

impl MemberSpec {
    pub fn udp(ip: impl Into<IpAddr>) -> Self {
        Self { ip: ip.into(), source_ports: Vec::new(), rkey: 0, queue_pairs: Vec::new() }
    }
}

/// The way back to a worker, learned from its own packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct NextHop {
    pub port: PortId,
    pub mac: MacAddr,
    pub vlan: Option<u16>,
    pub dscp: u8,
}

impl NextHop {
    #[inline(always)]
    pub fn of(arrival: &Arrival<'_, impl IpVersion>) -> Option<Self> {
        let link = Ethernet::parse(arrival.frame).ok()?;
        let dscp = arrival.datagram.dscp();
        Some(Self { port: arrival.port, mac: link.source, vlan: link.vlan, dscp })
    }

    /// A reply comes from the address that was called.
    pub fn route(&self, switch: MacAddr, [called, worker]: [IpAddr; 2]) -> Route<IpAddr> {
        Route {
            source_mac: switch,
            destination_mac: self.mac,
            vlan: self.vlan,
            source_ip: called,
            destination_ip: worker,
            dscp: self.dscp,
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct ReturnPath {
    pub hop: NextHop,
    pub template: HeaderTemplate,
}

/// One core's part of a rank.
pub(crate) struct Member {
    pub ip: IpAddr,
    pub rkey: u32,
    /// A slot completes on the core that saw all of its packets, so that core knows every path.
    pub path: Option<ReturnPath>,
    /// What a request must show to prove that the rank is at `ip`, and whether one has.
    pub ticket: Option<Ticket>,
    pub is_proven: bool,
    /// The queue pairs that this core owns.
    pub queue_pairs: Box<[QueuePair]>,
    /// When each of them may next get a CNP. It is kept apart from what every packet touches.
    pub next_cnp: Box<[Nanos]>,
    pub counters: MemberCounters,
}

impl Member {
    pub fn new(spec: &MemberSpec, steering: Steering) -> Self {
        let owned = spec.queue_pairs.iter().skip(steering.core).step_by(steering.cores);
        Self {
            ip: spec.ip,
            rkey: spec.rkey,
            path: None,
            ticket: None,
            is_proven: false,
            next_cnp: vec![0; owned.len()].into(),
            queue_pairs: owned.map(|&peer| QueuePair::new(peer)).collect(),
            counters: MemberCounters::default(),
        }
    }

    /// Whether replies go back the way that `arrival` came.
    #[inline(always)]
    pub fn follows(&self, arrival: &Arrival<'_, impl IpVersion>) -> bool {
        self.path.as_ref().is_some_and(|path| {
            Some(path.hop) == NextHop::of(arrival)
                && path.template.addresses() == arrival.way_back()
        })
    }

    /// Has replies follow the path of `arrival`, and later frames of its flow skip this.
    #[inline(never)]
    pub fn learn_flow(
        &mut self,
        arrival: &Arrival<'_, impl IpVersion>,
        sender: Sender,
        flows: &mut Flows,
        settings: &Settings,
        transport: Transport,
    ) {
        let Some(hop) = NextHop::of(arrival) else { return };
        if !self.follows(arrival) {
            // A flow on the old path must be able to turn the replies back.
            flows.forget_all();
            self.reroute(hop, arrival.datagram.destination.into(), settings, transport);
        }
        flows.insert(arrival, sender);
    }

    #[cold]
    pub fn reroute(
        &mut self,
        hop: NextHop,
        called: IpAddr,
        settings: &Settings,
        transport: Transport,
    ) {
        let route = hop.route(settings.address.mac, [called, self.ip]);
        self.path = Some(ReturnPath { hop, template: HeaderTemplate::new(&route, transport) });
        settings.mac_table.learn(hop.mac, hop.port);
    }
}

/// Yields those of `members` that have a path, and counts a reply with `value_bytes` for each.
/// `ports` has the source and the destination port for each member.
#[inline(always)]
pub(crate) fn recipients_among<'a>(
    members: &'a mut [Option<Member>],
    ports: &'a [[u16; 2]],
    value_bytes: usize,
) -> impl Iterator<Item = Recipient<'a>> {
    recipients_if(members, ports, value_bytes, |_, _| true)
}

/// The same, for those that `is_wanted` picks by their index and themselves.
#[inline(always)]
pub(crate) fn recipients_if<'a>(
    members: &'a mut [Option<Member>],
    ports: &'a [[u16; 2]],
    value_bytes: usize,
    is_wanted: impl Fn(usize, &Member) -> bool,
) -> impl Iterator<Item = Recipient<'a>> {
    let each = members.iter_mut().zip(ports).enumerate();
    each.filter_map(move |(at, (member, &[source, destination]))| {
        let member = member.as_mut().filter(|member| is_wanted(at, member))?;
        let Member { path: Some(path), counters, .. } = member else { return None };
        counters.totals.replies += 1;
        counters.totals.tx_value_bytes += value_bytes as u64;
        let ports = UdpPorts { source, destination };
        Some(Recipient { port: path.hop.port, template: &mut path.template, ports })
    })
}
