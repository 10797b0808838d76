//! The gRPC client: it finds a controller, and carries a `Join` stream.

use std::{error::Error as StdError, future::ready, io, iter, net::SocketAddr, time::Duration};

use hyper_util::rt::TokioIo;
use swml_proto::{
    DescribeRequest, DescribeResponse, JobNews, JoinStep, job_news::News, jobs_client::JobsClient,
    keepalive, switch_client::SwitchClient,
};
use swml_worker_core::{Error, membership::Name, printable};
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

/// Connects, and asks for the daemon's description. A Tofino's controller lacks that method.
pub async fn dial(address: SocketAddr) -> Result<(Channel, Option<DescribeResponse>), Error> {
    let describe = async {
        let opened = open(address).await.map_err(|error| unreachable(address, &error))?;
        // Connecting again could lead to a daemon that has restarted since its description.
        let mut only = Some(TokioIo::new(opened));
        let connect = move |_| ready(only.take().ok_or("the connection has closed"));
        let endpoint = Endpoint::from_shared(format!("http://{address}"));
        let channel = async { endpoint?.connect_with_connector(tower::service_fn(connect)).await };
        let channel = channel.await.map_err(|error| unreachable(address, &error))?;
        match SwitchClient::new(channel.clone()).describe(DescribeRequest {}).await {
            Ok(response) => Ok((channel, Some(response.into_inner()))),
            Err(status) if status.code() == Code::Unimplemented => Ok((channel, None)),
            Err(status) => Err(explain(&status, address)),
        }
    };
    let silent = |_| Error::Unreachable { address, reason: "it is silent".into() };
    timeout(2 * CONNECT_TIMEOUT, describe).await.map_err(silent)?
}

/// Makes the connection itself, since tonic's own would be inherited by forked children.
pub async fn open(address: SocketAddr) -> io::Result<TcpStream> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    fork::close_in_children(&socket);
    let stream = timeout(CONNECT_TIMEOUT, socket.connect(address)).await??;
    stream.set_nodelay(true)?;
    keepalive::enable(&stream).map(|()| stream)
}

/// Sends `steps` and passes the news on, until the stream ends. It is no error that it was closed.
pub async fn join(
    address: SocketAddr,
    channel: Channel,
    steps: UnboundedReceiver<JoinStep>,
    hear: impl Fn(News),
) -> Result<(), Error> {
    let opened = JobsClient::new(channel).join(UnboundedReceiverStream::new(steps)).await;
    let mut stream = opened.map_err(|status| explain(&status, address))?.into_inner();
    loop {
        match stream.message().await {
            Ok(Some(JobNews { news })) => news.into_iter().for_each(&hear),
            Err(status) if has_timed_out(&status) => {
                return Err(Error::Unreachable {
                    address,
                    reason: "its host has gone silent".into(),
                });
            }
            Ok(None) | Err(_) => return Ok(()),
        }
    }
}

pub fn explain(status: &Status, address: SocketAddr) -> Error {
    match status.source() {
        Some(broken) => unreachable(address, broken),
        None => Error::Refused(printable(status.message())),
    }
}

/// It names the innermost error, since tonic's outer ones say only "transport error".
fn unreachable(address: SocketAddr, error: &(dyn StdError + 'static)) -> Error {
    let innermost = iter::successors(Some(error), |&it| it.source()).last().unwrap_or(error);
    Error::Unreachable { address, reason: innermost.to_string() }
}

/// Whether TCP gave up, rather than being told that the other end has closed.
fn has_timed_out(error: &(dyn StdError + 'static)) -> bool {
    use io::ErrorKind::{HostUnreachable, NetworkUnreachable, TimedOut};
    let causes = iter::successors(Some(error), |&it| it.source());
    let mut of_system = causes
        .filter_map(|it| it.downcast_ref().or_else(|| it.downcast_ref::<h2::Error>()?.get_io()));
    of_system.any(|error: &io::Error| {
        matches!(error.kind(), TimedOut | HostUnreachable | NetworkUnreachable)
    })
}
