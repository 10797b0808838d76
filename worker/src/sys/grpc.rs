//! The gRPC client: it finds a controller, and carries a `Join` stream.

use std::{error::Error as StdError, future::ready, io, iter, net::SocketAddr, time::Duration};

use hyper_util::rt::TokioIo;
use swml_proto::{
    DescribeRequest, DescribeResponse, JobNews, JoinStep, job_news::News, jobs_client::JobsClient,
    keepalive, switch_client::SwitchClient,
};
use swml_worker_core::{
    Error,
    membership::{Miss, MissKind, Name},
    printable,
};
use tokio::{
    net::{TcpSocket, TcpStream, lookup_host},
    sync::mpsc::UnboundedReceiver,
    time::timeout,
};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{
    Code, Status,
    transport::{Channel, Endpoint},
};

use super::fork;

/// This lets TCP send its first packet twice.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(2500);

pub async fn resolve(Name { host, port }: Name) -> Result<Vec<SocketAddr>, Error> {
    let found = lookup_host((&*host, port)).await.map_err(|cause| {
        Error::Invalid(format!("cannot find the controller {host:?} ({cause}): check its name"))
    })?;
    Ok(found.collect())
}

/// Connects, and asks for the daemon's description. A Tofino's controller lacks that method. The
/// connection is given up after `patience` of silence.
pub async fn dial(
    address: SocketAddr,
    patience: Duration,
) -> Result<(Channel, Option<DescribeResponse>), Miss> {
    let describe = async {
        let opened = open(address, patience).await.map_err(|error| {
            let is_refused = error.kind() == io::ErrorKind::ConnectionRefused;
            let kind = if is_refused { MissKind::Stopped } else { MissKind::Silent };
            Miss { kind, error: unreachable(address, &error) }
        })?;
        // Connecting again could lead to a daemon that has restarted since its description.
        let mut only = Some(TokioIo::new(opened));
        let connect = move |_| ready(only.take().ok_or("the connection has closed"));
        let endpoint = Endpoint::from_shared(format!("http://{address}"));
        let channel = async { endpoint?.connect_with_connector(tower::service_fn(connect)).await };
        let broken = |error| Miss { kind: MissKind::Silent, error: unreachable(address, &error) };
        let channel = channel.await.map_err(broken)?;
        match SwitchClient::new(channel.clone()).describe(DescribeRequest {}).await {
            Ok(response) => Ok((channel, Some(response.into_inner()))),
            Err(status) if status.code() == Code::Unimplemented => Ok((channel, None)),
            Err(status) => Err(miss_of(&status, address)),
        }
    };
    timeout(2 * CONNECT_TIMEOUT, describe).await.map_err(|_| Miss::silent(address))?
}

/// Makes the connection itself, since tonic's own would be inherited by forked children.
async fn open(address: SocketAddr, patience: Duration) -> io::Result<TcpStream> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    fork::close_in_children(&socket);
    let stream = timeout(CONNECT_TIMEOUT, socket.connect(address)).await??;
    stream.set_nodelay(true)?;
    keepalive::enable(&stream, patience).map(|()| stream)
}

/// Sends `steps` and passes the news on, until the stream ends. Only a claim that fails is an error.
pub async fn join(
    address: SocketAddr,
    channel: Channel,
    steps: UnboundedReceiver<JoinStep>,
    hear: impl Fn(News),
) -> Result<(), Miss> {
    let opened = JobsClient::new(channel).join(UnboundedReceiverStream::new(steps)).await;
    let mut stream = opened.map_err(|status| miss_of(&status, address))?.into_inner();
    while let Ok(Some(JobNews { news })) = stream.message().await {
        news.into_iter().for_each(&hear);
    }
    Ok(())
}

pub fn explain(status: &Status, address: SocketAddr) -> Error {
    match status.source() {
        Some(broken) => unreachable(address, broken),
        None => Error::Refused(printable(status.message())),
    }
}

fn miss_of(status: &Status, address: SocketAddr) -> Miss {
    let kind = match status.code() {
        _ if status.source().is_some() => MissKind::Silent,
        Code::ResourceExhausted => MissKind::Busy,
        _ => MissKind::Refusing,
    };
    Miss { kind, error: explain(status, address) }
}

/// It names the innermost error, since tonic's outer ones say only "transport error".
fn unreachable(address: SocketAddr, error: &(dyn StdError + 'static)) -> Error {
    let innermost = iter::successors(Some(error), |&it| it.source()).last().unwrap_or(error);
    Error::Unreachable { address, reason: innermost.to_string() }
}
