//! The stock worker's requests to the controller. They block, all under one deadline.

use std::{net::SocketAddr, time::Instant};

use swml_proto::{
    BarrierRequest, BroadcastRequest, RdmaSessionRequest, RdmaSessionResponse, UdpSessionRequest,
    UdpSessionResponse, session_client::SessionClient, sync_client::SyncClient,
};
use swml_worker_core::Error;
use tokio::{runtime::Runtime, sync::Notify, time::sleep_until};
use tonic::{Response, Status, transport::Channel};

use crate::{options::Options, sys::grpc::explain};

pub struct Controller<'a> {
    pub address: SocketAddr,
    pub channel: Channel,
    pub runtime: &'a Runtime,
    pub options: &'a Options,
    pub deadline: Instant,
    pub stop: &'a Notify,
}

impl Controller<'_> {
    pub fn udp_session(&self, request: UdpSessionRequest) -> Result<UdpSessionResponse, Error> {
        let request =
            UdpSessionRequest { rank: self.rank(), num_workers: self.workers(), ..request };
        self.answer(SessionClient::new(self.channel.clone()).udp_session(request))
    }

    pub fn rdma_session(&self, request: RdmaSessionRequest) -> Result<RdmaSessionResponse, Error> {
        let request =
            RdmaSessionRequest { rank: self.rank(), num_workers: self.workers(), ..request };
        self.answer(SessionClient::new(self.channel.clone()).rdma_session(request))
    }

    pub fn barrier(&self) -> Result<(), Error> {
        let request = BarrierRequest { num_workers: self.workers() };
        self.await_others(SyncClient::new(self.channel.clone()).barrier(request)).map(drop)
    }

    /// Returns the `value` that rank `root` passed.
    pub fn broadcast(&self, root: usize, value: u64) -> Result<u64, Error> {
        let (rank, num_workers) = (self.rank(), self.workers());
        let request = BroadcastRequest { value, rank, num_workers, root: root as u32 };
        Ok(self.await_others(SyncClient::new(self.channel.clone()).broadcast(request))?.value)
    }

    /// Makes a request that the controller answers by itself.
    fn answer<T>(&self, request: impl Future<Output = Reply<T>>) -> Result<T, Error> {
        self.wait_for(request)?.ok_or_else(|| Error::Unreachable {
            address: self.address,
            reason: format!("silent for {:?}", self.options.timeout),
        })
    }

    /// Makes a request that is answered when other ranks have made theirs.
    fn await_others<T>(&self, request: impl Future<Output = Reply<T>>) -> Result<T, Error> {
        let (&Options { workers, timeout: waited, .. }, diagnosis) = (self.options, String::new());
        self.wait_for(request)?.ok_or(Error::RanksMissing { workers, waited, diagnosis })
    }

    /// Waits for the reply, and returns `None` if the deadline comes first.
    fn wait_for<T>(&self, request: impl Future<Output = Reply<T>>) -> Result<Option<T>, Error> {
        self.runtime.block_on(async {
            tokio::select! {
                reply = request => reply.map(|it| Some(it.into_inner())).map_err(|it| explain(&it, self.address)),
                () = sleep_until(self.deadline.into()) => Ok(None),
                () = self.stop.notified() => Err(Error::Cancelled),
            }
        })
    }

    fn rank(&self) -> u32 {
        self.options.rank as u32
    }

    fn workers(&self) -> u32 {
        self.options.workers as u32
    }
}

type Reply<T> = Result<Response<T>, Status>;
