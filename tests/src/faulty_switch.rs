//! An Ethernet switch that delays, reorders and loses frames, for kernels that have no `netem`.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{Read, Write},
    os::{
        fd::{AsFd, AsRawFd},
        unix::fs::OpenOptionsExt,
    },
    sync::{Arc, Mutex, Weak},
    thread,
    time::{Duration, Instant},
};

use etherparse::EtherType;
use nix::{
    errno::Errno,
    poll::{PollFd, PollFlags, ppoll},
};

use crate::{Lan, Netns, Station};

/// The switch rests this long between rounds, so that one wake-up serves several frames.
const REST: Duration = Duration::from_micros(50);
/// An idle switch looks this often whether it has been dropped.
const IDLE: Duration = Duration::from_millis(100);
/// A round takes this many frames from a port, so that a busy one does not delay the others.
const BURST: usize = 64;
/// The frames that a port holds while the switch waits for a CPU. Any more would be lost.
const BACKLOG: usize = 20_000;

/// What happens to each frame on its way from one host to another. ARP is spared.
#[derive(Clone, Copy, Debug, Default)]
pub struct Faults {
    /// Half of the round trip.
    pub delay: Duration,
    /// A frame takes up to this much longer, evenly distributed, and others may overtake it.
    pub jitter: Duration,
    /// The share of frames that take `lateness` longer.
    pub late: f64,
    pub lateness: Duration,
    /// The share of frames that are lost.
    pub loss: f64,
}

impl Faults {
    /// A long path with nothing else wrong.
    pub fn round_trip(milliseconds: u64) -> Self {
        Self { delay: Duration::from_millis(milliseconds) / 2, ..Self::default() }
    }

    /// How long the next frame takes, unless it is lost.
    fn draw(&self) -> Option<Duration> {
        let lateness = if fastrand::f64() < self.late { self.lateness } else { Duration::ZERO };
        let time = self.delay + self.jitter.mul_f64(fastrand::f64()) + lateness;
        (fastrand::f64() >= self.loss).then_some(time)
    }
}

/// What the faults have done so far.
#[derive(Clone, Copy, Debug, Default)]
pub struct Harm {
    pub lost: u64,
    /// Frames that left after a later one between the same two hosts.
    pub overtaken: u64,
}

#[derive(Default)]
struct Shared {
    faults: Faults,
    harm: Harm,
}

/// Forwards a [`Lan`]'s frames, on a thread that ends when this is dropped.
pub struct FaultySwitch(Arc<Mutex<Shared>>);

impl FaultySwitch {
    /// Takes the place of the bridge. The hosts keep their links, and any rates that those have.
    pub fn install(lan: &Lan, faults: Faults) -> Self {
        let hosts = (0..lan.workers.len()).map(Some).chain([None]);
        let ports: Vec<_> = hosts.map(|host| Port::open(lan, host)).collect();
        let shared = Arc::new(Mutex::new(Shared { faults, ..Shared::default() }));
        let weak = Arc::downgrade(&shared);
        thread::spawn(move || forward(&ports, &weak));
        Self(shared)
    }

    /// Frames that are on their way keep their times, so a shorter delay reorders, as a new route does.
    pub fn set(&self, faults: Faults) {
        self.0.lock().unwrap().faults = faults;
    }

    pub fn harm(&self) -> Harm {
        self.0.lock().unwrap().harm
    }
}

struct Port {
    tap: File,
    mac: [u8; 6],
}

impl Port {
    /// A TAP has no offloads, so the kernel cuts batches up, and each frame has a fate of its own.
    fn open(lan: &Lan, host: Option<usize>) -> Self {
        let (_, link) = lan.link_of(host);
        let tap = create_tap(&lan.fabric, &format!("tap-{link}"));
        lan.fabric.sh(&format!(
            "ip link add br-{link} up type bridge mcast_snooping 0
             tc qdisc replace dev tap-{link} root noqueue
             ip link set tap-{link} mtu 9216 txqueuelen {BACKLOG} master br-{link} up
             ip link set {link} master br-{link}"
        ));
        Self { tap, mac: host.map_or(Station::SWITCH, Station::worker).mac }
    }
}

