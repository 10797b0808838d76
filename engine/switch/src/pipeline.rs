//! Takes a frame in, and finds out what kind it is.

use std::{net::Ipv4Addr, sync::Arc};

use swml_wire::{Burst, Ethernet, Ipv4, MacAddr, native, roce, switchml};

use crate::{
    Claims, Directory, MAX_JOBS, Nanos, Output, PortId, Settings, Strangers, Verdict, Verdicts,
    arrival::{Arrival, IpVersion, Sender},
    bridge,
    flows::Flows,
    job::Job,
    member::Member,
    observe::Observer,
    responder,
    run::{self, Run, Tally, slot_of},
};

/// One core's share of the switch.
pub struct Pipeline {
    pub(crate) settings: Settings,
    pub(crate) directory: Arc<Directory>,
    pub(crate) jobs: Box<[Option<Job>]>,
    pub(crate) flows: Flows,
    pub(crate) now: Nanos,
    pub claims: Claims,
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
            claims: Claims::new(),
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

    /// Takes each frame to its verdict, and counts it.
    #[inline(always)]
    pub fn process_burst(&mut self, port: PortId, mut burst: Burst<'_>, out: &mut impl Output) {
        while let Some(frame) = burst.first() {
            let (frames, _) = self.process_run(port, frame, &burst, out);
            burst.advance(frames);
        }
    }

    /// Takes one frame to its verdict, and counts it.
    #[inline(never)]
    pub fn process(&mut self, port: PortId, frame: &[u8], out: &mut impl Output) -> Verdict {
        self.process_run(port, frame, &Burst::Frames(&[frame]), out).1
    }

    /// `frame` is the burst's first. It returns how many frames it took, and the last one's verdict.
    #[inline(always)]
    fn process_run(
        &mut self,
        port: PortId,
        frame: &[u8],
        burst: &Burst<'_>,
        out: &mut impl Output,
    ) -> (usize, Verdict) {
        let verdict = match self.flows.find(port, frame) {
            Some((arrival, sender)) if arrival.datagram.ports.destination == roce::PORT => {
                self.receive_roce(port, frame, arrival.datagram.packet, Some(sender), out)
            }
            Some((arrival, sender)) => return self.receive_run(&arrival, Some(sender), burst, out),
            None => match self.datagram_for_us(port, frame) {
                Some(arrival) if switchml::PORTS.contains(&arrival.datagram.ports.destination) => {
                    return self.receive_run(&arrival, None, burst, out);
                }
                Some(arrival) if arrival.datagram.ports.destination == roce::PORT => {
                    let verdict =
                        self.receive_roce(port, frame, arrival.datagram.packet, None, out);
                    if arrival.datagram.met_congestion() {
                        self.send_cnp(&arrival, verdict, out);
                    }
                    verdict
                }
                None if self.settings.has_sockets
                    && let Some(taken) = self.receive_ipv6(port, frame, burst, out) =>
                {
                    return taken;
                }
                _ => self.receive_other(port, frame, out),
            },
        };
        self.count(port, frame, verdict.into(), out);
        (1, verdict)
    }

    #[inline(always)]
    fn count(&mut self, port: PortId, frame: &[u8], tally: Tally, out: &mut impl Output) {
        tally.add_to(&mut self.verdicts);
        self.verdicts.count(tally.last);
        if !tally.last.is_contribution() {
            out.note_unsummed(port, frame, tally.last);
        }
    }

    #[inline(never)]
    fn datagram_for_us<'a>(&self, port: PortId, frame: &'a [u8]) -> Option<Arrival<'a>> {
        let link = Ethernet::parse(frame).ok().filter(|link| link.ether_type == Ethernet::IPV4)?;
        let ip = Ipv4::parse(link.payload).ok()?;
        let is_for_us = self.settings.has_sockets
            || ip.destination == self.settings.address.ip
                && self.is_our_mac(port, link.destination);
        Some(Arrival { port, frame, datagram: ip.datagram().ok().filter(|_| is_for_us)? })
    }

    /// Takes the run that begins with a datagram for one of the SwitchML ports. `known` is its
    /// sender, if the flow has passed the checks before.
    #[inline(always)]
    fn receive_run(
        &mut self,
        arrival: &Arrival<'_>,
        known: Option<Sender>,
        burst: &Burst<'_>,
        out: &mut impl Output,
    ) -> (usize, Verdict) {
        self.take_run(
            arrival,
            known,
            burst,
            out,
            #[inline(always)]
            |pipeline, rest, out| match native::is_native(arrival.datagram.payload) {
                true => pipeline.receive_native(arrival, known, rest, out),
                false => pipeline.receive_udp(arrival, known, rest, out),
            },
        )
    }

    /// Finds a run, and hands it off or has `receive` take it piece by piece.
    #[inline(always)]
    pub(crate) fn take_run<O: Output>(
        &mut self,
        arrival: &Arrival<'_, impl IpVersion>,
        known: Option<Sender>,
        burst: &Burst<'_>,
        out: &mut O,
        receive: impl Fn(&mut Self, &[&[u8]], &mut O) -> Tally,
    ) -> (usize, Verdict) {
        let (first, steering) = (arrival.datagram.payload, self.settings.steering);
        let owner = slot_of(first).map(|slot| steering.owner_of_slot(slot));
        let other_core = owner.filter(|&owner| owner != steering.core);
        let mut run = Run::new();
        run.push(first);
        if known.is_some() || other_core.is_some() {
            run::extend(&mut run, arrival, burst, steering);
        }
        if let Some(owner) = other_core {
            out.hand_off(owner, arrival.port, burst, run.len());
            self.verdicts.add(Verdict::HandedOff, run.len());
            return (run.len(), Verdict::HandedOff);
        }
        let mut rest = &run[..];
        loop {
            let tally = receive(self, rest, out);
            self.count(arrival.port, arrival.frame, tally, out);
            rest = &rest[tally.frames..];
            if rest.is_empty() {
                return (run.len(), tally.last);
            }
        }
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
            None => self.strangers.note(now, ip.into(), verdict),
        }
        verdict
    }

    #[inline(always)]
    pub(crate) fn member(&mut self, sender: Sender) -> Option<&mut Member> {
        self.jobs[usize::from(sender.job)].as_mut()?.member(sender.rank)
    }
}
