//! The daemon's side of the admin socket, which carries out each [`Request`].

use std::{
    io,
    os::unix::net::UnixListener,
    sync::{Arc, Mutex, MutexGuard},
    thread,
    time::Duration,
};

use swml_control::{CommandError, Switch};

use crate::{
    Request,
    accept::{Acceptor, MAX_CONNECTIONS},
    capture,
    connection::Connection,
    profile::{self, Scope},
    protocol::{Reply, line},
    report::{Address, Loss},
    reporter::Reporter,
    tables,
};

// A core has room for one capture and one observer, so the clients of each take turns.
static CAPTURE_TURN: Mutex<()> = Mutex::new(());
static PROFILE_TURN: Mutex<()> = Mutex::new(());

pub fn start(listener: UnixListener, reporter: Arc<Reporter>) -> io::Result<Acceptor> {
    let busy = format!("the daemon has {MAX_CONNECTIONS} admin connections, its limit: try again");
    Acceptor::start("swml-admin", listener, line(&Reply::<()>::Error(busy)), move |socket| {
        let mut client = Connection(socket);
        match Request::parse(&client.read_request()?) {
            Ok(request) => answer(request, &client, &reporter),
            Err(complaint) => client.refuse(complaint),
        }
    })
}

fn answer(request: Request, client: &Connection, reporter: &Reporter) -> io::Result<()> {
    let switch = &reporter.switch;
    match request {
        Request::Status => client.send(reporter.status()),
        Request::QueuePairs => client.send_rows(tables::queue_pairs(switch, &switch.snapshot())),
        Request::Slots => client.send_rows(tables::slots(switch, &switch.snapshot())),
        Request::Forwarding => client.send(tables::forwarding(switch)),
        Request::Reset { job } => client.reply(reset(switch, job)),
        Request::SetAddress { mac, ip } => {
            client.reply(switch.set_address(mac, ip).map(|()| Address { mac, ip }))
        }
        Request::SetLoss(loss @ Loss { ingress, egress, seed }) => {
            switch.set_loss(loss);
            tracing::info!(ingress, egress, seed, "simulated loss is set");
            client.send(loss)
        }
        Request::Capture { frames } => match take_turn(&CAPTURE_TURN) {
            Some(_turn) => capture::stream(switch, frames, client),
            None => client.refuse("another capture or trace is running: wait for it, or stop it"),
        },
        Request::Profile { job } => match Scope::find(switch, job) {
            Ok(scope) => match take_turn(&PROFILE_TURN) {
                Some(_turn) => profile::stream(switch, &scope, client),
                None => client.refuse("another profile is being recorded: wait for it, or stop it"),
            },
            Err(unknown) => client.refuse(unknown),
        },
    }
}

/// Tries for a second, since the client before may have been interrupted a moment ago.
fn take_turn(turn: &Mutex<()>) -> Option<MutexGuard<'_, ()>> {
    (0..50).find_map(|_| turn.try_lock().map_err(|_| thread::sleep(Duration::from_millis(20))).ok())
}

/// Returns the controller ports of the jobs that it has reset.
fn reset(switch: &Switch, text: Option<String>) -> Result<Vec<u16>, CommandError> {
    let found = text.as_deref().map(|text| switch.find_jobs(text)).transpose()?;
    switch.reset(text.as_deref())?;
    let ports = switch.settings().listen.iter().map(|address| address.port());
    let had_job =
        |&port: &u16| found.as_ref().is_none_or(|jobs| jobs.iter().any(|job| job.port == port));
    Ok(ports.filter(had_job).collect())
}
