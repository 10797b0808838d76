//! What a program can choose, and the defaults that its environment gives.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    time::Duration,
};

use swml_limits::{MAX_RANKS, MAX_THREADS, check_job_name};
use swml_wire::{MAX_SLOTS, MAX_WORKERS, PayloadSize, Transport};
use swml_worker_core::{Error, NO_TIMEOUT, membership::Name};

use crate::sys::{Environment, launcher::Launch, routes::Attachment};

const MAX_PORTS: usize = 64;

/// How to join a job. Where ranks differ in `payload`, `window`, `threads` or
/// `packets_per_message`, all of them use the smallest.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The switch's controller, as `HOST`, `HOST:PORT` or `[IPV6]:PORT`. The port defaults to 50099.
    /// With several, separated by commas, or a name with several addresses, each call is spread over all of them.
    /// If it is empty, `SWML_CONTROLLER` has them.
    pub controller: String,
    /// This worker's number, from 0 to `workers - 1`.
    pub rank: usize,
    /// The number of ranks in the job.
    pub workers: usize,
    /// How values travel, by default over UDP. All ranks must use the same transport.
    pub transport: Transport,
    /// The interface that leads to the switch. By default the routing table says. For UDP the two
    /// must agree.
    pub interface: Option<String>,
    /// The address to send from, by default the interface's. For RoCE it need not be the host's.
    pub ip: Option<IpAddr>,
    /// Bytes of values in a packet. By default the most that the switch and the MTU allow.
    pub payload: Option<usize>,
    /// The most packets in flight. By default they fit the switch's ring and this host's socket buffers.
    pub window: Option<usize>,
    /// UDP ports that a thread sends from. By default one for each of the switch's cores that its
    /// slots are on.
    pub ports: Option<usize>,
    /// The threads that send a long call in the native protocol. By default it is `SWML_THREADS`,
    /// or else the job uses as many as it finds to help, on up to half of a rank's CPUs.
    pub threads: Option<usize>,
    /// The CPUs that the ranks of a host take themselves to have, for tests on a small machine.
    #[doc(hidden)]
    pub cpus_of_host: Option<usize>,
    /// Packets in a RoCE message: a power of two.
    pub packets_per_message: usize,
    /// How long to wait for the daemon, and for the other ranks to join. By default it is
    /// `SWML_TIMEOUT`, or else 60 s.
    pub timeout: Duration,
    /// How long a call waits for any progress, by default as long as `timeout`. In a named job it
    /// can be long, since a rank that dies is reported at once.
    pub call_timeout: Option<Duration>,
    /// Whether joining waits for the other ranks as long as a call does. `timeout` is then only for
    /// finding the daemons.
    pub is_patient: bool,
    /// The name under which the ranks meet, which no other launch may have at the same time. By
    /// default it is `SWML_JOB`, or else comes from torchrun, srun or Open MPI 4's mpirun. A job of
    /// several ranks is refused without one.
    pub job: Option<String>,
    /// The name if nothing gives one, for a program that checks every sum itself.
    #[doc(hidden)]
    pub fallback_job: Option<String>,
    /// Whether to use the Tofino's set-up and format even with a daemon that has better.
    pub tofino_format: bool,
    /// Whether to refuse a Tofino, in whose format one element's size changes another's rounding.
    #[doc(hidden)]
    pub needs_native: bool,
    /// Whether each host serves a share of every call, and its ranks first reduce among themselves.
    /// All ranks must say the same. By default it is `SWML_EMBED`, or else off.
    pub embed: bool,
    /// Whether `embed` is only a default, which gives way to RoCE and a Tofino.
    pub(crate) is_embed_optional: bool,
    /// Rank 0's address, as `HOST` or `HOST:PORT`, at which a job that embeds shares meets if it
    /// has no controller. By default it is `SWML_RENDEZVOUS`, or else from torchrun or Slurm.
    pub rendezvous: Option<String>,
    pub(crate) is_introduced: bool,
    pub(crate) environment: Environment,
}

impl Options {
    /// The longest timeout, which is a year.
    pub const MAX_TIMEOUT: Duration = NO_TIMEOUT;

