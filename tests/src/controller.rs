//! A blocking client for the daemon's gRPC controller.

use std::{net::SocketAddr, sync::mpsc, thread};

use swml_proto::{
    BarrierRequest, BroadcastRequest, DescribeRequest, DescribeResponse, RdmaSessionRequest,
    RdmaSessionResponse, UdpSessionRequest, UdpSessionResponse, session_client::SessionClient,
    switch_client::SwitchClient, sync_client::SyncClient,
};
use tokio::{runtime, sync::oneshot, task::AbortHandle};
use tonic::{
    Response, Status,
    transport::{Channel, Endpoint},
};

use crate::{Netns, TIMEOUT};

/// One gRPC connection. Dropping it closes the socket unannounced, as a killed worker does.
pub struct Controller {
    channel: Channel,
    runtime: runtime::Handle,
    driver: Option<(oneshot::Sender<()>, thread::JoinHandle<()>)>,
}

impl Controller {
    /// Connects from `netns` at the first call, which fails if that does.
    pub fn connect(netns: &Netns, address: SocketAddr) -> Self {
        let runtime = runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let handle = runtime.handle().clone();
        let channel = {
            let _context = runtime.enter();
            Endpoint::from_shared(format!("http://{address}")).unwrap().connect_lazy()
        };
        let (stop, stopped) = oneshot::channel();
        let netns = netns.clone();
        let driver = thread::spawn(move || {
            netns.enter();
            let _ = runtime.block_on(stopped);
        });
        Self { channel, runtime: handle, driver: Some((stop, driver)) }
    }

    pub fn udp_session(&self, request: UdpSessionRequest) -> Result<UdpSessionResponse, Status> {
        let mut client = SessionClient::new(self.channel.clone());
        self.start(async move { client.udp_session(request).await }).wait()
    }

    pub fn rdma_session(&self, request: RdmaSessionRequest) -> Result<RdmaSessionResponse, Status> {
        let mut client = SessionClient::new(self.channel.clone());
        self.start(async move { client.rdma_session(request).await }).wait()
    }

    pub fn describe(&self) -> Result<DescribeResponse, Status> {
        let mut client = SwitchClient::new(self.channel.clone());
        self.start(async move { client.describe(DescribeRequest {}).await }).wait()
    }

    pub fn barrier(&self, num_workers: u32) -> Pending<()> {
        let mut client = SyncClient::new(self.channel.clone());
        let request = BarrierRequest { num_workers };
        self.start(async move { Ok(client.barrier(request).await?.map(drop)) })
    }

    pub fn broadcast(&self, request: BroadcastRequest) -> Pending<u64> {
        let mut client = SyncClient::new(self.channel.clone());
        self.start(async move { Ok(client.broadcast(request).await?.map(|reply| reply.value)) })
    }

    fn start<T: Send + 'static>(
        &self,
        call: impl Future<Output = Result<Response<T>, Status>> + Send + 'static,
    ) -> Pending<T> {
        let (sender, outcome) = mpsc::channel();
        let task = self.runtime.spawn(async move {
            let _ = sender.send(call.await.map(Response::into_inner));
        });
        Pending { outcome, task: task.abort_handle() }
    }
}

impl Drop for Controller {
    fn drop(&mut self) {
        if let Some((stop, driver)) = self.driver.take() {
            drop(stop);
            let _ = driver.join();
        }
    }
}

/// A call under way. Dropping it cancels the call and leaves the connection open.
#[must_use]
pub struct Pending<T> {
    outcome: mpsc::Receiver<Result<T, Status>>,
    task: AbortHandle,
}

impl<T> Pending<T> {
    #[track_caller]
    pub fn wait(self) -> Result<T, Status> {
        self.outcome.recv_timeout(TIMEOUT).expect("the controller did not answer")
    }

    pub fn is_answered(&self) -> bool {
        self.task.is_finished()
    }
}

impl<T> Drop for Pending<T> {
    fn drop(&mut self) {
        self.task.abort();
    }
}
