//! A comm's requests, from their posting until NCCL has seen them done.

use std::{
    collections::VecDeque,
    io::{self, ErrorKind},
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use bytemuck::{Pod, Zeroable, bytes_of, bytes_of_mut};
use socket2::Socket;

use super::{
    Direction,
    helpers::Helpers,
    silence,
    socket::{self, Span},
    stream::Stream,
    width::{Claim, Width},
};
use crate::abi::{Failure, Status};

/// `NCCL_NET_MAX_REQUESTS`.
pub const MAX_REQUESTS: usize = 32;
/// Waking a helper costs more than moving less than this.
const MIN_PIECE_BYTES: usize = 128 << 10;
const PAGE_BYTES: usize = 4096;
const SILENCE_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// It comes before each message on the control stream.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
struct Header {
    size: u32,
    /// With none, the message follows on the control stream.
    pieces: u32,
    /// The kernel packs all that a thread sends into the same pages, so less than a cache line would
    /// misalign the copies after it.
    padding: [u32; 14],
}

pub struct Comm {
    direction: Direction,
    peer: SocketAddr,
    control: Socket,
    streams: Vec<Arc<Stream>>,
    /// Both ends deal pieces to the streams in turn.
    next_stream: usize,
    helpers: Option<Arc<Helpers>>,
    requests: [Request; MAX_REQUESTS],
    /// The requests that still need the control stream, in order.
    queue: VecDeque<usize>,
    /// Of the first of those.
    header: Header,
    header_len: usize,
    /// It ends the requests in the queue, and no earlier ones.
    failure: Option<Failure>,
    _claim: Claim,
}

struct Request {
    stage: Stage,
    size: usize,
    /// What has neither moved nor been dealt to a data stream.
    rest: Span,
    /// The stream and the number of each piece that is not known to have finished.
    pieces: Vec<(usize, u64)>,
    next_silence_check: Instant,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Free,
    Queued,
    Dealt,
}

impl Comm {
    /// The last socket is the control stream.
    pub fn new(
        direction: Direction,
        peer: SocketAddr,
        mut sockets: Vec<Socket>,
        width: Width,
    ) -> Result<Self, Failure> {
        let comm = Self {
            direction,
            peer,
            control: sockets.pop().expect("there is a control stream"),
            streams: sockets.into_iter().map(|it| Stream::new(it, direction).into()).collect(),
            next_stream: 0,
            helpers: Some(width.helpers()).filter(|&it| it > 0).map(Helpers::hire).transpose()?,
            requests: std::array::from_fn(|_| Request {
                stage: Stage::Free,
                size: 0,
                rest: Span::EMPTY,
                pieces: Vec::with_capacity(width.streams),
                next_silence_check: Instant::now(),
            }),
            queue: VecDeque::with_capacity(MAX_REQUESTS),
            header: Header::default(),
            header_len: 0,
            failure: None,
            _claim: Claim::new(width),
        };
        if let Some(helpers) = &comm.helpers {
            comm.streams.iter().try_for_each(|stream| helpers.add(stream))?;
        }
        Ok(comm)
    }

    /// Returns the request's slot, unless all are in use. Its size must fit a [`Header`].
    pub fn post(&mut self, memory: Span) -> Option<usize> {
        let slot = self.requests.iter().position(|it| it.stage == Stage::Free)?;
        let request = &mut self.requests[slot];
        (request.stage, request.size, request.rest) = (Stage::Queued, memory.len(), memory);
        request.next_silence_check = Instant::now() + *silence::LIMIT;
        self.queue.push_back(slot);
        if self.direction == Direction::Send {
            self.advance(slot);
        }
        Some(slot)
    }

    /// Returns the message's size if the request is done, which frees its slot.
    pub fn test(&mut self, slot: usize) -> Result<Option<usize>, Failure> {
        self.advance(slot);
        let is_done = match self.requests[slot].stage {
            Stage::Free => return Err(Status::InvalidUsage.because("the request is already done")),
            Stage::Queued => self.failure.clone().map_or(Ok(false), Err)?,
            Stage::Dealt => self.help(slot)?,
        };
        if !is_done {
            return self.check_silence(slot).map(|()| None);
        }
        self.requests[slot].stage = Stage::Free;
        Ok(Some(self.requests[slot].size))
    }

    /// Gives all memory back to NCCL. If a request had some, the comm is of no more use.
    pub fn cancel(&mut self) {
        if self.requests.iter().any(|it| it.stage != Stage::Free) {
            self.streams.iter().for_each(|stream| stream.cancel());
            self.failure = Some(Status::InvalidUsage.because("a request lost its memory"));
        }
    }

    /// Moves what the control stream allows, but does not keep a finished `slot` waiting.
    fn advance(&mut self, slot: usize) {
        while self.failure.is_none()
            && (self.requests[slot].stage == Stage::Queued
                || !self.requests[slot].pieces.is_empty())
            && let Some(&first) = self.queue.front()
        {
            match self.announce(first) {
                Ok(false) => return,
                Ok(true) => self.deal(first),
                Err(failure) => self.failure = Some(failure),
            }
        }
    }

    /// Returns whether the first request in the queue has finished with the control stream.
    fn announce(&mut self, slot: usize) -> Result<bool, Failure> {
        let peer = self.peer;
        let lost = |error| lost(peer, &error);
        if self.direction == Direction::Send && self.header_len == 0 {
            let size = self.requests[slot].size;
            (self.header.size, self.header.pieces) = (size as u32, self.count_pieces(size) as u32);
        }
        let request = &mut self.requests[slot];
        if self.direction == Direction::Send {
            let header = &bytes_of(&self.header)[self.header_len..];
            let body =
                if self.header.pieces == 0 { &mut request.rest } else { &mut { Span::EMPTY } };
            self.header_len += body.send_after(header, &self.control).map_err(lost)?;
        } else {
            let rest = &mut bytes_of_mut(&mut self.header)[self.header_len..];
            self.header_len += socket::read(&self.control, rest).map_err(lost)?;
            if self.header_len < size_of::<Header>() {
                return Ok(false);
            }
            let size = self.header.size as usize;
            if size > request.size {
                return Err(too_large(peer, size, request.size));
            } else if self.header.pieces as usize > self.streams.len() {
                return Err(lost(ErrorKind::InvalidData.into()));
            } else if size < request.size {
                (request.size, request.rest) = (size, request.rest.take(size));
            }
            if self.header.pieces == 0 {
                request.rest.advance(&self.control, self.direction).map_err(lost)?;
            }
        }
        let has_moved = request.rest.is_empty() || self.header.pieces > 0;
        Ok(self.header_len == size_of::<Header>() && has_moved)
    }

    /// Large pieces cost less, so a message is cut only as far as others leave streams idle.
    fn count_pieces(&self, size: usize) -> usize {
        if size < MIN_PIECE_BYTES {
            return 0;
        }
        let outstanding = self.requests.iter().filter(|it| it.stage != Stage::Free).count();
        (size / MIN_PIECE_BYTES).min(self.streams.len().div_ceil(outstanding))
    }

    /// Takes the first request out of the queue, and deals what is left of it to the data streams.
    fn deal(&mut self, slot: usize) {
        self.queue.pop_front();
        self.header_len = 0;
        let request = &mut self.requests[slot];
        request.stage = Stage::Dealt;
        while !request.rest.is_empty() {
            let len =
                request.size.div_ceil(self.header.pieces as usize).next_multiple_of(PAGE_BYTES);
            let stream = &self.streams[self.next_stream];
            request.pieces.push((self.next_stream, stream.post(request.rest.take(len))));
            self.helpers.iter().for_each(|helpers| helpers.watch(stream));
            self.next_stream = (self.next_stream + 1) % self.streams.len();
        }
    }

    /// Works on the request's pieces, as NCCL's thread would only spin. Returns whether all are done.
    fn help(&mut self, slot: usize) -> Result<bool, Failure> {
        let pieces = &mut self.requests[slot].pieces;
        for index in (0..pieces.len()).rev() {
            let (stream, piece) = (&self.streams[pieces[index].0], pieces[index].1);
            let has_finished =
                || stream.has_finished(piece).map_err(|error| lost(self.peer, error));
            if !has_finished()? {
                stream.help();
            }
            if has_finished()? {
                pieces.swap_remove(index);
            }
        }
        Ok(pieces.is_empty())
    }

    fn check_silence(&mut self, slot: usize) -> Result<(), Failure> {
        let (now, due) = (Instant::now(), &mut self.requests[slot].next_silence_check);
        if now < *due {
            return Ok(());
        }
        *due = now + SILENCE_CHECK_INTERVAL;
        let mut sockets = self.streams.iter().map(|it| &it.socket).chain([&self.control]);
        if sockets.any(silence::is_too_long) {
            return Err(lost(self.peer, &ErrorKind::TimedOut.into()));
        }
        Ok(())
    }
}

impl Drop for Comm {
    fn drop(&mut self) {
        for stream in &self.streams {
            stream.cancel();
            self.helpers.iter().for_each(|helpers| helpers.remove(stream));
        }
    }
}

fn lost(peer: SocketAddr, error: &io::Error) -> Failure {
    let cause = match error.kind() {
        ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => {
            "it has ended or aborted, and its own log may say why".into()
        }
        ErrorKind::TimedOut | ErrorKind::HostUnreachable => "its host has stopped answering".into(),
        _ => error.to_string(),
    };
    Status::RemoteError.because(format!("lost the rank at {peer}: {cause}"))
}

fn too_large(peer: SocketAddr, sent: usize, expected: usize) -> Failure {
    Status::InvalidUsage.because(format!(
        "the rank at {peer} sent {sent} bytes where at most {expected} were expected: all ranks \
         must make the same calls with the same sizes, and have the same NCCL_ALGO and NCCL_PROTO"
    ))
}
