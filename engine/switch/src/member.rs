use std::{net::Ipv4Addr, ops::Range};

use swml_wire::{
    Ethernet, HeaderTemplate, MacAddr, Route, Transport,
    roce::{self, Reth, Write},
};

use crate::{
    Address, MemberCounters, Nanos, PortId, QueuePairCounters, Settings, Steering, Verdict,
    directory::Sender, flows::Flows, pipeline::Arrival,
};

/// A rank, as it registered.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MemberSpec {
    pub ip: Ipv4Addr,
    /// The UDP ports that it sends from. If empty, all of `ip` is this rank's.
    pub source_ports: Vec<u16>,
    pub rkey: u32,
    /// For RoCE, an entry for each of the job's queues: `None` until it is connected.
    pub queue_pairs: Vec<Option<QueuePairSpec>>,
}

impl MemberSpec {
    pub fn udp(ip: Ipv4Addr) -> Self {
        Self { ip, source_ports: Vec::new(), rkey: 0, queue_pairs: Vec::new() }
    }
}

/// The worker's end of a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QueuePairSpec {
    pub qpn: u32,
    /// That of the next reply.
    pub psn: u32,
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
    pub fn of(arrival: &Arrival<'_>) -> Option<Self> {
        let link = Ethernet::parse(arrival.frame).ok()?;
        let dscp = arrival.datagram.dscp();
        Some(Self { port: arrival.port, mac: link.source, vlan: link.vlan, dscp })
    }

    pub fn route(&self, switch: &Address, worker: Ipv4Addr) -> Route {
        Route {
            source_mac: switch.mac,
            destination_mac: self.mac,
            vlan: self.vlan,
            source_ip: switch.ip,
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
    pub ip: Ipv4Addr,
    pub rkey: u32,
    /// A slot completes on the core that saw all of its packets, so that core knows every path.
    pub path: Option<ReturnPath>,
    /// Only those that this core owns.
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
            next_cnp: vec![0; owned.len()].into(),
            queue_pairs: owned.map(|&peer| QueuePair::new(peer)).collect(),
            counters: MemberCounters::default(),
        }
    }

    /// Has replies follow the path of `arrival`, and later frames of its flow skip this.
    #[inline(always)]
    pub fn learn_flow(
        &mut self,
        arrival: &Arrival<'_>,
        sender: Sender,
        flows: &mut Flows,
        settings: &Settings,
        transport: Transport,
    ) {
        let Some(hop) = NextHop::of(arrival) else { return };
        if self.path.as_ref().is_none_or(|path| path.hop != hop) {
            // A flow on the old path must be able to turn the replies back.
            flows.forget_all();
            self.reroute(hop, settings, transport);
        }
        flows.insert(arrival, sender);
    }

    #[cold]
    pub fn reroute(&mut self, hop: NextHop, settings: &Settings, transport: Transport) {
        let route = hop.route(&settings.address, self.ip);
        self.path = Some(ReturnPath { hop, template: HeaderTemplate::new(&route, transport) });
        settings.mac_table.learn(hop.mac, hop.port);
    }
}

/// Both directions of an unreliable connection. Slots and sets are held as [`Reth::pool_key`]s.
pub(crate) struct QueuePair {
    pub peer: Option<QueuePairSpec>,
    newest_psn: Option<u32>,
    /// The PSN and key that continue the message being received.
    receiving: Option<(u32, u32)>,
    /// The key that continues the message being sent.
    sending: Option<u32>,
    pub counters: QueuePairCounters,
}

/// From one slot's key to the next slot's, in the same set.
const NEXT_SLOT: u32 = 2;

impl QueuePair {
    pub fn new(peer: Option<QueuePairSpec>) -> Self {
        let counters = QueuePairCounters::default();
        Self { peer, newest_psn: None, receiving: None, sending: None, counters }
    }

    /// Follows the worker's sequence, and returns the key of the packet's slot and set.
    #[inline(always)]
    pub fn receive(
        &mut self,
        psn: u32,
        write: &Write,
        slots: Range<u32>,
        reorder_safe: bool,
    ) -> Result<u32, Verdict> {
        self.counters.packets += 1;
        if reorder_safe {
            if self.newest_psn.is_some_and(|newest| roce::psn_distance(psn, newest) <= 0) {
                return Err(Verdict::LateDuplicate);
            }
            self.newest_psn = Some(psn);
        }
        let key = match (write.reth, self.receiving.take()) {
            (Some(Reth { rkey, .. }), _) => rkey,
            (None, Some((next_psn, key))) if psn == next_psn => key,
            (None, _) => {
                self.counters.sequence_violations += 1;
                return Err(Verdict::SequenceViolation);
            }
        };
        if !slots.contains(&(key >> 1)) {
            return Err(Verdict::SlotOutOfRange);
        }
        self.receiving = (!write.is_last).then(|| (roce::next_psn(psn), key + NEXT_SLOT));
        self.counters.messages += u64::from(write.is_last);
        Ok(key)
    }

    /// The QPN and PSN for a reply, unless it would not follow the one before.
    ///
    /// The worker's NIC places a packet by counting from the message's first. When a resend crosses
    /// a broadcast, sending both would put a sum at the wrong offset with no gap in the PSNs.
    #[inline(always)]
    pub fn send(&mut self, key: u32, write: &Write) -> Option<QueuePairSpec> {
        let peer =
            self.peer.as_mut().filter(|_| write.reth.is_some() || self.sending == Some(key))?;
        self.sending = (!write.is_last).then_some(key + NEXT_SLOT);
        Some(std::mem::replace(peer, QueuePairSpec { psn: roce::next_psn(peer.psn), ..*peer }))
    }
}
