//! A controller without a switch, at which the ranks of a job that has no daemon meet.

use std::{
    fmt, io,
    net::{Ipv4Addr, TcpListener},
    thread::{self, JoinHandle},
};

use swml_io::interfaces::Interfaces;
use tokio::{runtime, sync::oneshot};

use crate::{Error, error::failed_to, fork, options::token};

/// Where the ranks of one job meet, if they [embed](crate::Options::embed) shares and have no daemon.
///
/// One process opens it, and passes [`MeetingPoint::controller`] to all ranks through its launcher's
/// store. It must stay open until that process has dropped its worker.
pub struct MeetingPoint {
    controller: String,
    /// Dropping the sender stops the thread.
    thread: fork::ProcessLocal<Option<(oneshot::Sender<()>, JoinHandle<()>)>>,
}

impl MeetingPoint {
    /// Listens on a free TCP port. It admits only ranks with this job name, and this process's
    /// `SWML_TOKEN`.
    pub fn open(job: &str) -> Result<Self, Error> {
        Self::open_on(0, job)
    }

    pub(crate) fn open_on(port: u16, job: &str) -> Result<Self, Error> {
        let action = format!("listen for the other ranks on TCP port {port}");
        Self::start(port, job).map_err(failed_to(&action))
    }

    /// This host's addresses, as [`Options::controller`](crate::Options::controller) takes them.
    pub fn controller(&self) -> &str {
        &self.controller
    }

    fn start(port: u16, job: &str) -> io::Result<Self> {
        let listener =
            TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).inspect(fork::close_in_children)?;
        let port = listener.local_addr()?.port();
        let host = Interfaces::read()?;
        let cabled = host.list.iter().filter(|interface| !interface.is_loopback);
        let mut ips: Vec<_> = cabled.flat_map(|it| &it.ipv4).map(|net| net.addr()).collect();
        ips.extend(ips.is_empty().then_some(Ipv4Addr::LOCALHOST));
        let addresses: Vec<_> = ips.iter().map(|ip| format!("{ip}:{port}")).collect();

        let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
        let (stop, stopped) = oneshot::channel();
        let serving = swml_rpc::serve_meeting_point(
            listener,
            job.into(),
            token(),
            |socket| fork::close_in_children(&socket),
            async { _ = stopped.await },
        );
        let serve = move || runtime.block_on(serving);
        let thread = thread::Builder::new().name("swml-meeting".into()).spawn(serve)?;
        Ok(Self {
            controller: addresses.join(","),
            thread: fork::ProcessLocal::new(Some((stop, thread))),
        })
    }
}

impl Drop for MeetingPoint {
    fn drop(&mut self) {
        if !self.thread.is_inherited()
            && let Some((stop, thread)) = self.thread.take()
        {
            drop(stop);
            thread.join().ok();
        }
    }
}

impl fmt::Debug for MeetingPoint {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_tuple("MeetingPoint").field(&self.controller).finish()
    }
}
