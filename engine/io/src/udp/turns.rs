//! Chooses which of a lane's sockets to read next.
//!
//! Most jobs use one socket, and asking epoll about it would cost a system call for each message.

use nix::sys::epoll::{EpollEvent, EpollFlags, EpollTimeout};

use super::LaneSockets;
use crate::sys::Counter;

/// The most sockets that epoll names at once.
pub const MAX_READY: usize = 16;
/// A socket that epoll has named this often in a row, and no other, is read without asking.
const STREAK: usize = 8;
/// It then gets this many turns between two questions, which is as long as another socket can wait.
const UNASKED_TURNS: usize = 15;

pub struct Turns {
    /// Sockets that epoll named and that have not had their turn.
    ready: Vec<usize>,
    /// The socket that epoll named last, how often in a row, and its turns until the next question.
    latest: usize,
    streak: usize,
    unasked: usize,
}

impl Turns {
    pub fn new() -> Self {
        Self { ready: Vec::with_capacity(MAX_READY), latest: 0, streak: 0, unasked: 0 }
    }

    /// Returns the position of a socket that may have something. Replies that ICMP says have not
    /// arrived are added to `lost`.
    pub fn next(&mut self, sockets: &LaneSockets, lost: &Counter) -> Option<usize> {
        if self.unasked > 0 && self.ready.is_empty() {
            self.unasked -= 1;
            return Some(self.latest);
        }
        if self.ready.is_empty() {
            self.ask(sockets, lost);
        }
        self.ready.pop()
    }

    /// Whether a socket is known to have something.
    pub fn has_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    fn ask(&mut self, sockets: &LaneSockets, lost: &Counter) {
        let mut events = [EpollEvent::empty(); MAX_READY];
        let count = sockets.epoll.wait(&mut events, EpollTimeout::ZERO).unwrap_or(0);
        for event in &events[..count] {
            let position = event.data() as usize;
            self.streak = if position == self.latest { STREAK.min(self.streak + 1) } else { 0 };
            self.latest = position;
            if event.events().contains(EpollFlags::EPOLLERR) {
                lost.add(sockets.take_errors(position));
                // Only epoll tells of further errors, and they fill the socket's buffer.
                self.streak = 0;
            }
            self.ready.push(position);
        }
        if self.streak == STREAK {
            self.unasked = UNASKED_TURNS;
        }
    }
}
