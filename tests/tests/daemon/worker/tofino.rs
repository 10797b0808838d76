//! A controller with only the Tofino's methods and fields, in front of the real one.

use std::{net::SocketAddr, thread};

use swml_proto::{
    BarrierRequest, BarrierResponse, BroadcastRequest, BroadcastResponse, RdmaSessionRequest,
    RdmaSessionResponse, UdpSessionRequest, UdpSessionResponse,
    session_client::SessionClient,
    session_server::{Session, SessionServer},
    sync_client::SyncClient,
    sync_server::{Sync, SyncServer},
};
use swml_tests::{Lan, Netns, Station, require_root};
use swml_worker::{Op, Options, Reduction, Transport, Worker, bf16};
use tonic::{
    Request, Response, Status,
    transport::{Channel, Endpoint, Server},
};

use super::{TRANSPORTS, assert_says, check_sums, join, try_join};

type Reply<T> = Result<Response<T>, Status>;

struct Relay(Channel);

#[tonic::async_trait]
impl Session for Relay {
    async fn udp_session(&self, request: Request<UdpSessionRequest>) -> Reply<UdpSessionResponse> {
        let (source_ports, reorder_safe) = Default::default();
        let stock = UdpSessionRequest { source_ports, reorder_safe, ..request.into_inner() };
        SessionClient::new(self.0.clone()).udp_session(stock).await
    }

    async fn rdma_session(
        &self,
        request: Request<RdmaSessionRequest>,
    ) -> Reply<RdmaSessionResponse> {
        let (reorder_safe, own_partition) = Default::default();
        let stock = RdmaSessionRequest { reorder_safe, own_partition, ..request.into_inner() };
        let reply = SessionClient::new(self.0.clone()).rdma_session(stock).await?;
        // A Tofino's reply has no partition key, so the worker must fall back to the default one.
        assert_eq!(reply.get_ref().partition, 0);
        Ok(reply)
    }
}

#[tonic::async_trait]
impl Sync for Relay {
    async fn barrier(&self, request: Request<BarrierRequest>) -> Reply<BarrierResponse> {
        SyncClient::new(self.0.clone()).barrier(request.into_inner()).await
    }

    async fn broadcast(&self, request: Request<BroadcastRequest>) -> Reply<BroadcastResponse> {
        SyncClient::new(self.0.clone()).broadcast(request.into_inner()).await
    }
}

/// Runs `work` with the address of such a controller, and the hosts of three workers.
pub fn with_relay(work: impl FnOnce(SocketAddr, &[Netns])) {
    let lan = Lan::new(3);
    let _daemon = lan.serve("--backend af-xdp");
    let (host, real) = (lan.switch.clone(), format!("http://{}", lan.controller_address()));
    let address = SocketAddr::from((Station::SWITCH.ip, 50100));
    let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
    let relay = thread::spawn(move || {
        host.enter();
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(
            async {
                let channel = Endpoint::from_shared(real).unwrap().connect_lazy();
                let server = Server::builder()
                    .add_service(SessionServer::new(Relay(channel.clone())))
                    .add_service(SyncServer::new(Relay(channel)));
                server.serve_with_shutdown(address, async { drop(stopped.await) }).await.unwrap();
            },
        );
    });
    let is_up = || std::net::TcpStream::connect(address).is_ok();
    swml_tests::wait_until("the relay", || lan.switch.run(is_up));

    work(address, &lan.workers);
    drop(stop);
    relay.join().unwrap();
}

#[test]
fn a_controller_without_describe_gets_the_tofinos_payload() {
    require_root!();
    with_relay(|address, hosts| {
        for transport in TRANSPORTS {
            let mut workers = join(hosts, address, |options| options.transport = transport);
            assert_eq!(workers[0].payload(), 256);
            check_sums(&mut workers, &[1, 40_001, 65]);
        }
    });
}

/// Each worker from `alone` must refuse a call by its name, and give the `remedy`.
fn assert_refuses_other_calls(alone: impl Fn() -> Worker, remedy: &str) {
    for (outcome, name) in [
        (alone().allreduce_with(&mut [1_i64], Op::Sum), "the sum of i64"),
        (alone().allreduce_with(&mut [bf16::ONE], Op::Sum), "the sum of bf16"),
        (alone().allreduce_with(&mut [1_i32], Op::Max), "the max of i32"),
        (alone().allreduce_with(&mut [1_f32], Op::Avg), "the avg of f32"),
        (alone().allreduce_with(&mut [1_f32], Reduction::bf16_on_wire(Op::Sum)), "f32 as bf16"),
        (alone().start_in_place([1_f64], Op::Min).wait().map(drop), "the min of f64"),
        (alone().reduce_scatter(&[1], &mut [0], Op::Sum), "no reduce-scatter"),
        (alone().all_gather(&[1], &mut [0]), "or all-gather"),
    ] {
        assert_says(&outcome.unwrap_err(), &[name, remedy]);
    }
}

#[test]
fn what_such_a_controller_cannot_do_is_refused_by_name() {
    require_root!();
    with_relay(|address, hosts| {
        let named = try_join(&hosts[0], address, (0, 1), |options| options.job = Some("a".into()));
        assert_says(&named.unwrap_err(), &["no named jobs", "\"a\"", "use a swml daemon"]);
        let alone = || try_join(&hosts[0], address, (0, 1), |_| {}).unwrap();
        assert_refuses_other_calls(alone, "use a swml daemon");
    });
}

#[test]
fn the_daemon_has_the_same_limits_over_roce_and_in_the_tofinos_format() {
    require_root!();
    let lan = Lan::new(1);
    let _daemon = lan.serve("");
    for (way, remedy) in
        [((Transport::Roce, false), "use UDP"), ((Transport::Udp, true), "told to use that format")]
    {
        let adjust = |options: &mut Options| (options.transport, options.tofino_format) = way;
        let alone = || try_join(&lan.workers[0], lan.controller_address(), (0, 1), adjust).unwrap();
        assert_refuses_other_calls(alone, remedy);
    }
}
