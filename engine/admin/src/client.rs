//! The client's side of the admin socket.

use std::{
    io::{self, BufRead, BufReader, ErrorKind, Read, Write},
    os::unix::net::UnixStream,
    path::{Path, PathBuf},
    time::Duration,
};

use serde::de::DeserializeOwned;
use serde_json::error::Category;

use crate::{
    Request,
    protocol::{ROWS_START, Reply},
};

/// A healthy daemon is never silent for this long, even while it has nothing to report.
const REPLY_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error("no daemon is listening at {0:?}: start `swml serve`, or give its --admin-socket")]
    NoDaemon(PathBuf),
    #[error("{0:?} is open only to the daemon's user: run this as that user, or with sudo")]
    NotOwner(PathBuf),
    #[error("the daemon did not answer within {} s", REPLY_TIMEOUT.as_secs())]
    Silent,
    #[error("the daemon closed the connection: it may have stopped")]
    Closed,
    #[error("cannot talk to the daemon: {0}")]
    Io(io::Error),
    #[error("cannot read the daemon's answer ({0}): use the same version of swml for both")]
    Garbled(serde_json::Error),
    #[error("{0}")]
    Refused(String),
}

/// The replies to one request.
pub struct Replies(BufReader<UnixStream>);

impl Replies {
    pub fn to(socket: &Path, request: &Request) -> Result<Self, ClientError> {
        let mut stream = UnixStream::connect(socket).map_err(|error| match error.kind() {
            ErrorKind::NotFound | ErrorKind::ConnectionRefused => {
                ClientError::NoDaemon(socket.into())
            }
            ErrorKind::PermissionDenied => ClientError::NotOwner(socket.into()),
            _ => ClientError::Io(error),
        })?;
        stream.set_read_timeout(Some(REPLY_TIMEOUT)).map_err(ClientError::Io)?;
        // A busy daemon says so and hangs up, so `read` has the better account of a failure here.
        stream.write_all(&crate::protocol::line(request)).ok();
        Ok(Self(BufReader::new(stream)))
    }

    pub fn read<T: DeserializeOwned>(&mut self) -> Result<T, ClientError> {
        self.finish_line(String::new())
    }

    fn finish_line<T: DeserializeOwned>(&mut self, mut line: String) -> Result<T, ClientError> {
        while line.trim().is_empty() || !line.ends_with('\n') {
            if line.ends_with('\n') {
                line.clear();
            }
            self.0.read_line(&mut line).map_err(read_error)?;
            if !line.ends_with('\n') {
                return Err(ClientError::Closed);
            }
        }
        match serde_json::from_str(&line).map_err(ClientError::Garbled)? {
            Reply::Ok(value) => Ok(value),
            Reply::Error(message) => Err(ClientError::Refused(message)),
        }
    }

    /// Reads a reply that is a list of objects, one at a time. An error is the last item.
    pub fn rows<T: DeserializeOwned>(
        mut self,
    ) -> Result<impl Iterator<Item = Result<T, ClientError>>, ClientError> {
        let mut start = [0; ROWS_START.len()];
        self.read_bytes(&mut start)?;
        if start != ROWS_START {
            self.finish_line::<()>(String::from_utf8_lossy(&start).into())?;
        }
        let mut has_failed = false;
        Ok(std::iter::from_fn(move || {
            let row = (!has_failed).then(|| self.next_row().transpose())??;
            has_failed = row.is_err();
            Some(row)
        }))
    }

    fn next_row<T: DeserializeOwned>(&mut self) -> Result<Option<T>, ClientError> {
        let mut first = [0];
        self.read_bytes(&mut first)?;
        let opening: &[u8] = match &first {
            b"]" => return Ok(None),
            b"," => b"",
            _ => &first,
        };
        let row =
            T::deserialize(&mut serde_json::Deserializer::from_reader(opening.chain(&mut self.0)));
        row.map(Some).map_err(|error| match error.classify() {
            Category::Io | Category::Eof => read_error(error.into()),
            Category::Syntax | Category::Data => ClientError::Garbled(error),
        })
    }

    /// Reads the bytes that a reply has announced.
    pub fn read_bytes(&mut self, bytes: &mut [u8]) -> Result<(), ClientError> {
        self.0.read_exact(bytes).map_err(read_error)
    }
}

fn read_error(error: io::Error) -> ClientError {
    match error.kind() {
        ErrorKind::WouldBlock | ErrorKind::TimedOut => ClientError::Silent,
        ErrorKind::UnexpectedEof => ClientError::Closed,
        _ => ClientError::Io(error),
    }
}
