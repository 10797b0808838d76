//! The real [`System`]: gRPC, probes, the host's memory and the rank's own shares.

use std::{
    collections::{BTreeMap, VecDeque},
    future::poll_fn,
    io,
    net::{Ipv4Addr, SocketAddr, UdpSocket},
    sync::Arc,
    task::{Context, Poll},
};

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
    task::JoinSet,
};
use tonic::transport::Channel;

use crate::{
    host::Host,
    options::Options,
    run::{Doorbell, Opened},
    sys::grpc,
    tofino::RoceProbes,
    transport::{EmbeddedShare, Probes, UdpProbes},
};

/// What a task sends back. The machine keeps some things before it passes their events on.
enum Delivery {
    Event(Event),
    Channel(SocketAddr, Channel),
    Host(Arc<Host>),
}

pub struct Machine<'a> {
    options: &'a Options,
    deliveries: (UnboundedSender<Delivery>, UnboundedReceiver<Delivery>),
    channels: BTreeMap<SocketAddr, Channel>,
    streams: Vec<(SocketAddr, UnboundedSender<JoinStep>)>,
    attempt: Attempt<'a>,
    /// One for each thread. They outlast the calls, since the other ranks may lack results.
    shares: Vec<Arc<EmbeddedShare>>,
}

/// What is needed only while the rank joins.
struct Attempt<'a> {
    tasks: JoinSet<()>,
    probes: Box<dyn Probes + 'a>,
    echoes: VecDeque<Event>,
    host: Option<Arc<Host>>,
    reserved: Vec<UdpSocket>,
}

impl<'a> Attempt<'a> {
    fn new(options: &'a Options) -> Self {
        let probes: Box<dyn Probes> = match options.transport {
            Transport::Udp => Box::new(UdpProbes::new(options)),
            Transport::Roce => Box::new(RoceProbes::new(options)),
        };
        let (tasks, echoes, host, reserved) = Default::default();
        Self { tasks, probes, echoes, host, reserved }
    }

    async fn next_echo(&mut self) -> Event {
        loop {
            if let Some(echo) = self.echoes.pop_front() {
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
                |path, echo: &[u8]| self.echoes.push_back(Event::Echo(path, echo.into()));
            self.probes.receive(&mut keep);
        }
    }
}

impl<'a> Machine<'a> {
    pub fn new(options: &'a Options) -> Self {
        let (deliveries, attempt) = (mpsc::unbounded_channel(), Attempt::new(options));
        let (channels, streams, shares) = Default::default();
        Self { options, deliveries, channels, streams, attempt, shares }
    }

    pub async fn next_event(&mut self) -> Event {
        loop {
            let delivery = tokio::select! {
                Some(delivery) = self.deliveries.1.recv() => delivery,
                echo = self.attempt.next_echo() => return echo,
            };
            match delivery {
                Delivery::Event(event) => return event,
                Delivery::Channel(address, channel) => _ = self.channels.insert(address, channel),
                Delivery::Host(host) => self.attempt.host = Some(host),
            }
        }
    }

    /// The controller must have been described.
    pub fn channel(&self, controller: SocketAddr) -> Channel {
        self.channels[&controller].clone()
    }

    /// Gives each thread of a rank that has joined its role.
    pub fn connect(&mut self, agreement: Agreement) -> Result<Opened, Error> {
        let Attempt { mut probes, host, .. } =
            std::mem::replace(&mut self.attempt, Attempt::new(self.options));
        self.channels.clear();
        let (agreement, mut roles) = (Arc::new(agreement), Vec::new());
        let host = host.filter(|_| agreement.local_ranks.len() > 1);
        for thread in Thread::all(agreement.threads) {
            let linked = host.as_ref().map(|host| host.link(&agreement, thread.index));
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
        while self.attempt.tasks.try_join_next().is_some() {}
        self.attempt.tasks.spawn(async move {
            deliver(Delivery::Event(Event::Resolved(index, addresses.await)))
        });
    }

    fn describe(&mut self, controller: SocketAddr) {
        let deliver = self.deliverer();
        self.attempt.tasks.spawn(async move {
            let outcome = grpc::dial(controller).await.map(|(channel, description)| {
                deliver(Delivery::Channel(controller, channel));
                description
            });
            deliver(Delivery::Event(Event::Described(controller, outcome)));
        });
    }

    fn claim(&mut self, controller: SocketAddr, claim: Claim) -> Stream {
        let (stream, (steps, queued)) = (self.streams.len(), mpsc::unbounded_channel());
        self.streams.push((controller, steps));
        self.send(stream, Step::Claim(claim));
        let (deliver, channel) = (self.deliverer(), self.channel(controller));
        tokio::spawn(async move {
            let hear = |news| deliver(Delivery::Event(Event::News(stream, news)));
            let error = grpc::join(controller, channel, queued, hear).await.err();
            deliver(Delivery::Event(Event::Closed(stream, error)));
        });
        stream
    }

    fn send(&mut self, stream: Stream, step: Step) {
        let (controller, steps) = self.streams[stream].clone();
        let is_complaint = matches!(step, Step::Unanswered(_));
        // If the stream has ended, its last event says so.
        let send = move || _ = steps.send(JoinStep { step: Some(step) });
        if is_complaint {
            // Data that is not acknowledged suspends TCP's keepalive, which finds a vanished host.
            tokio::spawn(async move { grpc::open(controller).await.map(|_| send()) });
        } else {
            send();
        }
    }

    fn find_host(&mut self, key: u64, threads: usize) {
        let deliver = self.deliverer();
        self.attempt.tasks.spawn(Host::find(key, threads, move |host| {
            host.iter().for_each(|host| deliver(Delivery::Host(host.clone())));
            deliver(Delivery::Event(Event::Host(host.map(|host| host.id))));
        }));
    }

    fn reserve_ports(&mut self, ip: Ipv4Addr, threads: usize) -> Result<Vec<u32>, Error> {
        let reserve = |_| {
            // A rank on the controller's own host cannot know by which address the others reach it.
            let socket =
                UdpSocket::bind((if ip.is_loopback() { Ipv4Addr::UNSPECIFIED } else { ip }, 0))?;
            let port = socket.local_addr()?.port();
            self.attempt.reserved.push(socket);
            Ok(u32::from(port))
        };
        let ports: io::Result<_> = (0..threads).map(reserve).collect();
        ports.map_err(failed_to(&format!("serve a share on {ip}")))
    }

    fn serve(&mut self, job: &JobSpec, threads: usize) -> Result<(), Error> {
        let sockets = self.attempt.reserved.drain(..).take(threads);
        let shares = sockets.map(|socket| EmbeddedShare::start(socket, job).map(Arc::new));
        shares.collect::<Result<_, _>>().map(|shares| self.shares = shares)
    }

    fn start_over(&mut self) {
        (self.attempt, self.shares) = (Attempt::new(self.options), Vec::new());
    }

    fn random(&mut self) -> u64 {
        swml_io::random()
    }

    fn paths(&mut self) -> &mut dyn Paths {
        &mut *self.attempt.probes
    }
}