    /// Returns the default options for rank `rank` of a job with `workers` ranks.
    pub fn new(controller: impl Into<String>, rank: usize, workers: usize) -> Self {
        let environment = Environment::read();
        // Joining reports a variable that is malformed.
        let (embed, timeout) =
            (environment.embed.clone().ok().flatten(), environment.timeout.clone().ok().flatten());
        Self {
            controller: controller.into(),
            rank,
            workers,
            transport: Transport::Udp,
            interface: None,
            ip: None,
            payload: None,
            window: None,
            ports: None,
            threads: None,
            cpus_of_host: None,
            packets_per_message: 1,
            timeout: timeout.unwrap_or(Duration::from_secs(60)),
            call_timeout: None,
            is_patient: false,
            job: None,
            fallback_job: None,
            tofino_format: false,
            needs_native: false,
            embed: embed.unwrap_or(false),
            is_embed_optional: embed == Some(true),
            rendezvous: None,
            is_introduced: false,
            environment,
        }
    }

    /// As [`Options::new`], with the rank and the worker count that torchrun, Slurm or an MPI
    /// launcher has given this process.
    pub fn from_launcher(controller: impl Into<String>) -> Result<Self, Error> {
        Self::or_from_launcher(controller, None, None)
    }

    /// As [`Options::from_launcher`], for whichever of `rank` and `workers` is not given. PMIx
    /// tells only the rank.
    #[doc(hidden)]
    pub fn or_from_launcher(
        controller: impl Into<String>,
        rank: Option<usize>,
        workers: Option<usize>,
    ) -> Result<Self, Error> {
        let is_given = rank.is_some() && workers.is_some();
        let place = if is_given { None } else { Launch::of_this_process().place()? };
        let rank = rank.or(place.map(|(rank, _)| rank));
        let workers = workers.or(place.and_then(|(_, workers)| workers));
        let (rank, workers) = rank.zip(workers).ok_or_else(|| {
            Error::Invalid(
                "no launcher has set this process's rank and worker count: give both, or start it \
                 with torchrun, srun or mpirun"
                    .into(),
            )
        })?;
        Ok(Self::new(controller, rank, workers))
    }

    /// For a front end: sets `embed` to the program's choice, or else to `SWML_EMBED`, or else to `default`.
    #[doc(hidden)]
    pub fn choose_embed(&mut self, chosen: Option<bool>, default: bool) {
        self.embed = overrule(&mut self.environment.embed, chosen).unwrap_or(default);
        self.is_embed_optional = chosen.is_none();
    }

    /// For a front end: sets `timeout` to the program's choice, or else to `SWML_TIMEOUT`, or else to `default`.
    #[doc(hidden)]
    pub fn choose_timeout(&mut self, chosen: Option<Duration>, default: Duration) {
        self.timeout = overrule(&mut self.environment.timeout, chosen).unwrap_or(default);
    }

    /// Fills in what the variables say, and checks the whole.
    pub(crate) fn completed(&self) -> Result<Self, Error> {
        let environment = &self.environment;
        environment.embed.clone().and(environment.timeout.clone()).and(environment.log.clone())?;
        let controller = Some(self.controller.trim().into()).filter(|it: &String| !it.is_empty());
        let gives_way =
            self.is_embed_optional && (self.tofino_format || self.transport != Transport::Udp);
        let completed = Self {
            controller: controller.or(environment.controller.clone()).unwrap_or_default(),
            rendezvous: self.rendezvous.clone().or(environment.rendezvous.clone()),
            threads: self.threads.map_or(environment.threads.clone(), |chosen| Ok(Some(chosen)))?,
            embed: self.embed && !gives_way,
            ..self.clone()
        };
        completed.check().map(|()| completed)
    }

    /// The job's name, if somebody has chosen one.
    pub(crate) fn chosen_job(&self) -> Option<&str> {
        self.job.as_deref().or(self.environment.job.as_deref())
    }

    /// The error of a job that has no daemon, and no other place to meet.
    pub(crate) fn nowhere(&self) -> Error {
        let problem = if self.embed {
            "without a daemon, the ranks need rank 0's address to meet at: give it as the \
             rendezvous, or in SWML_RENDEZVOUS"
        } else {
            "there is nothing to reduce on: name a daemon as the controller or in \
             SWML_CONTROLLER, or embed shares, as with SWML_EMBED=1"
        };
        Error::Invalid(problem.into())
    }

