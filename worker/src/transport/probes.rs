//! The paths that a rank probes over UDP: a socket for each.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    io,
    net::{IpAddr, SocketAddr, UdpSocket},
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
};

use nix::errno::Errno;
use swml_io::gso;
use swml_proto::{DescribeResponse, Offer, Terms};
use swml_wire::{Datagram, MAX_MTU, extra_header_len, native, switchml};
use swml_worker_core::{
    Error, Sender, failed_to,
    host::Link,
    membership::{Agreement, Destination, Path, Paths, Route, Server},
    native::Thread,
};

use super::{EmbeddedShare, Probes, Sockets, steering, terms, threads, udp::Udp};
use crate::{
    options::Options,
    run::Pollable,
    sys::routes::{self, Attachment},
};

pub struct UdpProbes<'a> {
    options: &'a Options,
    /// This host's ends of the routes, by their addresses.
    attachments: BTreeMap<IpAddr, Attachment>,
    /// Each path's socket, and what the kernel last said against a probe on it.
    sockets: BTreeMap<usize, (UdpSocket, Option<Errno>)>,
    opened: usize,
    threads: Option<usize>,
}

impl<'a> UdpProbes<'a> {
    pub fn new(options: &'a Options) -> Self {
        Self {
            options,
            attachments: BTreeMap::new(),
            sockets: BTreeMap::new(),
            opened: 0,
            threads: None,
        }
    }

    /// Returns the new path's id.
    fn add(&mut self, from: IpAddr, to: SocketAddr) -> Result<usize, Error> {
        let socket = UdpSocket::bind((from, 0)).map_err(failed_to(&format!("send from {from}")))?;
        socket.connect(to).map_err(routes::no_route(to.ip()))?;
        socket.set_nonblocking(true).map_err(failed_to("set up a socket"))?;
        self.opened += 1;
        self.sockets.insert(self.opened, (socket, None));
        Ok(self.opened)
    }

    /// Opens the sockets with which a thread sends to a share.
    pub(super) fn connect_to(
        &mut self,
        share: &Destination,
        agreement: &Agreement,
        thread: Thread,
    ) -> Result<Sockets, Error> {
        let (daemon, port) = match &share.server {
            Server::Daemon(daemon) => (*daemon, *switchml::PORTS.start()),
            Server::Embedded { ports, .. } => (Default::default(), ports[thread.index]),
        };
        let (from, to) = (share.route.from, SocketAddr::new(share.route.to, port));
        // The `udp` back end needs no search, since it picks a core by the port itself.
        let cores = if daemon.raw_frames { daemon.cores as usize } else { 1 };
        let steered = steering::search(cores, share.key, agreement.sender, |attempt| {
            let path = self.add(from, to).ok()?;
            let core = attempt.core_of(self, path);
            // The socket is kept for data. Once closed, its port could not be bound while a fork had a copy.
            let (socket, _) = self.sockets.remove(&path)?;
            socket.set_nonblocking(false).ok().and(core).map(|core| (socket, core))
        });
        let (payload, slots) = (agreement.payload, &mut share.room.slots_of(thread));
        let mut sockets =
            Sockets::bind(self.options, Some(&daemon), from, payload, slots, steered)?;
        let attachment = match self.attachments.entry(from) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(Attachment::find(
                self.options.interface.as_deref(),
                Some(from),
                share.route.to,
            )?),
        };
        sockets.connect(attachment, to, native::HEADER_LEN + payload, share.room.slots)?;
        Ok(sockets)
    }
}

