//! Blocking gRPC requests to the controller, all under one deadline.

use std::{
    io,
    net::SocketAddr,
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use hyper_util::rt::TokioIo;
use swml_proto::{
    BarrierRequest, BroadcastRequest, DescribeRequest, DescribeResponse, JobNews, JoinStep,
    RdmaSessionRequest, RdmaSessionResponse, UdpSessionRequest, UdpSessionResponse,
    jobs_client::JobsClient, keepalive, session_client::SessionClient, switch_client::SwitchClient,
    sync_client::SyncClient,
};
use tokio::{net::TcpSocket, runtime::Runtime, sync::mpsc::UnboundedReceiver};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{
    Code, Response, Status, Streaming,
    transport::{Channel, Endpoint},
};

use crate::{Error, Options, fork, stop::StopFlag};

/// This lets TCP send its first packet twice.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(2500);
/// How long a rank that has timed out waits for the daemon's diagnosis.
pub const INQUIRY_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Controller {
    pub address: SocketAddr,
    channel: Channel,
    pub runtime: Arc<Runtime>,
    rank: u32,
    num_workers: u32,
    timeout: Duration,
    pub deadline: Instant,
    stop: StopFlag,
}

impl Controller {
    pub fn new(
        address: SocketAddr,
        channel: Channel,
        runtime: Arc<Runtime>,
        options: &Options,
        deadline: Instant,
    ) -> Self {
        let (rank, num_workers) = (options.rank as u32, options.workers as u32);
        let (timeout, stop) = (options.timeout, options.stop.clone());
        Self { address, channel, runtime, rank, num_workers, timeout, deadline, stop }
    }

    /// Begins a `Join` call, whose first step must be in `steps` already.
    pub fn join(&self, steps: UnboundedReceiver<JoinStep>) -> Result<Streaming<JobNews>, Error> {
        self.answer(JobsClient::new(self.channel.clone()).join(UnboundedReceiverStream::new(steps)))
    }

    pub fn udp_session(&self, request: UdpSessionRequest) -> Result<UdpSessionResponse, Error> {
        let request =
            UdpSessionRequest { rank: self.rank, num_workers: self.num_workers, ..request };
        self.answer(SessionClient::new(self.channel.clone()).udp_session(request))
    }

    pub fn rdma_session(&self, request: RdmaSessionRequest) -> Result<RdmaSessionResponse, Error> {
        let request =
            RdmaSessionRequest { rank: self.rank, num_workers: self.num_workers, ..request };
        self.answer(SessionClient::new(self.channel.clone()).rdma_session(request))
    }

    pub fn barrier(&self) -> Result<(), Error> {
        let request = BarrierRequest { num_workers: self.num_workers };
        self.rendezvous(SyncClient::new(self.channel.clone()).barrier(request)).map(drop)
    }

    /// Returns the `value` that rank `root` passed.
    pub fn broadcast(&self, root: usize, value: u64) -> Result<u64, Error> {
        let Self { rank, num_workers, .. } = *self;
        let request = BroadcastRequest { value, rank, num_workers, root: root as u32 };
        Ok(self.rendezvous(SyncClient::new(self.channel.clone()).broadcast(request))?.value)
    }

    /// Makes a request that the controller answers by itself.
    fn answer<T>(&self, call: impl Future<Output = Reply<T>>) -> Result<T, Error> {
        self.wait_for(call)?.ok_or_else(|| Error::Unreachable {
            address: self.address,
            reason: format!("silent for {:?}", self.timeout),
        })
    }

    /// Makes a request that is answered when other ranks have made theirs.
    fn rendezvous<T>(&self, call: impl Future<Output = Reply<T>>) -> Result<T, Error> {
        let workers = self.num_workers as usize;
        self.wait_for(call)?.ok_or(Error::RanksMissing { workers, waited: self.timeout })
    }

    /// Waits for the reply, and returns `None` if the deadline comes first.
    fn wait_for<T>(&self, call: impl Future<Output = Reply<T>>) -> Result<Option<T>, Error> {
        let mut call = pin!(call);
        let reply = self.stop.wait_until(self.deadline, |end| {
            let bounded = async { tokio::time::timeout_at(end.into(), &mut call).await };
            Ok(self.runtime.block_on(bounded).ok())
        });
        let Some(reply) = reply? else { return Ok(None) };
        reply
            .map(|response| Some(response.into_inner()))
            .map_err(|status| explain(&status, self.address))
    }
}

type Reply<T> = Result<Response<T>, Status>;

/// Connects, and asks for the switch's description. A Tofino's controller lacks that method.
pub async fn dial(
    address: SocketAddr,
    deadline: Instant,
) -> Result<(Channel, Option<DescribeResponse>), Error> {
    let connect = async {
        Endpoint::from_shared(format!("http://{address}"))?
            .connect_timeout(CONNECT_TIMEOUT)
            .connect_with_connector(tower::service_fn(move |_| open(address)))
            .await
    };
    let describe = async {
        let channel =
            connect.await.map_err(|error| Error::Unreachable { address, reason: cause(&error) })?;
        match SwitchClient::new(channel.clone()).describe(DescribeRequest {}).await {
            Ok(response) => Ok((channel, Some(response.into_inner()))),
            Err(status) if status.code() == Code::Unimplemented => Ok((channel, None)),
            Err(status) => Err(explain(&status, address)),
        }
    };
    let limit = deadline.min(Instant::now() + 2 * CONNECT_TIMEOUT);
    tokio::time::timeout_at(limit.into(), describe).await.unwrap_or_else(|_| Err(silent(address)))
}

pub fn silent(address: SocketAddr) -> Error {
    Error::Unreachable { address, reason: "it is silent".into() }
}

/// Makes the connection itself, since tonic's own would be inherited by forked children.
async fn open(address: SocketAddr) -> io::Result<TokioIo<tokio::net::TcpStream>> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    fork::close_in_children(&socket);
    let stream = socket.connect(address).await?;
    stream.set_nodelay(true)?;
    keepalive::enable(&stream)?;
    Ok(TokioIo::new(stream))
}

fn explain(status: &Status, address: SocketAddr) -> Error {
    match std::error::Error::source(status) {
        Some(broken) => Error::Unreachable { address, reason: cause(broken) },
        None => Error::Refused(printable(status.message())),
    }
}

/// Makes a peer's text safe for a terminal.
pub fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}

/// The innermost error, since tonic's outer ones say only "transport error".
fn cause(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), cause)
}