    pub(crate) fn attachment(&self, peer: IpAddr) -> Result<Attachment, Error> {
        Attachment::find(self.interface.as_deref(), self.ip, peer)
    }

    /// The way to this host itself, by IPv6 if the options leave only that, and the address there.
    pub(crate) fn attachment_to_loopback(&self) -> Result<(Attachment, IpAddr), Error> {
        let attach = |ip| self.attachment(ip).map(|attachment| (attachment, ip));
        attach(Ipv4Addr::LOCALHOST.into())
            .or_else(|error| attach(Ipv6Addr::LOCALHOST.into()).map_err(|_| error))
    }

    pub(crate) fn ipv4_attachment(&self, peer: IpAddr) -> Result<Attachment<Ipv4Addr>, Error> {
        Attachment::find_ipv4(self.interface.as_deref(), self.ip, peer)
    }

    pub(crate) fn call_timeout(&self) -> Duration {
        self.call_timeout.unwrap_or(self.timeout)
    }

    /// Refuses options that could not work with any switch.
    pub(crate) fn check(&self) -> Result<(), Error> {
        let Self { rank, workers, packets_per_message: packets, .. } = *self;
        Name::parse_list(&self.controller, 0)?;
        Name::parse_list(self.rendezvous.as_deref().unwrap_or_default(), 0)?;
        let most = if self.embed { MAX_RANKS } else { MAX_WORKERS };
        let timeouts = [self.timeout, self.call_timeout()];
        let problem = if !(1..=most).contains(&workers) {
            format!(
                "a job has 1 to {MAX_WORKERS} workers, or {MAX_RANKS} with embedded shares, not {workers}"
            )
        } else if self.embed && self.transport != Transport::Udp {
            "only a job over UDP can embed shares".into()
        } else if rank >= workers {
            format!("rank {rank} is out of range: {workers} workers are ranks 0 to {}", workers - 1)
        } else if let Some(bytes) = self.payload.filter(|&n| PayloadSize::from_bytes(n).is_none()) {
            format!("a payload has 128, 256, 512, 1024, 2048 or 4096 bytes, not {bytes}")
        } else if !packets.is_power_of_two() || packets > MAX_SLOTS {
            format!("packets per message must be a power of two up to {MAX_SLOTS}, not {packets}")
        } else if packets > 1 && self.transport == Transport::Udp {
            "only RoCE has messages of several packets: choose that transport".into()
        } else if let Some(window) = self.window.filter(|n| !(packets..=MAX_SLOTS).contains(n)) {
            format!("the window must be {packets} to {MAX_SLOTS} packets, not {window}")
        } else if let Some(ports) = self.ports.filter(|n| !(1..=MAX_PORTS).contains(n)) {
            format!("a rank sends from 1 to {MAX_PORTS} UDP ports, not {ports}")
        } else if let Err(error) = timeouts.into_iter().try_for_each(check_timeout) {
            return Err(error);
        } else if let Some(Err(refusal)) = self.chosen_job().map(check_job_name) {
            refusal.text
        } else if let Some(threads) = self.threads.filter(|n| !(1..=MAX_THREADS).contains(n)) {
            format!("a rank has 1 to {MAX_THREADS} threads, not {threads}")
        } else {
            return Ok(());
        };
        Err(Error::Invalid(problem))
    }
}

pub fn check_timeout(timeout: Duration) -> Result<(), Error> {
    let problem = || Error::Invalid("a timeout must be above zero, and at most a year".into());
    (!timeout.is_zero() && timeout <= Options::MAX_TIMEOUT).then_some(()).ok_or_else(problem)
}

/// Returns the program's choice, in which case the variable does not count at all, or else its value.
fn overrule<T: Copy>(variable: &mut Result<Option<T>, Error>, chosen: Option<T>) -> Option<T> {
    if chosen.is_some() {
        *variable = Ok(None);
    }
    chosen.or(variable.clone().ok().flatten())
}
