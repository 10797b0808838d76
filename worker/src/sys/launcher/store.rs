//! A client for the few requests of PyTorch's `TCPStore` that agreeing on a name takes.
//!
//! A request is a byte and its arguments. Numbers are little-endian, and a string has its length in
//! 8 bytes before it.

use std::{
    io::{self, Read, Write},
    net::{TcpStream, ToSocketAddrs},
    time::Duration,
};

const VALIDATE: u8 = 0;
const SET: u8 = 1;
const GET: u8 = 3;
const ADD: u8 = 4;
const CHECK: u8 = 5;
/// The server closes a connection that does not begin with this.
const MAGIC: u32 = 0x3c85_f7ce;
const READY: u8 = 0;
/// No value of ours is longer.
const MAX_VALUE_LEN: u64 = 256;

pub struct Store(TcpStream);

impl Store {
    /// `timeout` is for connecting to each address, and for each request.
    pub fn connect(host: &str, port: u16, timeout: Duration) -> io::Result<Self> {
        let mut stream = Err(io::ErrorKind::NotFound.into());
        let mut addresses: Vec<_> =
            (host.trim_matches(['[', ']']), port).to_socket_addrs()?.collect();
        // The rest of the job prefers IPv4 too.
        addresses.sort_by_key(|address| address.is_ipv6());
        for address in addresses {
            stream = stream.or_else(|_| TcpStream::connect_timeout(&address, timeout));
        }
        let store = Self(stream?);
        store.0.set_nodelay(true)?;
        store.0.set_read_timeout(Some(timeout))?;
        store.send(VALIDATE, &[&MAGIC.to_le_bytes()]).map(|()| store)
    }

    pub fn set(&self, key: &str, value: &str) -> io::Result<()> {
        self.send(SET, &[&string(key), &string(value)])
    }

    pub fn has(&self, key: &str) -> io::Result<bool> {
        self.send(CHECK, &[&1_u64.to_le_bytes(), &string(key)])?;
        Ok(self.receive()? == [READY])
    }

    pub fn get(&self, key: &str) -> io::Result<Option<String>> {
        if !self.has(key)? {
            return Ok(None);
        }
        self.send(GET, &[&string(key)])?;
        let (len, mut value) = (u64::from_le_bytes(self.receive()?), String::new());
        let read = (&self.0).take(len.min(MAX_VALUE_LEN)).read_to_string(&mut value)?;
        if read as u64 == len { Ok(Some(value)) } else { Err(io::ErrorKind::InvalidData.into()) }
    }

    /// Returns the counter's new value. It starts at 0.
    pub fn add(&self, key: &str, amount: u64) -> io::Result<u64> {
        self.send(ADD, &[&string(key), &amount.to_le_bytes()])?;
        self.receive().map(u64::from_le_bytes)
    }

    fn send(&self, request: u8, arguments: &[&[u8]]) -> io::Result<()> {
        (&self.0).write_all(&[&[request], &arguments.concat()[..]].concat())
    }

    fn receive<const LEN: usize>(&self) -> io::Result<[u8; LEN]> {
        let mut bytes = [0; LEN];
        (&self.0).read_exact(&mut bytes).map(|()| bytes)
    }
}

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}
