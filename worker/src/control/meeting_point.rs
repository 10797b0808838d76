//! A controller without a switch, at which the ranks of a job that has no daemon meet.

use std::{
    fmt, io,
    net::{Ipv4Addr, TcpListener},
    thread::JoinHandle,
};

use swml_worker_core::{Error, failed_to};
use tokio::{runtime, sync::oneshot};

use crate::sys::{self, Environment, fork, networks};

/// Where the ranks of one job meet, if they [embed](crate::Options::embed) shares and have no daemon.
///
/// One process opens it, and passes [`MeetingPoint::controller`] to all ranks through its launcher's
/// store. It must stay open until that process has dropped its worker. An
/// [`Introduction`](crate::Introduction) does all of that.
pub struct MeetingPoint {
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
        Self::open_on(0, job)
    }

    pub(crate) fn open_on(port: u16, job: &str) -> Result<Self, Error> {
        let listen = || -> io::Result<_> {
            let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, port))
                .inspect(fork::close_in_children)?;
            let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
            Ok((listener.local_addr()?.port(), listener, runtime))
        };
        let action = format!("listen for the other ranks on TCP port {port}");
        let (port, listener, runtime) = listen().map_err(failed_to(&action))?;
        let nets = networks::outward().into_iter().flat_map(|interface| interface.ipv4);
        let mut ips: Vec<_> = nets.map(|net| net.addr()).collect();
        ips.extend(ips.is_empty().then_some(Ipv4Addr::LOCALHOST));
        let addresses: Vec<_> = ips.iter().map(|ip| format!("{ip}:{port}")).collect();

        let (token, (stop, stopped)) =
            (Environment::read().token.unwrap_or_default(), oneshot::channel());
        let on_accept = |socket: std::os::fd::BorrowedFd<'_>| fork::close_in_children(&socket);
        let serving =
            swml_rpc::serve_meeting_point(listener, job.into(), token, on_accept, async {
                _ = stopped.await
            });
        let thread = sys::spawn("swml-meeting", move || runtime.block_on(serving))?;
        let _thread = fork::ProcessLocal::new(Serving(Some((stop, thread))));
        Ok(Self { port, controller: addresses.join(","), _thread })
    }

    /// This host's addresses, as [`Options::controller`](crate::Options::controller) takes them.
    pub fn controller(&self) -> &str {
        &self.controller
    }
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
