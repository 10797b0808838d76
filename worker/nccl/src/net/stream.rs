//! A data stream, whose pieces any one thread at a time may move.

use std::{
    io,
    sync::{
        Mutex, OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
};

use crossbeam_queue::ArrayQueue;
use socket2::Socket;

use super::{Direction, comm::MAX_REQUESTS, socket::Span};

pub struct Stream {
    pub socket: Socket,
    pub direction: Direction,
    /// Set from when the helpers are asked to wait for the socket until one has done its turn.
    pub is_watched: AtomicBool,
    waiting: ArrayQueue<Span>,
    /// The rest of the piece in hand. Its lock is the right to touch NCCL's memory.
    current: Mutex<Span>,
    posted: AtomicU64,
    finished: AtomicU64,
    failure: OnceLock<io::Error>,
}

impl Stream {
    pub fn new(socket: Socket, direction: Direction) -> Self {
        Self {
            socket,
            direction,
            is_watched: false.into(),
            waiting: ArrayQueue::new(MAX_REQUESTS),
            current: Span::EMPTY.into(),
            posted: 0.into(),
            finished: 0.into(),
            failure: OnceLock::new(),
        }
    }

    /// Returns the number by which to ask about the piece, which must not be empty.
    pub fn post(&self, piece: Span) -> u64 {
        assert!(self.waiting.push(piece).is_ok(), "a request has one piece on a stream");
        self.posted.fetch_add(1, SeqCst)
    }

    pub fn has_finished(&self, piece: u64) -> Result<bool, &io::Error> {
        // A failure does not concern the pieces before it, so it is read first.
        let failure = self.failure.get();
        if piece < self.finished.load(SeqCst) { Ok(true) } else { failure.map_or(Ok(false), Err) }
    }

    pub fn has_work(&self) -> bool {
        self.finished.load(SeqCst) < self.posted.load(SeqCst) && self.failure.get().is_none()
    }

    /// Moves pieces for as long as the socket allows.
    pub fn advance(&self) {
        let mut current = self.current.lock().unwrap();
        while self.step(&mut current) {}
    }

    /// Moves at most one piece, unless another thread is at it.
    pub fn help(&self) {
        if let Ok(mut current) = self.current.try_lock() {
            self.step(&mut current);
        }
    }

    /// No thread touches a piece once this has returned.
    pub fn cancel(&self) {
        self.failure.get_or_init(|| io::ErrorKind::ConnectionAborted.into());
        drop(self.current.lock());
    }

    /// Returns whether it finished a piece.
    fn step(&self, current: &mut Span) -> bool {
        if self.failure.get().is_some() {
            return false;
        }
        if current.is_empty() {
            let Some(next) = self.waiting.pop() else { return false };
            *current = next;
        }
        if let Err(error) = current.advance(&self.socket, self.direction) {
            self.failure.get_or_init(|| error);
        } else if current.is_empty() {
            self.finished.fetch_add(1, SeqCst);
        }
        current.is_empty()
    }
}
