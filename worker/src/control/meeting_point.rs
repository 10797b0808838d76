//! A controller without a switch, at which the ranks of a job meet if they have no daemon.

use std::{
    fmt, io,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    os::fd::{AsRawFd, BorrowedFd},
    thread::JoinHandle,
};

use nix::sys::resource::{Resource, getrlimit};
use swml_limits::{Refusal, require};
use swml_worker_core::{Error, failed_to};
use tokio::{runtime, sync::oneshot};

use crate::sys::{self, Environment, fork, networks};

/// Where the ranks of one job meet, if they [embed](crate::Options::embed) shares and have no daemon.
///
/// One process opens it, and passes [`MeetingPoint::controller`] to all ranks through its launcher's
/// store. It must stay open until that process has dropped its worker. An
/// [`Introduction`](crate::Introduction) does all of that.
pub struct MeetingPoint {
    pub(crate) instance: u64,
    pub(crate) port: u16,
    controller: String,
    _thread: fork::ProcessLocal<Serving>,
}

/// Dropping the sender stops the thread.
struct Serving(Option<(oneshot::Sender<()>, JoinHandle<()>)>);

impl MeetingPoint {
    /// Listens on a free TCP port. It admits only ranks with this job name, and this process's
    /// `SWML_TOKEN`.
    pub fn open(job: &str) -> Result<Self, Error> {
        Self::open_on(0, job, false)
    }

    /// A spare one is for when the job loses its daemons.
    pub(crate) fn open_on(port: u16, job: &str, is_spare: bool) -> Result<Self, Error> {
        let listen = || -> io::Result<_> {
            let listener = swml_io::wildcard::tcp(port).inspect(fork::close_in_children)?;
            let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
            Ok((listener.local_addr()?.port(), listener, runtime))
        };
        let action = format!("listen for the other ranks on TCP port {port}");
        let (port, listener, runtime) = listen().map_err(failed_to(&action))?;
        let mut ips: Vec<_> = networks::outward_nets().iter().map(|net| net.addr()).collect();
        ips.extend(ips.is_empty().then(|| IpAddr::from(Ipv4Addr::LOCALHOST)));
        let addresses: Vec<_> =
            ips.iter().map(|&ip| SocketAddr::new(ip, port).to_string()).collect();

        let (token, (stop, stopped)) =
            (Environment::read().token.unwrap_or_default(), oneshot::channel());
        let (instance, admit) = (swml_io::random(), if is_spare { admit_sparingly } else { admit });
        let serving =
            swml_rpc::serve_meeting_point(listener, job.into(), token, instance, admit, async {
                _ = stopped.await
            });
        let thread = sys::spawn("swml-meeting", move || runtime.block_on(serving))?;
        let _thread = fork::ProcessLocal::new(Serving(Some((stop, thread))));
        Ok(Self { instance, port, controller: addresses.join(","), _thread })
    }

    /// This host's addresses, as [`Options::controller`](crate::Options::controller) takes them.
    pub fn controller(&self) -> &str {
        &self.controller
    }
}

fn admit(socket: BorrowedFd<'_>) -> Result<(), Refusal> {
    fork::close_in_children(&socket);
    Ok(())
}

/// A job that has a daemon must not use up the program's descriptors. New ones take the lowest
/// free number, so that tells how many are in use.
fn admit_sparingly(socket: BorrowedFd<'_>) -> Result<(), Refusal> {
    admit(socket)?;
    let limit = getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(soft, _)| soft);
    let is_plentiful = (socket.as_raw_fd() as u64) < limit / 4 * 3;
    require!(is_plentiful, Full, "rank 0 is short of file descriptors: raise its `ulimit -n`");
    Ok(())
}

impl Drop for Serving {
    fn drop(&mut self) {
        self.0.take().map(|(_, thread)| thread).map(JoinHandle::join);
    }
}

impl fmt::Debug for MeetingPoint {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_tuple("MeetingPoint").field(&self.controller).finish()
    }
}
