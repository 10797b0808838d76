//! The daemon's side of the admin socket.

use std::{
    fmt::Display,
    io::{self, Write},
    os::unix::net::UnixListener,
    sync::Arc,
};

use serde::Serialize;
use socket2::Socket;
use swml_control::Switch;

use crate::{
    Request,
    accept::{Acceptor, MAX_CONNECTIONS, read_request},
    capture::Capturer,
    profile::Profiler,
    protocol::{MAX_REQUEST_LEN, Reply, line},
    report::{Address, Loss},
    tables,
    watch::Watch,
};

pub fn start(listener: UnixListener, watch: Arc<Watch>) -> io::Result<Acceptor> {
    let busy = format!("the daemon has {MAX_CONNECTIONS} admin connections, its limit: try again");
    let (capturer, profiler) = (Capturer::default(), Profiler::default());
    Acceptor::start("swml-admin", listener, line(&Reply::<()>::Error(busy)), move |socket| {
        let request = read_request(socket, MAX_REQUEST_LEN, |bytes| bytes.ends_with(b"\n"))?;
        let client = Client(socket);
        match Request::parse(&request) {
            Ok(request) => answer(request, &client, &watch, &capturer, &profiler),
            Err(complaint) => client.refuse(complaint),
        }
    })
}

fn answer(
    request: Request,
    client: &Client<'_>,
    watch: &Watch,
    capturer: &Capturer,
    profiler: &Profiler,
) -> io::Result<()> {
    let switch = &watch.switch;
    match request {
        Request::Status => client.send(watch.status()),
        Request::QueuePairs => client.send(tables::queue_pairs(switch)),
        Request::Slots => client.reply(tables::slots(switch)),
        Request::Forwarding => client.send(tables::forwarding(switch)),
        Request::Reset { job } => client.reply(switch.reset(job).map(|()| named_jobs(switch, job))),
        Request::SetAddress { mac, ip } => {
            client.reply(switch.set_address(mac, ip).map(|()| Address { mac, ip }))
        }
        Request::SetLoss(loss @ Loss { ingress, egress, seed }) => {
            switch.set_loss(swml_cores::Loss { ingress, egress, seed });
            tracing::info!(ingress, egress, seed, "simulated loss is set");
            client.send(loss)
        }
        Request::Capture { frames } => capturer.stream(switch, frames, client),
        Request::Profile { job } => profiler.stream(switch, job, client),
    }
}

fn named_jobs(switch: &Switch, job: Option<u16>) -> Vec<u16> {
    let all = switch.settings().listen.iter().map(|address| address.port());
    all.filter(|&port| job.is_none_or(|job| job == port)).collect()
}

/// Where the replies to one request go.
pub struct Client<'a>(&'a Socket);

impl Client<'_> {
    pub fn send(&self, value: impl Serialize) -> io::Result<()> {
        self.write(&line(&Reply::Ok(value)))
    }

    pub fn refuse(&self, why: impl Display) -> io::Result<()> {
        self.write(&line(&Reply::<()>::Error(why.to_string())))
    }

    pub fn reply(&self, outcome: Result<impl Serialize, impl Display>) -> io::Result<()> {
        outcome.map_or_else(|why| self.refuse(why), |value| self.send(value))
    }

    /// Keeps the client waiting, and fails if it has gone.
    pub fn keep_alive(&self) -> io::Result<()> {
        self.write(b"\n")
    }

    pub fn write(&self, bytes: &[u8]) -> io::Result<()> {
        { self.0 }.write_all(bytes)
    }
}
