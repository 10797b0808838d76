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
use swml_tests::{Lan, Station, require_root};
use swml_worker::Transport;
use tonic::{
    Request, Response, Status,
    transport::{Channel, Endpoint, Server},
};

use super::{check_sums, join};

type Reply<T> = Result<Response<T>, Status>;

struct Relay(Channel);

#[tonic::async_trait]
impl Session for Relay {
    async fn udp_session(&self, request: Request<UdpSessionRequest>) -> Reply<UdpSessionResponse> {
        let (source_ports, reorder_safe, window) = Default::default();
        let stock =
            UdpSessionRequest { source_ports, reorder_safe, window, ..request.into_inner() };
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

#[test]
fn a_controller_without_describe_gets_the_tofinos_payload() {
    require_root!();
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

    for transport in [Transport::Udp, Transport::Roce] {
        let mut workers = join(&lan.workers, address, |options| options.transport = transport);
        assert_eq!(workers[0].payload(), 256);
        check_sums(&mut workers, &[1, 40_001, 65]);
    }
    drop(stop);
    relay.join().unwrap();
}
