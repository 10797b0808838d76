//! The gRPC methods of one controller port.

use swml_limits::{Refusal, check_rank, check_workers, require};
use swml_proto::{
    BarrierRequest, BarrierResponse, BroadcastRequest, BroadcastResponse, DescribeRequest,
    DescribeResponse, Inquiry, JobNews, JoinStep, RdmaSessionRequest, RdmaSessionResponse, Report,
    UdpSessionRequest, UdpSessionResponse, diagnosis_server, jobs_server, session_server,
    switch_server, sync_server,
};
use swml_switch::{Address, JobId};
use swml_wire::{
    MAX_SLOTS, MAX_WORKERS, PayloadSize, Transport, native,
    roce::{DEFAULT_PARTITION, SwitchQpn},
};
use tokio_stream::{StreamExt, wrappers::ReceiverStream};
use tonic::{Request, Response, Status, Streaming, codegen::BoxStream};

use crate::{
    Refused, Role, Switch,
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
        let caller = peer.caller.clone();
        let outcome = match peer.admission.clone() {
            Ok(()) => method(request.into_inner(), peer).await,
            Err(refusal) => Err(refusal),
        };
        outcome.map(Response::new).map_err(|refusal| {
            let (peer, role) = (caller.ip(), caller.role().clone());
            let refusals = &mut self.switch.state().jobs.refusals;
            refusals.log(peer, &refusal.text);
            if let Some(role) = role {
                let time = self.switch.dataplane().clock().now();
                refusals.remember(Refused { time, role, peer, text: refusal.text.clone() });
            }
            status_of(refusal)
        })
    }

    fn port(&self) -> u16 {
        self.switch.0.job_ports[usize::from(self.job)]
    }

    fn note_rank(&self, peer: &Peer, rank: u32) {
        *peer.caller.role() = Some(Role { port: self.port(), name: None, rank });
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
    fn register(&self, mut request: JoinRequest, peer: &Peer) -> Result<(Address, u16), Refusal> {
        request.member.caller = Some(peer.caller.ip());
        self.rendezvous().note_registration(&peer.caller);
        self.switch.change(|state| {
            state.jobs.join(self.job, request)?;
            peer.caller.role().iter().for_each(|role| state.jobs.refusals.forget(role));
            let launch = state.jobs.registry.launch(self.job).expect("it has just been joined");
            Ok((state.plan.address, launch.spec.partition))
        })
    }
}

#[tonic::async_trait]
impl session_server::Session for Controller {
    async fn udp_session(&self, request: Request<UdpSessionRequest>) -> Reply<UdpSessionResponse> {
        let method = |request: UdpSessionRequest, peer| async move {
            self.note_rank(&peer, request.rank);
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
            self.note_rank(&peer, request.rank);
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
            self.note_rank(&peer, rank);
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
                self.rendezvous().take(group, rank, &peer.caller).await?
            };
            Ok(BroadcastResponse { value })
        };
        self.answer(request, method).await
    }
}

#[tonic::async_trait]
impl jobs_server::Jobs for Controller {
    type JoinStream = BoxStream<JobNews>;

    async fn join(&self, request: Request<Streaming<JoinStep>>) -> Reply<Self::JoinStream> {
        let method = |steps, peer| async {
            let news = self.switch.join(self.port(), steps, peer).await?;
            Ok(Box::pin(ReceiverStream::new(news).map(Ok)) as Self::JoinStream)
        };
        self.answer(request, method).await
    }
}

#[tonic::async_trait]
impl switch_server::Switch for Controller {
    async fn describe(&self, request: Request<DescribeRequest>) -> Reply<DescribeResponse> {
        let method = |_, peer: Peer| async move {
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
                native_version: native::VERSION,
                instance: shared.instance,
                is_meeting_point: false,
                mtu: state.jobs.limits.mtu as u32,
                is_called_on_ipv4: peer
                    .local
                    .is_some_and(|local| local.ip().to_canonical() == state.plan.address.ip),
            })
        };
        self.answer(request, method).await
    }
}

#[tonic::async_trait]
impl diagnosis_server::Diagnosis for Controller {
    async fn inquire(&self, request: Request<Inquiry>) -> Reply<Report> {
        let diagnosis = self.switch.diagnosis(self.job);
        self.answer(request, |_, _| async { Ok(Report { probes: 0, diagnosis }) }).await
    }
}
