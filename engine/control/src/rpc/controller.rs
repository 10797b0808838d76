//! One controller port, as the gRPC server sees it.

use std::{net::IpAddr, os::fd::BorrowedFd};

use swml_limits::Refusal;
use swml_membership::{Loss, NamedJobs, Ticket};
use swml_proto::{Claim, DescribeResponse, join_step::Step};
use swml_rpc::{Peer, Place, Role, Venue};
use swml_switch::JobId;
use swml_wire::{MAX_SLOTS, MAX_WORKERS, PayloadSize, Transport, native};

use crate::{Refused, Switch, ports::addressing::address_for};

#[derive(Clone)]
pub(crate) struct Controller {
    pub switch: Switch,
    /// The port's job without a name.
    pub job: JobId,
}

impl Venue for Controller {
    fn port(&self) -> u16 {
        self.switch.0.job_ports[usize::from(self.job)]
    }

    fn admit(&self, _: BorrowedFd<'_>, ip: IpAddr) -> Result<(), Refusal> {
        self.switch.state().jobs.access.admit(ip)
    }

    fn refused(&self, peer: IpAddr, role: Option<Role>, refusal: &Refusal) {
        let refusals = &mut self.switch.state().jobs.refusals;
        refusals.log(peer, &refusal.text);
        if let Some(role) = role {
            let time = self.switch.dataplane().clock().now();
            refusals.remember(Refused { time, role, peer, text: refusal.text.clone() });
        }
    }

    fn describe(&self, peer: &Peer) -> DescribeResponse {
        let shared = &self.switch.0;
        let state = self.switch.state();
        let bytes = |size: Option<PayloadSize>| size.map_or(0, |size| size.bytes() as u32);
        let called = peer.local.map(|local| local.ip().to_canonical());
        let address = address_for(&state.plan.ips, called.unwrap_or(peer.address.ip()));
        DescribeResponse {
            mac: state.plan.address.mac.to_u64(),
            ipv4: state.plan.address.ipv4().map_or(0, u32::from),
            address: Some(address.into()),
            max_udp_payload: bytes(state.jobs.limits.largest_payload(Transport::Udp)),
            max_roce_payload: bytes(state.jobs.limits.largest_payload(Transport::Roce)),
            max_workers: MAX_WORKERS as u32,
            max_slots: MAX_SLOTS as u32,
            ring_size: state.jobs.ring_size as u32,
            raw_frames: state.jobs.limits.has_raw_frames,
            stripe: shared.settings.stripe as u32,
            cores: shared.dataplane.cores() as u32,
            native_version: native::VERSION,
            instance: shared.instance,
            is_meeting_point: false,
            mtu: state.jobs.limits.mtu as u32,
            is_called_on_address: called == Some(address),
        }
    }

    fn claim(&self, claim: &Claim, peer: &Peer) -> Result<Place, Refusal> {
        self.switch.claim(self.port(), claim, peer)
    }

    fn step(&self, ticket: Ticket, step: Step) {
        self.switch.step(ticket, step);
    }

    fn lose(&self, ticket: Ticket, loss: Loss) {
        let jobs = &mut self.switch.state().jobs;
        jobs.with_named(|named, now, daemon| named.lose(ticket, loss, now, daemon));
    }

    fn tick(&self) {
        self.switch.state().jobs.with_named(|named, now, daemon| named.tick(now, daemon));
    }

    fn read_jobs<T>(&self, read: impl FnOnce(&NamedJobs) -> T) -> T {
        read(&self.switch.state().jobs.named)
    }
}
