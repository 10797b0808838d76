//! TCP connections from every node to the first, over which the nodes agree.
//!
//! The first is the hub. Once a node is connected, only the hub gives up waiting, and so every
//! node gets the same verdict.

use std::{
    io::{self, ErrorKind, Read},
    net::{IpAddr, SocketAddr, TcpListener, TcpStream},
    os::fd::AsRawFd,
    thread,
    time::{Duration, Instant},
};

use bytemuck::{Pod, Zeroable};
use nix::{
    errno::Errno,
    libc::MSG_NOSIGNAL,
    sys::socket::{MsgFlags, recv},
};
use socket2::SockRef;
use swml_worker::{Error, networks::meeting_addresses};

use super::handle::{Handle, Listener};

/// A message is one of these bytes, a length of four, and a body.
const CONSENT: u8 = 1;
const OBJECTION: u8 = 0;

/// Why the nodes do without CollNet. It completes a sentence after "since".
pub struct Objection(pub String);

/// What a node sends first. The hub answers with its secret.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Greeting {
    secret: [u8; 8],
    node: [u8; 4],
}

pub struct Star {
    node: usize,
    /// How an objection names each node.
    names: Vec<String>,
    /// The hub has one to each other node, in their order.
    links: Vec<(usize, TcpStream)>,
}

impl Star {
    pub fn form(
        handles: &[&Handle],
        node: usize,
        listener: &mut Listener,
        timeout: Duration,
    ) -> Result<Self, Objection> {
        let (socket, hub) = (listener.socket.take(), handles[0]);
        let nets: Vec<_> = handles.iter().map(|handle| handle.nets()).collect();
        let mut names = Vec::new();
        // All nodes have the same handles, and so find these faults alike.
        for (node, (handle, nets)) in handles.iter().zip(&nets).enumerate() {
            let fault = match nets.first() {
                _ if !handle.is_ours() => "has another release of swml: install the same on all",
                None => {
                    "has no address on NCCL's interfaces but link-local ones, and swml needs another"
                }
                _ if node == 0 && hub.port() == 0 => "cannot open a TCP socket",
                Some(net) => {
                    names.push(format!("node {node} ({})", net.addr()));
                    continue;
                }
            };
            return Err(Objection(format!("node {node} {fault}")));
        }
        let mut star = Self { node, names, links: Vec::new() };
        match socket.filter(|_| node == 0) {
            Some(socket) => star.accept_all(&socket, hub, timeout)?,
            None => star.connect(&meeting_addresses(&nets), hub, timeout)?,
        }
        Ok(star)
    }

    fn accept_all(
        &mut self,
        socket: &TcpListener,
        hub: &Handle,
        timeout: Duration,
    ) -> Result<(), Objection> {
        let (nodes, began, mut silent) = (self.names.len(), Instant::now(), Vec::new());
        let welcome = |mut link: TcpStream| -> io::Result<_> {
            let mut greeting = Greeting::default();
            link.read_exact(bytemuck::bytes_of_mut(&mut greeting))?;
            let node = u32::from_be_bytes(greeting.node) as usize;
            if greeting.secret != hub.secret || !(1..nodes).contains(&node) {
                return Err(ErrorKind::InvalidData.into());
            }
            // A node that cannot join says so after `timeout`.
            link.set_read_timeout(Some(2 * timeout))?;
            send(&link, Ok(&hub.secret)).map(|()| (node, link))
        };
        while let Some(missing) = (1..nodes).find(|&node| self.links.iter().all(|it| it.0 != node))
        {
            if began.elapsed() > timeout {
                let cause = format!("has not reached {} over TCP", self.names[0]);
                return self.announce(Err(self.blame(missing, &cause))).map(drop);
            }
            thread::sleep(Duration::from_millis(1));
            silent.extend(socket.incoming().map_while(Result::ok));
            // A stranger who says nothing must not hold the nodes up.
            let has_greeted = |link: &mut TcpStream| {
                peek(link, &mut [0; size_of::<Greeting>()]) == Ok(size_of::<Greeting>())
            };
            self.links.extend(silent.extract_if(.., has_greeted).flat_map(welcome));
        }
        self.links.sort_by_key(|link| link.0);
        Ok(())
    }

