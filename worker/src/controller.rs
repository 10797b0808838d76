//! Blocking gRPC requests to the controller, all under one deadline.

use std::{
    io,
    net::{IpAddr, SocketAddr, TcpStream, ToSocketAddrs},
    thread,
    time::{Duration, Instant},
};

use swml_proto::{
    BarrierRequest, BroadcastRequest, DEFAULT_PORT, DescribeRequest, DescribeResponse,
    RdmaSessionRequest, RdmaSessionResponse, UdpSessionRequest, UdpSessionResponse,
    session_client::SessionClient, switch_client::SwitchClient, sync_client::SyncClient,
};
use tokio::runtime::{self, Runtime};
use tonic::{
    Code, Response, Status,
    transport::{Channel, Endpoint},
};

use crate::{Error, Options, error::failed_to};

/// How long a refused connection is tried again, for a daemon that was started with its workers.
const START_UP_GRACE: Duration = Duration::from_secs(2);
const RETRY_PAUSE: Duration = Duration::from_millis(50);
const PROBE_TIMEOUT: Duration = Duration::from_millis(100);

pub struct Controller {
    pub address: SocketAddr,
    channel: Channel,
    runtime: Runtime,
    rank: u32,
    num_workers: u32,
    timeout: Duration,
    deadline: Instant,
}

impl Controller {
    pub fn connect(options: &Options) -> Result<Self, Error> {
        let address = resolve(&options.controller)?;
        let runtime = runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(failed_to("start the gRPC client"))?;
        let unreachable =
            |error: tonic::transport::Error| Error::Unreachable { address, reason: cause(&error) };
        let endpoint = Endpoint::from_shared(format!("http://{address}")).map_err(unreachable)?;
        let endpoint = endpoint.connect_timeout(options.timeout);

        let started = Instant::now();
        let channel = loop {
            match runtime.block_on(endpoint.connect()) {
                Err(_) if started.elapsed() < START_UP_GRACE.min(options.timeout) => {
                    thread::sleep(RETRY_PAUSE);
                }
                outcome => break outcome.map_err(unreachable)?,
            }
        };
        Ok(Self {
            address,
            channel,
            runtime,
            rank: options.rank as u32,
            num_workers: options.workers as u32,
            timeout: options.timeout,
            deadline: Instant::now() + options.timeout,
        })
    }

    /// Returns `None` for a Tofino's controller, which lacks the method.
    pub fn describe(&self) -> Result<Option<DescribeResponse>, Error> {
        let mut client = SwitchClient::new(self.channel.clone());
        self.answer(async {
            match client.describe(DescribeRequest {}).await {
                Err(status) if status.code() == Code::Unimplemented => Ok(Response::new(None)),
                outcome => Ok(outcome?.map(Some)),
            }
        })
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
        let bounded = async { tokio::time::timeout_at(self.deadline.into(), call).await };
        let Ok(reply) = self.runtime.block_on(bounded) else { return Ok(None) };
        reply.map(|response| Some(response.into_inner())).map_err(|status| {
            match std::error::Error::source(&status) {
                Some(broken) => Error::Unreachable { address: self.address, reason: cause(broken) },
                None => Error::Refused(status.message().replace(char::is_control, " ")),
            }
        })
    }
}

type Reply<T> = Result<Response<T>, Status>;

/// Whether the controller's host says that nothing listens there.
pub fn has_stopped(address: SocketAddr) -> bool {
    TcpStream::connect_timeout(&address, PROBE_TIMEOUT)
        .is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
}

/// Looks up `HOST` or `HOST:PORT`. It prefers IPv4, which the data path has to use anyway.
fn resolve(text: &str) -> Result<SocketAddr, Error> {
    let found = if text.contains(':') && text.parse::<IpAddr>().is_err() {
        text.to_socket_addrs()
    } else {
        (text, DEFAULT_PORT).to_socket_addrs()
    };
    found.ok().and_then(|all| all.min_by_key(SocketAddr::is_ipv6)).ok_or_else(|| {
        Error::Invalid(format!(
            "cannot find the controller {text:?}: write HOST or HOST:PORT, such as \
             198.18.0.254:{DEFAULT_PORT}"
        ))
    })
}

/// The innermost error, since tonic's outer ones say only "transport error".
fn cause(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), cause)
}
