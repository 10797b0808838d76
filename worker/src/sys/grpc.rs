//! The gRPC client: it finds a controller, and carries a `Join` stream.

use std::{
    error::Error as StdError,
    future::{pending, ready},
    io, iter, mem,
    net::SocketAddr,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
    time::Duration,
};

use hyper_util::rt::TokioIo;
use nix::libc;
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
    time::{sleep, timeout},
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
    // A host's own name often has its link-local addresses too, which no share can have.
    let is_link_local =
        |it: &SocketAddr| matches!(it, SocketAddr::V6(it) if it.ip().is_unicast_link_local());
    let (link_local, others): (Vec<_>, _) = found.partition(is_link_local);
    Ok(if others.is_empty() { link_local } else { others })
}

/// A connection to a controller.
pub struct Connection {
    pub channel: Channel,
    /// The channel hides its own descriptor.
    socket: OwnedFd,
}

/// Connects, and asks for the daemon's description. A Tofino's controller lacks that method.
pub async fn dial(address: SocketAddr) -> Result<(Connection, Option<DescribeResponse>), Miss> {
    let describe = async {
        let (opened, socket) = open(address).await.map_err(|error| {
            let is_refused = error.kind() == io::ErrorKind::ConnectionRefused;
            let kind = if is_refused { MissKind::Stopped } else { MissKind::Silent };
            Miss { kind, error: unreachable(address, &error) }
        })?;
        // Connecting again could lead to a daemon that has restarted since its description.
        let mut only = Some(TokioIo::new(opened));
        let connect = move |_| ready(only.take().ok_or("the connection has closed"));
        // A URI has no place for the interface of a link-local address.
        let authority = SocketAddr::new(address.ip(), address.port());
        let endpoint = Endpoint::from_shared(format!("http://{authority}"));
        let channel = async { endpoint?.connect_with_connector(tower::service_fn(connect)).await };
        let broken = |error| Miss { kind: MissKind::Silent, error: unreachable(address, &error) };
        let channel = channel.await.map_err(broken)?;
        match SwitchClient::new(channel.clone()).describe(DescribeRequest {}).await {
            Ok(response) => Ok((Connection { channel, socket }, Some(response.into_inner()))),
            Err(status) if status.code() == Code::Unimplemented => {
                Ok((Connection { channel, socket }, None))
            }
            Err(status) => Err(miss_of(&status, address)),
        }
    };
    timeout(2 * CONNECT_TIMEOUT, describe).await.map_err(|_| Miss::silent(address))?
}

/// Makes the connection itself, since tonic's own would be inherited by forked children.
async fn open(address: SocketAddr) -> io::Result<(TcpStream, OwnedFd)> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    fork::close_in_children(&socket);
    let stream = timeout(CONNECT_TIMEOUT, socket.connect(address)).await??;
    stream.set_nodelay(true)?;
    keepalive::enable(&stream, keepalive::TIMEOUT)?;
    let copy = stream.as_fd().try_clone_to_owned().inspect(fork::close_in_children)?;
    Ok((stream, copy))
}

/// Sends `steps` and passes the news on, until the stream ends. Only a claim that fails is an error.
/// `on_stale` is called if the controller's host goes silent, and the stream still stays open then.
pub async fn join(
    address: SocketAddr,
    Connection { channel, socket }: Connection,
    steps: UnboundedReceiver<JoinStep>,
    hear: impl Fn(News),
    on_stale: impl FnOnce(),
) -> Result<(), Miss> {
    // This fails only on a connection that has already ended.
    keepalive::enable(&socket, keepalive::RANK_TIMEOUT).ok();
    let follow = async {
        let opened = JobsClient::new(channel).join(UnboundedReceiverStream::new(steps)).await;
        let mut stream = opened.map_err(|status| miss_of(&status, address))?.into_inner();
        while let Ok(Some(JobNews { news })) = stream.message().await {
            news.into_iter().for_each(&hear);
        }
        Ok(())
    };
    let watch = async {
        while let Some(left) = keepalive::STALE_AFTER.checked_sub(silence(socket.as_fd())) {
            sleep(left).await;
        }
        on_stale();
        pending().await
    };
    tokio::select! {
        outcome = follow => outcome,
        never = watch => never,
    }
}

/// For how long nothing has come from the other host, not even an answer to keepalive.
#[allow(unsafe_code)]
fn silence(socket: BorrowedFd<'_>) -> Duration {
    // SAFETY: the structure has only integers, and the kernel writes no more than its length.
    let info = unsafe {
        let (mut info, mut len): (libc::tcp_info, _) =
            (mem::zeroed(), size_of::<libc::tcp_info>() as u32);
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_TCP,
            libc::TCP_INFO,
            (&raw mut info).cast(),
            &raw mut len,
        );
        info
    };
    Duration::from_millis(info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv).into())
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
