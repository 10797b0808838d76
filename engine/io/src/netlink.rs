//! The few netlink exchanges that ports need. Attributes that we do not ask for are skipped
//! unread, so a newer kernel cannot break a reply.

use std::{
    io::{self, Read},
    iter,
};

use socket2::{Domain, Socket, Type};

use crate::sys::{self, Plain};

const HEADER_LEN: usize = 16;
const NLMSGERR_ATTR_MSG: u16 = 1;

/// A request that failed.
pub(crate) struct Rejection {
    pub error: io::Error,
    /// The kernel's or the driver's own words, if it gave any.
    pub reason: Option<String>,
}

impl From<io::Error> for Rejection {
    fn from(error: io::Error) -> Self {
        Self { error, reason: None }
    }
}

/// A connection to the network namespace of the thread that opened it.
pub struct Netlink(Socket);

impl Netlink {
    pub fn open() -> io::Result<Self> {
        Self::open_protocol(libc::NETLINK_ROUTE)
    }

    pub fn open_protocol(protocol: i32) -> io::Result<Self> {
        let (domain, kind) = (Domain::from(libc::AF_NETLINK), Type::from(libc::SOCK_RAW));
        let socket = Socket::new(domain, kind, Some(protocol.into()))?;
        // An error then carries its reason, and no copy of the request.
        for option in [libc::NETLINK_EXT_ACK, libc::NETLINK_CAP_ACK] {
            sys::set_option(&socket, libc::SOL_NETLINK, option, &1).ok();
        }
        Ok(Self(socket))
    }

    /// Sends one request, and returns the bodies of its replies.
    pub fn request(&self, kind: u16, flags: i32, body: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        self.exchange(kind, flags, body).map_err(|rejection| rejection.error)
    }

    /// Does what [`Netlink::request`] does, but keeps the reason for a failure.
    pub(crate) fn exchange(
        &self,
        kind: u16,
        flags: i32,
        body: &[u8],
    ) -> Result<Vec<Vec<u8>>, Rejection> {
        let mut message = ((HEADER_LEN + body.len()) as u32).to_ne_bytes().to_vec();
        message.extend(kind.to_ne_bytes());
        // A dump has an end of its own. gVisor would send both, and one would end the next request.
        let ack = if flags & libc::NLM_F_DUMP == libc::NLM_F_DUMP { 0 } else { libc::NLM_F_ACK };
        message.extend(((flags | libc::NLM_F_REQUEST | ack) as u16).to_ne_bytes());
        message.resize(HEADER_LEN, 0);
        message.extend(body);
        self.0.send(&message)?;

        let (mut replies, mut buffer) = (Vec::new(), vec![0; 32 << 10]);
        loop {
            let len = (&self.0).read(&mut buffer)?;
            let mut rest = &buffer[..len];
            while let Some(body) = rest.get(HEADER_LEN..u32_at(rest, 0) as usize) {
                match i32::from(u16::from_ne_bytes([rest[4], rest[5]])) {
                    libc::NLMSG_DONE | libc::NLMSG_ERROR => {
                        return match u32_at(body, 0) as i32 {
                            0 => Ok(replies),
                            error => {
                                let extras = body.get(4 + HEADER_LEN..).unwrap_or(&[]);
                                let reason = attribute(extras, NLMSGERR_ATTR_MSG).map(text);
                                Err(Rejection {
                                    error: io::Error::from_raw_os_error(-error),
                                    reason,
                                })
                            }
                        };
                    }
                    _ => replies.push(body.to_vec()),
                }
                rest = rest.get((HEADER_LEN + body.len()).next_multiple_of(4)..).unwrap_or(&[]);
            }
        }
    }
}

/// A socket that gets the routing notices of `groups`, and never blocks.
pub(crate) fn subscribe(groups: u32) -> io::Result<Socket> {
    let Netlink(socket) = Netlink::open()?;
    let mut address = libc::sockaddr_nl::zeroed();
    (address.nl_family, address.nl_groups) = (libc::AF_NETLINK as u16, groups);
    sys::bind(&socket, &address)?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}

/// The value of the attribute `wanted` in a list of attributes.
pub fn attribute(bytes: &[u8], wanted: u16) -> Option<&[u8]> {
    attributes(bytes).find(|&(kind, _)| kind == wanted).map(|(_, value)| value)
}

/// The type and value of each attribute in a list.
pub(crate) fn attributes(mut bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    iter::from_fn(move || {
        let &[a, b, c, d] = bytes.first_chunk()?;
        let len = usize::from(u16::from_ne_bytes([a, b]));
        let value = bytes.get(4..len)?;
        bytes = bytes.get(len.next_multiple_of(4)..).unwrap_or(&[]);
        Some((u16::from_ne_bytes([c, d]) & libc::NLA_TYPE_MASK as u16, value))
    })
}

pub fn push_attribute(body: &mut Vec<u8>, kind: u16, value: &[u8]) {
    body.extend((4 + value.len() as u16).to_ne_bytes());
    body.extend(kind.to_ne_bytes());
    body.extend(value);
    body.resize(body.len().next_multiple_of(4), 0);
}

/// The number at `at`, or 0 if the reply ends before it.
pub fn u32_at(bytes: &[u8], at: usize) -> u32 {
    bytes.get(at..).and_then(<[u8]>::first_chunk).map_or(0, |&field| u32::from_ne_bytes(field))
}

/// The text of a C string, which ends at its first zero.
pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or(&[])).into_owned()
}

/// A `struct ifinfomsg` that names an interface, and turns `flags` on if it is a change.
pub fn link_header(index: u32, flags: u32) -> Vec<u8> {
    [0, index, flags, flags].into_iter().flat_map(u32::to_ne_bytes).collect()
}