    fn connect(
        &mut self,
        ips: &[IpAddr],
        hub: &Handle,
        timeout: Duration,
    ) -> Result<(), Objection> {
        let greeting = Greeting { secret: hub.secret, node: (self.node as u32).to_be_bytes() };
        let connect = |address| -> io::Result<_> {
            let link = TcpStream::connect_timeout(&address, timeout / ips.len() as u32)?;
            write(&link, bytemuck::bytes_of(&greeting))?;
            link.set_read_timeout(Some(timeout))?;
            receive(&link)?.ok().filter(|it| *it == hub.secret).ok_or(ErrorKind::InvalidData)?;
            link.set_read_timeout(None)?;
            SockRef::from(&link).set_keepalive(true)?;
            Ok(link)
        };
        let mut failures = Vec::new();
        for address in ips.iter().map(|&ip| SocketAddr::from((ip, hub.port()))) {
            match connect(address) {
                Ok(link) => {
                    self.links.push((0, link));
                    return Ok(());
                }
                Err(error) => failures.push(format!("{address}: {error}")),
            }
        }
        let advice = "give NCCL_SOCKET_IFNAME a network of all nodes";
        let cause = format!("cannot reach node 0 ({}): {advice}", failures.join("; "));
        Err(self.blame(self.node, &cause))
    }

    /// On the hub, the address at which the others have reached it.
    pub fn hub_address(&self) -> Option<IpAddr> {
        Some(
            self.links.first().filter(|_| self.node == 0)?.1.local_addr().ok()?.ip().to_canonical(),
        )
    }

    /// Returns the bytes of all nodes in their order, unless any has an error.
    pub fn agree(&self, own: Result<&[u8], &Error>) -> Result<Vec<u8>, Objection> {
        let own = own.map_err(|error| self.blame(self.node, &format!("cannot join: {error}")));
        if self.node != 0 {
            // The hub may have sent its verdict already, and gone.
            send(&self.links[0].1, own.as_deref()).ok();
            return self.hear(&self.links[0]);
        }
        // Another node's objection may be what has stopped this one.
        let early = self.links.iter().find(|link| is_objecting(&link.1));
        let gather = || {
            early.map(|link| self.hear(link)).transpose()?;
            let others = self.links.iter().map(|link| self.hear(link));
            let all = [own.map(Vec::from)].into_iter().chain(others);
            Ok(all.collect::<Result<Vec<_>, _>>()?.concat())
        };
        self.announce(gather())
    }

    /// Whether the next [`Star::agree`] is already known to fail.
    pub fn has_objection(&self) -> bool {
        self.links.iter().any(|link| is_objecting(&link.1))
    }

    fn hear(&self, (node, link): &(usize, TcpStream)) -> Result<Vec<u8>, Objection> {
        receive(link).map_err(|error| self.blame(*node, &format!("does not answer: {error}")))?
    }

    fn announce(&self, verdict: Result<Vec<u8>, Objection>) -> Result<Vec<u8>, Objection> {
        self.links.iter().for_each(|(_, link)| _ = send(link, verdict.as_deref()));
        verdict
    }

    fn blame(&self, node: usize, cause: &str) -> Objection {
        Objection(format!("{} {cause}", self.names[node]))
    }
}

fn send(link: &TcpStream, message: Result<&[u8], &Objection>) -> io::Result<()> {
    let (kind, body) = message.map_or_else(|it| (OBJECTION, it.0.as_bytes()), |it| (CONSENT, it));
    write(link, &[&[kind][..], &(body.len() as u32).to_be_bytes(), body].concat())
}

fn write(link: &TcpStream, mut rest: &[u8]) -> io::Result<()> {
    while !rest.is_empty() {
        // The thread is NCCL's, and SIGPIPE would end the program.
        rest = &rest[SockRef::from(link).send_with_flags(rest, MSG_NOSIGNAL)?..];
    }
    Ok(())
}

fn receive(mut link: &TcpStream) -> io::Result<Result<Vec<u8>, Objection>> {
    let (mut header, mut body) = ([0; 5], Vec::new());
    link.read_exact(&mut header)?;
    let [kind, len @ ..] = header;
    let len = u64::from(u32::from_be_bytes(len));
    if link.take(len.min(1 << 20)).read_to_end(&mut body)? as u64 != len {
        return Err(ErrorKind::UnexpectedEof.into());
    }
    let text = |body: &[u8]| swml_worker::printable(&String::from_utf8_lossy(body));
    Ok(if kind == CONSENT { Ok(body) } else { Err(Objection(text(&body))) })
}

/// A node that has gone objects too.
fn is_objecting(link: &TcpStream) -> bool {
    let mut kind = [OBJECTION];
    peek(link, &mut kind) != Err(Errno::EAGAIN) && kind != [CONSENT]
}

fn peek(link: &TcpStream, bytes: &mut [u8]) -> nix::Result<usize> {
    recv(link.as_raw_fd(), bytes, MsgFlags::MSG_PEEK | MsgFlags::MSG_DONTWAIT)
}
