//! The gRPC methods of one controller port.

use swml_limits::{Refusal, check_rank, check_workers, require};
use swml_proto::{
    BarrierRequest, BarrierResponse, BroadcastRequest, BroadcastResponse, DescribeRequest,
    DescribeResponse, RdmaSessionRequest, RdmaSessionResponse, UdpSessionRequest,
    UdpSessionResponse, session_server, switch_server, sync_server,
};
use swml_switch::{Address, JobId};
use swml_wire::{
    MAX_SLOTS, MAX_WORKERS, PayloadSize, Transport,
    roce::{DEFAULT_PARTITION, SwitchQpn},
};
use tonic::{Request, Response, Status};

use crate::{
    Switch,
    connection::Peer,
    join_request::{JoinRequest, Limits},
    refusal::status_of,
    rendezvous::{Group, Rendezvous},
};

type Reply<T> = Result<Response<T>, Status>;

#[derive(Clone)]
pub(crate) struct Controller {
    pub switch: Switch,
    pub job: JobId,
}

impl Controller {
    /// Runs `method` for a peer that may call, and logs a refusal.
    async fn answer<Q, R, F>(
        &self,
        request: Request<Q>,
        method: impl FnOnce(Q, Peer) -> F,
    ) -> Reply<R>
    where
        F: Future<Output = Result<R, Refusal>>,
    {
        let peer = request.extensions().get::<Peer>().expect("every connection has one").clone();
        let ip = peer.ip;
        let outcome = match peer.admission.clone() {
            Ok(()) => method(request.into_inner(), peer).await,
            Err(refusal) => Err(refusal),
        };
        outcome.map(Response::new).map_err(|refusal| {
            self.switch.state().jobs.refusals.log(ip, &refusal.text);
            status_of(refusal)
        })
    }

    fn limits(&self) -> Limits {
        self.switch.state().jobs.limits
    }

    fn rendezvous(&self) -> &Rendezvous {
        &self.switch.0.rendezvous[usize::from(self.job)]
    }

    /// Returns the switch's address and the launch's partition key.
    ///
    /// This blocks for a few bursts of each core. Registrations are rare and take turns anyway.
    fn register(&self, request: JoinRequest, peer: &Peer) -> Result<(Address, u16), Refusal> {
        self.rendezvous().note_registration(&peer.caller);
        self.switch.change(|state| {
            state.jobs.join(self.job, request)?;
            let launch = state.jobs.registry.launch(self.job).expect("it has just been joined");
            Ok((state.plan.address, launch.spec.partition))
        })
    }
}

#[tonic::async_trait]
impl session_server::Session for Controller {
    async fn udp_session(&self, request: Request<UdpSessionRequest>) -> Reply<UdpSessionResponse> {
        let method = |request: UdpSessionRequest, peer| async move {
            let (Address { mac, ip, .. }, _) =
                self.register(JoinRequest::udp(&request, &self.limits())?, &peer)?;
            Ok(UdpSessionResponse {
                session_id: request.session_id,
                mac: mac.to_u64(),
                ipv4: ip.into(),
            })
        };
        self.answer(request, method).await
    }

    async fn rdma_session(
        &self,
        request: Request<RdmaSessionRequest>,
    ) -> Reply<RdmaSessionResponse> {
        let method = |request: RdmaSessionRequest, peer| async move {
            let join = JoinRequest::roce(&request, &self.limits())?;
            let (rank, queues) = (join.rank, 0..join.job.queues as u16);
            let (Address { mac, ip, .. }, partition) = self.register(join, &peer)?;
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
        self.answer(request, method).await
    }
}

#[tonic::async_trait]
impl sync_server::Sync for Controller {
    async fn barrier(&self, request: Request<BarrierRequest>) -> Reply<BarrierResponse> {
        let method = |request: BarrierRequest, peer: Peer| async move {
            self.rendezvous().barrier(check_workers(request.num_workers)?, &peer.caller).await?;
            Ok(BarrierResponse {})
        };
        self.answer(request, method).await
    }

    async fn broadcast(&self, request: Request<BroadcastRequest>) -> Reply<BroadcastResponse> {
        let method = |BroadcastRequest { value, rank, num_workers, root }, peer: Peer| async move {
            let (rank, workers) = check_rank(rank, num_workers)?;
            require!(
                root < num_workers,
                Invalid,
                "root {root} is out of range: use a rank below {workers}"
            );
            let group = Group { workers, root: root as u8 };
            let value = if rank == group.root {
                self.rendezvous().offer(group, value, &peer.caller).map(|()| value)?
            } else {
                self.rendezvous().take(group, rank).await?
            };
            Ok(BroadcastResponse { value })
        };
        self.answer(request, method).await
    }
}

#[tonic::async_trait]
impl switch_server::Switch for Controller {
    async fn describe(&self, request: Request<DescribeRequest>) -> Reply<DescribeResponse> {
        let method = |_, _| async {
            let shared = &self.switch.0;
            let state = self.switch.state();
            let bytes = |size: Option<PayloadSize>| size.map_or(0, |size| size.bytes() as u32);
            Ok(DescribeResponse {
                mac: state.plan.address.mac.to_u64(),
                ipv4: state.plan.address.ip.into(),
                max_udp_payload: bytes(state.jobs.limits.largest_payload(Transport::Udp)),
                max_roce_payload: bytes(state.jobs.limits.largest_payload(Transport::Roce)),
                max_workers: MAX_WORKERS as u32,
                max_slots: MAX_SLOTS as u32,
                ring_size: state.jobs.ring_size as u32,
                raw_frames: state.jobs.limits.has_raw_frames,
                stripe: shared.settings.stripe as u32,
                cores: shared.dataplane.cores() as u32,
            })
        };
        self.answer(request, method).await
    }
}
