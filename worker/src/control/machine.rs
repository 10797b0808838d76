//! The real [`System`]: gRPC, probes, the host's memory, and the rank's own shares and threads.

use std::{
    collections::{BTreeMap, VecDeque},
    future::poll_fn,
    io,
    net::{IpAddr, SocketAddr, UdpSocket},
    sync::Arc,
    task::{Context, Poll},
};

use swml_io::wildcard;
use swml_proto::{Claim, JoinStep, join_step::Step};
use swml_switch::JobSpec;
use swml_wire::Transport;
use swml_worker_core::{
    Error, failed_to,
    membership::{Agreement, Event, Name, Paths, Stream, System},
    native::Thread,
};
use tokio::{
    io::{Interest, unix::AsyncFd},
    sync::mpsc::{self, UnboundedReceiver, UnboundedSender},
    task::JoinHandle,
};
use tonic::transport::Channel;

use crate::{
    host::Host,
    options::Options,
    run::{Crew, Doorbell, Opened},
    sys::grpc::{self, Connection},
    tofino::RoceProbes,
    transport::{EmbeddedShare, Probes, UdpProbes, threads},
};

/// What a task sends back. The machine keeps some things before it passes their events on.
enum Delivery {
    Event(Event),
    Connection(SocketAddr, Connection),
    Host(Arc<Host>),
}

pub struct Machine<'a> {
    options: &'a Options,
    pub crew: Crew,
    /// How many threads have a role, and the roles that are ready to replace theirs.
    threads: usize,
    recruits: Option<Opened>,
    deliveries: (UnboundedSender<Delivery>, UnboundedReceiver<Delivery>),
    /// The connections that have described a controller, and have no stream yet.
    connections: BTreeMap<SocketAddr, Connection>,
    streams: BTreeMap<Stream, UnboundedSender<JoinStep>>,
    claims: usize,
    echoes: Echoes<'a>,
    /// These are needed only while the rank joins, or may get more threads.
    host: Option<Arc<Host>>,
    host_search: Option<JoinHandle<()>>,
    reserved: Vec<UdpSocket>,
    /// One for each thread. They outlast the calls, since the other ranks may lack results.
    shares: Vec<Arc<EmbeddedShare>>,
}

struct Echoes<'a> {
    probes: Box<dyn Probes + 'a>,
    arrived: VecDeque<Event>,
}

impl Echoes<'_> {
    async fn next(&mut self) -> Event {
        loop {
            if let Some(echo) = self.arrived.pop_front() {
                return echo;
            }
            // A socket that cannot be watched is a path that loses everything.
            #[allow(unsafe_code)]
            // SAFETY: a borrowed descriptor stays open for as long as it is watched.
            let watch =
                |it| unsafe { AsyncFd::register_with_interest(it, Interest::READABLE) }.ok();
            let watched: Vec<_> = self.probes.descriptors().into_iter().filter_map(watch).collect();
            let is_ready = |context: &mut Context<'_>| {
                watched.iter().any(|it| it.poll_read_ready(context).is_ready())
            };
            poll_fn(|it| if is_ready(it) { Poll::Ready(()) } else { Poll::Pending }).await;
            drop(watched);
            let mut keep =
                |path, echo: &[u8]| self.arrived.push_back(Event::Echo(path, echo.into()));
            self.probes.receive(&mut keep);
        }
    }
}

impl<'a> Machine<'a> {
    pub fn new(options: &'a Options, crew: Crew) -> Self {
        let probes: Box<dyn Probes> = match options.transport {
            Transport::Udp => Box::new(UdpProbes::new(options)),
            Transport::Roce => Box::new(RoceProbes::new(options)),
        };
        let (deliveries, echoes) =
            (mpsc::unbounded_channel(), Echoes { probes, arrived: VecDeque::new() });
        let (connections, streams, claims, host, host_search, reserved, shares) =
            Default::default();
        Self {
            options,
            crew,
            threads: 0,
            recruits: None,
            deliveries,
            connections,
            streams,
            claims,
            echoes,
            host,
            host_search,
            reserved,
            shares,
        }
    }

    pub async fn next_event(&mut self) -> Event {
        loop {
            let delivery = tokio::select! {
                Some(delivery) = self.deliveries.1.recv() => delivery,
                echo = self.echoes.next() => return echo,
            };
            match delivery {
                Delivery::Event(event) => {
                    if let Event::Closed(stream, _) = event {
                        self.streams.remove(&stream);
                    }
                    return event;
                }
                Delivery::Connection(address, it) => _ = self.connections.insert(address, it),
                Delivery::Host(host) => self.host = Some(host),
            }
        }
    }

    /// The controller must have been described.
    pub fn channel(&self, controller: SocketAddr) -> Channel {
        self.connections[&controller].channel.clone()
    }

    /// Gives each thread of a rank that has joined its role.
    pub fn connect(&mut self, agreement: Arc<Agreement>) -> Result<Opened, Error> {
        // All ranks have found their hosts by now.
        self.host_search.take().into_iter().for_each(|search| search.abort());
        let later = agreement.most_threads - agreement.threads;
        self.reserved.truncate(if agreement.place == 0 { later } else { 0 });
        self.host.take_if(|_| agreement.local_ranks.len() < 2);
        self.threads = agreement.threads;
        let opened = self.open(agreement);
        self.host.take_if(|_| later == 0);
        opened
    }