impl Paths for UdpProbes<'_> {
    fn route(&mut self, to: IpAddr, daemon: Option<&DescribeResponse>) -> Result<Route, Error> {
        let (attachment, to) = match self.options.attachment(to) {
            // A rank with an address of one version may have dialled the other's loopback.
            Err(_) if to.is_loopback() && daemon.is_none() => {
                self.options.attachment_to_loopback()?
            }
            attachment => (attachment?, to),
        };
        attachment.egress(to)?;
        let route = attachment.route(to);
        self.attachments.insert(route.from, attachment);
        Ok(route)
    }

    fn open(&mut self, route: Route, port: u16, mtu: usize) -> Result<Path, Error> {
        self.attachments[&route.from].egress(route.to)?;
        let to = SocketAddr::new(route.to, port);
        let id = self.add(route.from, to)?;
        let (socket, _) = &self.sockets[&id];
        // Where the kernel lacks this, a path that needs fragments is slow, but works.
        gso::forbid_fragments(socket, route.to).ok();
        let payload = native::payload_towards(route.to, mtu);
        let most =
            payload.min(self.options.payload.unwrap_or(usize::MAX)) + native::overhead(route.to);
        let mtu = gso::route_mtu(socket, route.to).unwrap_or(route.mtu);
        let from = socket.local_addr().map_err(failed_to("set up a socket"));
        let from = from.inspect_err(|_| self.close(id))?;
        Ok(Path {
            id,
            from,
            to,
            mtu,
            most,
            overhead: Datagram::HEADERS_LEN + extra_header_len(route.to),
        })
    }

    fn close(&mut self, path: usize) {
        self.sockets.remove(&path);
    }

    fn probe(&mut self, path: usize, datagram: &[u8]) {
        let (socket, last_error) = self.sockets.get_mut(&path).expect("the path is open");
        // The first error may be ICMP's news of an earlier probe.
        if let Err(error) = socket.send(datagram) {
            note(&error, last_error);
            socket.send(datagram).ok();
        }
    }

    fn last_error(&self, path: usize) -> Option<&'static str> {
        self.sockets[&path].1.map(Errno::desc)
    }

    fn offer(
        &mut self,
        controller: &DescribeResponse,
        _: u64,
        route: Route,
        mtu: usize,
    ) -> Result<Offer, Error> {
        let (options, daemon) = (self.options, Some(controller).filter(|it| !it.is_meeting_point));
        let payload =
            terms::payload(options, route.to, daemon.map_or(mtu, |it| it.mtu as usize), mtu)?;
        // Every daemon must be offered the same number.
        let threads = *self.threads.get_or_insert_with(|| threads::most(options));
        let window = terms::window(options, daemon, payload, threads);
        // Only a socket can tell how much the kernel will hold for a thread.
        let mut held = 0..window;
        Sockets::bind(options, daemon, route.from, payload, &mut held, vec![])?;
        let lone_window = terms::window(options, daemon, payload, 1).min(held.len()) as u32;
        let lone_window = options.threads.is_none().then_some(lone_window);
        let slots = terms::slots(options, payload) as u32;
        let [payload, window, threads] =
            [payload, window.min(held.len() * threads), threads].map(|it| it as u32);
        let terms =
            Some(Terms { payload, window, packets_per_message: 1, threads, lone_window, slots });
        Ok(Offer { terms, ..Offer::default() })
    }
}

impl Probes for UdpProbes<'_> {
    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.sockets.values().map(|(socket, _)| socket.as_fd()).collect()
    }

    fn receive(&mut self, take: &mut dyn FnMut(usize, &[u8])) {
        let mut buffer = [0; MAX_MTU];
        for (&path, (socket, last_error)) in &mut self.sockets {
            match socket.recv(&mut buffer) {
                Ok(len) => take(path, &buffer[..len]),
                Err(error) => note(&error, last_error),
            }
        }
    }

    fn connect(
        &mut self,
        agreement: &Arc<Agreement>,
        thread: Thread,
        own_share: Option<&Arc<EmbeddedShare>>,
        link: Option<Box<dyn Link>>,
    ) -> Result<Box<dyn Pollable>, Error> {
        let transport = Udp::new(self.options.clone(), agreement, thread, own_share.cloned())?;
        Ok(Box::new(Sender::new(agreement.clone(), thread, transport, link)))
    }
}

fn note(error: &io::Error, last_error: &mut Option<Errno>) {
    let errno = error.raw_os_error().map(Errno::from_raw);
    *last_error = errno.filter(|&errno| errno != Errno::EAGAIN).or(*last_error);
}
