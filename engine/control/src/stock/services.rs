//! The Tofino's gRPC services, through which a stock worker sets up its job.

use std::net::Ipv4Addr;

use swml_limits::{Refusal, check_rank, check_workers, require};
use swml_proto::{
    BarrierRequest, BarrierResponse, BroadcastRequest, BroadcastResponse, RdmaSessionRequest,
    RdmaSessionResponse, UdpSessionRequest, UdpSessionResponse,
    session_server::{self, SessionServer},
    sync_server::{self, SyncServer},
};
use swml_rpc::{MAX_MESSAGE, Peer, Reply, Role, Venue, answer};
use swml_wire::{
    MacAddr,
    roce::{DEFAULT_PARTITION, SwitchQpn},
};
use tonic::{Request, service::Routes};

use crate::{
    rpc::controller::Controller,
    stock::{
        join_request::{JoinRequest, Limits},
        sync::{Group, Synchronizer},
    },
};

impl Controller {
    pub fn stock_services(&self) -> Routes {
        Routes::new(SessionServer::new(self.clone()).max_decoding_message_size(MAX_MESSAGE))
            .add_service(SyncServer::new(self.clone()).max_decoding_message_size(MAX_MESSAGE))
    }

    fn note_rank(&self, peer: &Peer, rank: u32) {
        *peer.client.role() = Some(Role { port: self.port(), name: None, rank });
    }

    fn limits(&self) -> Limits {
        self.switch.state().jobs.limits
    }

    fn synchronizer(&self) -> &Synchronizer {
        &self.switch.0.synchronizers[usize::from(self.job)]
    }

    /// Returns the switch's address and the launch's partition key.
    ///
    /// This blocks for a few bursts of each core. Registrations are rare and take turns anyway.
    fn register(
        &self,
        mut request: JoinRequest,
        peer: &Peer,
    ) -> Result<(MacAddr, Ipv4Addr, u16), Refusal> {
        request.member.origin = Some(peer.client.ip());
        self.synchronizer().note_registration(&peer.client);
        self.switch.change(|state| {
            let address = state.plan.address;
            require!(
                address.ip.is_ipv4(),
                Unsuitable,
                "the Tofino's format needs IPv4, and this daemon has only {}: give it an IPv4 \
                 address, or use swml's own worker with a job name",
                address.ip
            );
            state.jobs.join(self.job, request)?;
            peer.client.role().iter().for_each(|role| state.jobs.refusals.forget(role));
            let launch = state.jobs.registry.launch(self.job).expect("it has just been joined");
            Ok((address.mac, address.ipv4().expect("it has been checked"), launch.spec.partition))
        })
    }
}

#[tonic::async_trait]
impl session_server::Session for Controller {
    async fn udp_session(&self, request: Request<UdpSessionRequest>) -> Reply<UdpSessionResponse> {
        let method = |request: UdpSessionRequest, peer| async move {
            self.note_rank(&peer, request.rank);
            let (mac, ip, _) = self.register(JoinRequest::udp(&request, &self.limits())?, &peer)?;
            Ok(UdpSessionResponse {
                session_id: request.session_id,
                mac: mac.to_u64(),
                ipv4: ip.into(),
            })
        };
        answer(self, request, method).await
    }

    async fn rdma_session(
        &self,
        request: Request<RdmaSessionRequest>,
    ) -> Reply<RdmaSessionResponse> {
        let method = |request: RdmaSessionRequest, peer| async move {
            self.note_rank(&peer, request.rank);
            let join = JoinRequest::roce(&request, &self.limits())?;
            let (rank, queues) = (join.rank, 0..join.job.queues as u16);
            let (mac, ip, partition) = self.register(join, &peer)?;
            Ok(RdmaSessionResponse {
                session_id: request.session_id.into(),
                mac: mac.to_u64(),
                ipv4: ip.into(),
                rkey: request.rkey,
                qpns: queues.clone().map(|queue| SwitchQpn { rank, queue }.number()).collect(),
                psns: queues.map(u32::from).collect(),
                partition: if partition == DEFAULT_PARTITION { 0 } else { partition.into() },
            })
        };
        answer(self, request, method).await
    }
}

#[tonic::async_trait]
impl sync_server::Sync for Controller {
    async fn barrier(&self, request: Request<BarrierRequest>) -> Reply<BarrierResponse> {
        let method = |request: BarrierRequest, peer: Peer| async move {
            self.synchronizer().barrier(check_workers(request.num_workers)?, &peer.client).await?;
            Ok(BarrierResponse {})
        };
        answer(self, request, method).await
    }

    async fn broadcast(&self, request: Request<BroadcastRequest>) -> Reply<BroadcastResponse> {
        let method = |BroadcastRequest { value, rank, num_workers, root }, peer: Peer| async move {
            self.note_rank(&peer, rank);
            let (rank, workers) = check_rank(rank, num_workers)?;
            require!(
                root < num_workers,
                Invalid,
                "root {root} is out of range: use a rank below {workers}"
            );
            let group = Group { workers, root: root as u8 };
            let value = if rank == group.root {
                self.synchronizer().offer(group, value, &peer.client).map(|()| value)?
            } else {
                self.synchronizer().take(group, rank, &peer.client).await?
            };
            Ok(BroadcastResponse { value })
        };
        answer(self, request, method).await
    }
}