#[allow(unsafe_code)]
fn create_tap(netns: &Netns, name: &str) -> File {
    let open = || {
        File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open("/dev/net/tun")
    };
    let tap = netns.run(open).expect("the kernel needs TAP devices");
    let flags = (libc::IFF_TAP | libc::IFF_NO_PI) as i16;
    let mut request = libc::ifreq {
        ifr_name: [0; _],
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_flags: flags },
    };
    request.ifr_name.iter_mut().zip(name.bytes()).for_each(|(to, byte)| *to = byte as _);
    // SAFETY: this command reads and writes one `ifreq`.
    Errno::result(unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETIFF, &mut request) }).unwrap();
    tap
}

#[allow(unsafe_code)]
fn forward(ports: &[Port], shared: &Weak<Mutex<Shared>>) {
    // A switch that waited behind the hosts for a CPU would add jitter of its own.
    // SAFETY: the call takes no pointers. On Linux it changes only this thread.
    unsafe { libc::nice(-19) };
    let mut readable: Vec<_> =
        ports.iter().map(|port| PollFd::new(port.tap.as_fd(), PollFlags::POLLIN)).collect();
    let (mut transit, mut buffer) = (Transit::new(ports), vec![0; 1 << 16]);
    loop {
        let _ = ppoll(&mut readable, Some(transit.time_to_next().unwrap_or(IDLE).into()), None);
        let Some(shared) = shared.upgrade() else { return };
        let (now, faults) = (Instant::now(), shared.lock().unwrap().faults);
        for from in (0..ports.len()).filter(|&port| readable[port].any() == Some(true)) {
            for _ in 0..BURST {
                let Ok(len) = (&ports[from].tap).read(&mut buffer) else { break };
                transit.accept(from, &buffer[..len], now, &faults);
            }
        }
        transit.deliver(now);
        shared.lock().unwrap().harm = transit.harm;
        thread::sleep(REST);
    }
}

/// The frames that are on their way.
struct Transit<'a> {
    ports: &'a [Port],
    /// By when they are due, and then by their numbers, which count arrivals.
    frames: BTreeMap<(Instant, u64), Frame>,
    arrivals: u64,
    /// For each pair of ports, the highest number that has gone from one to the other.
    newest: Vec<Vec<u64>>,
    harm: Harm,
}

struct Frame {
    from: usize,
    to: usize,
    bytes: Vec<u8>,
}

impl<'a> Transit<'a> {
    fn new(ports: &'a [Port]) -> Self {
        let newest = vec![vec![0; ports.len()]; ports.len()];
        Self { ports, frames: BTreeMap::new(), arrivals: 0, newest, harm: Harm::default() }
    }

    fn time_to_next(&self) -> Option<Duration> {
        self.frames.keys().next().map(|(due, _)| due.saturating_duration_since(Instant::now()))
    }

    /// A frame for no known host goes to all the others.
    fn accept(&mut self, from: usize, bytes: &[u8], now: Instant, faults: &Faults) {
        let known = self.ports.iter().position(|port| bytes.starts_with(&port.mac));
        let is_arp = bytes[12..14] == EtherType::ARP.0.to_be_bytes();
        for to in known.map_or(0..self.ports.len(), |to| to..to + 1).filter(|&to| to != from) {
            if is_arp {
                self.send(to, bytes);
            } else if let Some(time) = faults.draw() {
                self.arrivals += 1;
                let frame = Frame { from, to, bytes: bytes.into() };
                self.frames.insert((now + time, self.arrivals), frame);
            } else {
                self.harm.lost += 1;
            }
        }
    }

    fn deliver(&mut self, now: Instant) {
        while let Some(first) = self.frames.first_entry().filter(|it| it.key().0 <= now) {
            let ((_, number), Frame { from, to, bytes }) = first.remove_entry();
            let newest = &mut self.newest[from][to];
            self.harm.overtaken += u64::from(number < *newest);
            *newest = number.max(*newest);
            self.send(to, &bytes);
        }
    }

    fn send(&self, to: usize, bytes: &[u8]) {
        // It fails only once the test has taken the port down.
        let _ = (&self.ports[to].tap).write(bytes);
    }
}
