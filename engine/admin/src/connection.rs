//! The daemon's end of one admin connection.

use std::{
    fmt::Display,
    io::{self, BufWriter, Read, Write},
    time::{Duration, Instant},
};

use serde::Serialize;
use socket2::Socket;

use crate::{
    accept::REQUEST_TIMEOUT,
    protocol::{MAX_REQUEST_LEN, ROWS_START, Reply, line},
};

/// A connection to the admin socket, which carries one request and its replies.
///
/// A write waits for as long as the client is paused, which holds up only this connection's thread.
pub struct Connection(pub Socket);

impl Connection {
    /// Reads until the line ends, the client has no more to say, or the line is too long.
    pub fn read_request(&mut self) -> io::Result<Vec<u8>> {
        let deadline = Instant::now() + REQUEST_TIMEOUT;
        let (mut request, mut piece) = (Vec::new(), [0; 1024]);
        while request.len() <= MAX_REQUEST_LEN && !request.ends_with(b"\n") {
            let left =
                deadline.checked_duration_since(Instant::now()).ok_or(io::ErrorKind::TimedOut)?;
            self.0.set_read_timeout(Some(left.max(Duration::from_millis(1))))?;
            match self.0.read(&mut piece)? {
                0 => break,
                len => request.extend(&piece[..len]),
            }
        }
        Ok(request)
    }

    pub fn send(&self, value: impl Serialize) -> io::Result<()> {
        self.write(&line(&Reply::Ok(value)))
    }

    /// As [`Connection::send`] with a list, which is never held as a whole.
    pub fn send_rows(&self, rows: impl Iterator<Item: Serialize>) -> io::Result<()> {
        let mut out = BufWriter::new(&self.0);
        out.write_all(ROWS_START)?;
        for (index, row) in rows.enumerate() {
            out.write_all(if index > 0 { b"," } else { b"" })?;
            serde_json::to_writer(&mut out, &row)?;
        }
        out.write_all(b"]}\n")?;
        out.flush()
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
        (&self.0).write_all(bytes)
    }
}