    /// Has the recruits take over.
    pub fn regroup(&mut self, agreement: Arc<Agreement>) {
        let recruits = self.recruits.take().expect("the rank has said that it is ready");
        self.threads = agreement.threads;
        self.crew.assign(Opened { agreement, ..recruits });
    }

    fn open(&mut self, agreement: Arc<Agreement>) -> Result<Opened, Error> {
        let (probes, mut roles) = (&mut self.echoes.probes, Vec::new());
        for thread in Thread::all(agreement.threads) {
            let linked = self.host.as_ref().map(|host| host.link(&agreement, thread.index));
            let (link, rung_by_host) = linked.transpose()?.unzip();
            let role = match link {
                Some(link) if agreement.place > 0 => Box::new(agreement.follower(link)),
                link => probes.connect(&agreement, thread, self.shares.get(thread.index), link)?,
            };
            roles.push((role, Doorbell::new(rung_by_host)?));
        }
        Ok(Opened { agreement, roles })
    }

    fn deliverer(&self) -> impl Fn(Delivery) + Send + Sync + use<> {
        let sender = self.deliveries.0.clone();
        move |delivery| _ = sender.send(delivery)
    }
}

impl System for Machine<'_> {
    fn resolve(&mut self, index: usize, name: &Name) {
        let (deliver, addresses) = (self.deliverer(), grpc::resolve(name.clone()));
        tokio::spawn(
            async move { deliver(Delivery::Event(Event::Resolved(index, addresses.await))) },
        );
    }

    fn describe(&mut self, controller: SocketAddr) {
        let deliver = self.deliverer();
        tokio::spawn(async move {
            let outcome = grpc::dial(controller).await.map(|(connection, description)| {
                deliver(Delivery::Connection(controller, connection));
                description
            });
            deliver(Delivery::Event(Event::Described(controller, outcome)));
        });
    }

    fn claim(&mut self, controller: SocketAddr, claim: Claim) -> Stream {
        let (stream, (steps, queued)) = (self.claims, mpsc::unbounded_channel());
        self.claims += 1;
        self.streams.insert(stream, steps.clone());
        self.send(stream, Step::Claim(claim));
        let connection = self.connections.remove(&controller).expect("it has been described");
        let deliver = self.deliverer();
        tokio::spawn(async move {
            let hear = |news| deliver(Delivery::Event(Event::News(stream, news)));
            let close = |miss| deliver(Delivery::Event(Event::Closed(stream, miss)));
            close(grpc::join(controller, connection, queued, hear, || close(None)).await.err());
            // The end of its steps would tell the controller that the rank has died.
            drop(steps);
        });
        stream
    }

    fn hang_up(&mut self, controller: SocketAddr) {
        self.connections.remove(&controller);
    }

    fn send(&mut self, stream: Stream, step: Step) {
        // If the stream has ended, its last event says so.
        if let Some(steps) = self.streams.get(&stream) {
            steps.send(JoinStep { step: Some(step) }).ok();
        }
    }

    fn find_host(&mut self, key: u64, threads: usize) {
        let deliver = self.deliverer();
        self.host_search = Some(tokio::spawn(Host::find(key, threads, move |host| {
            host.iter().for_each(|host| deliver(Delivery::Host(host.clone())));
            deliver(Delivery::Event(Event::Host(host.map(|host| host.id))));
        })));
    }

    fn reserve_ports(&mut self, ip: IpAddr, threads: usize) -> Result<Vec<u32>, Error> {
        let reserve = |_| {
            // A rank on the controller's own host cannot know by which address the others reach it.
            let socket = if ip.is_loopback() { wildcard::udp() } else { UdpSocket::bind((ip, 0)) }?;
            let port = socket.local_addr()?.port();
            self.reserved.push(socket);
            Ok(u32::from(port))
        };
        let ports: io::Result<_> = (0..threads).map(reserve).collect();
        ports.map_err(failed_to(&format!("serve a share on {ip}")))
    }

    fn serve(&mut self, job: &JobSpec, threads: usize) -> Result<(), Error> {
        while self.shares.len() < threads {
            // The port must stay reserved for another attempt.
            let socket = self.reserved[0].try_clone().map_err(failed_to("serve a share"))?;
            self.shares.push(Arc::new(EmbeddedShare::start(socket, job)?));
            self.reserved.remove(0);
        }
        Ok(())
    }

    fn may_run(&mut self, next: &Agreement) -> Result<(), Error> {
        threads::check(self.options, self.threads, next)
    }

    fn recruit(&mut self, next: Agreement) -> Result<(), Error> {
        self.crew.grow(next.threads)?;
        self.open(Arc::new(next)).map(|opened| self.recruits = Some(opened))
    }

    fn disband(&mut self) {
        self.recruits = None;
    }

    fn random(&mut self) -> u64 {
        swml_io::random()
    }

    fn paths(&mut self) -> &mut dyn Paths {
        &mut *self.echoes.probes
    }
}
