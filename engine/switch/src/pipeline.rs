//! Takes a frame in, and finds out what kind it is.

use std::{net::Ipv4Addr, sync::Arc};

use swml_wire::{Ethernet, Ipv4, MacAddr, roce, switchml};

use crate::{
    Directory, MAX_JOBS, Nanos, Output, PortId, Settings, Strangers, Verdict, Verdicts,
    arrival::{Arrival, Sender},
    bridge,
    flows::Flows,
    job::Job,
    member::Member,
    observe::Observer,
    responder,
};

/// One core's share of the switch.
pub struct Pipeline {
    pub(crate) settings: Settings,
    pub(crate) directory: Arc<Directory>,
    pub(crate) jobs: Box<[Option<Job>]>,
    pub(crate) flows: Flows,
    pub(crate) now: Nanos,
    pub verdicts: Verdicts,
    pub strangers: Strangers,
    pub observer: Option<Observer>,
}

impl Pipeline {
    pub fn new(settings: Settings) -> Self {
        Self {
            settings,
            directory: Arc::default(),
            jobs: (0..MAX_JOBS).map(|_| None).collect(),
            flows: Flows::new(),
            now: 0,
            verdicts: Verdicts::default(),
            strangers: Strangers::default(),
            observer: None,
        }
    }

    /// Sets the arrival time of the frames that follow. Once a burst is often enough.
    #[inline]
    pub fn set_time(&mut self, now: Nanos) {
        self.now = now;
    }

    /// Takes one frame to its verdict, and counts it.
    #[inline(always)]
    pub fn process(&mut self, port: PortId, frame: &[u8], out: &mut impl Output) -> Verdict {
        let verdict = match self.flows.find(port, frame) {
            Some((arrival, sender)) if arrival.datagram.ports.destination == roce::PORT => {
                self.receive_roce(port, frame, arrival.datagram.packet, Some(sender), out)
            }
            Some((arrival, sender)) => self.receive_udp(&arrival, Some(sender), out),
            None => self.classify(port, frame, out),
        };
        self.verdicts.count(verdict);
        verdict
    }

    #[inline(never)]
    fn classify(&mut self, port: PortId, frame: &[u8], out: &mut impl Output) -> Verdict {
        if let Ok(link) = Ethernet::parse(frame)
            && link.ether_type == Ethernet::IPV4
            && let Ok(ip) = Ipv4::parse(link.payload)
            && ip.destination == self.settings.address.ip
            && self.is_our_mac(port, link.destination)
            && let Ok(datagram) = ip.datagram()
        {
            if switchml::PORTS.contains(&datagram.ports.destination) {
                return self.receive_udp(&Arrival { port, frame, datagram }, None, out);
            }
            if datagram.ports.destination == roce::PORT {
                let verdict = self.receive_roce(port, frame, datagram.packet, None, out);
                if datagram.met_congestion() {
                    self.send_cnp(&Arrival { port, frame, datagram }, verdict, out);
                }
                return verdict;
            }
        }
        self.receive_other(port, frame, out)
    }

    /// Where the kernel has the switch's IP, it answers ARP with the MAC of the port that asked.
    #[inline(always)]
    fn is_our_mac(&self, port: PortId, mac: MacAddr) -> bool {
        let Settings { address, host_port, port_macs, .. } = &self.settings;
        mac == address.mac
            || ((address.is_shared || host_port.is_some()) && mac == port_macs[usize::from(port)])
    }

    /// Everything that is not aggregated.
    #[cold]
    fn receive_other(&mut self, port: PortId, frame: &[u8], out: &mut impl Output) -> Verdict {
        let Ok(link) = Ethernet::parse(frame) else { return Verdict::Truncated };
        let address = self.settings.address;
        self.settings.mac_table.learn(link.source, port);
        if let Some(verdict) = responder::answer_arp(&address, port, &link, out) {
            return verdict;
        }

        let ip = Ipv4::parse(link.payload).ok().filter(|_| link.ether_type == Ethernet::IPV4);
        if let Some(ip) = ip.filter(|ip| ip.destination == address.ip) {
            let datagram = ip.datagram();
            let source_port = datagram.ok().map(|datagram| datagram.ports.source);
            if !self.is_our_mac(port, link.destination) {
                return self.count_drop(ip.source, source_port, Verdict::WrongMac);
            }
            if let Some(verdict) = responder::answer_ping(&address, port, &link, out) {
                return verdict;
            }
            match datagram.map_err(Verdict::from) {
                Ok(_) | Err(Verdict::UnknownService) if self.settings.host_port.is_some() => {}
                Ok(_) | Err(Verdict::UnknownService) => return Verdict::UnknownService,
                Err(verdict) => return self.count_drop(ip.source, None, verdict),
            }
        }
        bridge::forward(&self.settings, port, link.destination, frame, out)
    }

    /// Counts a drop against the rank at its source address, so that a stuck job can name the cause.
    #[cold]
    pub(crate) fn count_drop(
        &mut self,
        ip: Ipv4Addr,
        port: Option<u16>,
        verdict: Verdict,
    ) -> Verdict {
        let now = self.now;
        match self.directory.suspect(ip, port).and_then(|sender| self.member(sender)) {
            Some(member) => member.counters.heard(verdict, now),
            None => self.strangers.note(now, ip, verdict),
        }
        verdict
    }

    #[inline(always)]
    pub(crate) fn member(&mut self, sender: Sender) -> Option<&mut Member> {
        self.jobs[usize::from(sender.job)].as_mut()?.member(sender.rank)
    }
}
