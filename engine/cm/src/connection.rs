//! One connection, the messages that it sends, and the table that holds them all.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use swml_wire::Route;
use swml_wire::cm::{self, Dreq, Grant, Mad, Rej, Rep, Req, reason, subject};

use crate::QueuePair;

/// How long a connection may stay unconfirmed, whatever timeouts and MRAs its peer sends.
pub const HALF_OPEN_LIFETIME: Duration = Duration::from_secs(180);

/// Bounds on the time between resends, which the peer chooses. Linux asks for 4.3 s.
const MIN_RESEND_INTERVAL: Duration = Duration::from_millis(100);
const MAX_RESEND_INTERVAL: Duration = Duration::from_secs(10);

/// A connection's name: the peer's address, and the communication id that the peer chose.
/// Looking messages up by their source address is what keeps one host from ending another's.
pub(crate) type Key = (Ipv4Addr, u32);

/// The way back to the sender of a request.
#[derive(Clone, Copy)]
pub(crate) struct ReturnPath {
    pub port: u8,
    pub route: Route,
    pub source_port: u16,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum State {
    /// The queue pair is in its job, and our REP awaits an RTU or data.
    HalfOpen {
        resends_left: u8,
        expiry: Instant,
    },
    Established,
    /// Our DREQ awaits a DREP.
    Closing {
        resends_left: u8,
    },
    /// Remembered for a while, so that a late copy of its REQ does not open it again.
    TimeWait,
}

#[derive(Clone)]
pub(crate) struct Connection {
    pub state: State,
    pub deadline: Option<Instant>,
    pub path: ReturnPath,
    pub req: Req,
    pub transaction: u64,
    pub queue_pair: QueuePair,
    pub local_id: u32,
    pub local_guid: u64,
    pub local_qpn: u32,
    /// Why the switch ended it.
    pub disconnect_reason: String,
}

impl Connection {
    pub fn key(&self) -> Key {
        (self.queue_pair.ip, self.req.local_id)
    }

    pub fn is_in_job(&self) -> bool {
        matches!(self.state, State::HalfOpen { .. } | State::Established)
    }

    pub fn resend_interval(&self) -> Duration {
        cm::timeout(self.req.local_response_timeout).clamp(MIN_RESEND_INTERVAL, MAX_RESEND_INTERVAL)
    }

    pub fn rep(&self) -> Mad {
        let slots = self.queue_pair.packets_per_message();
        let grant = Grant {
            packet_size: self.queue_pair.packet_size.bytes() as u16,
            first_slot: u32::from(self.queue_pair.join.queue) * slots,
            slots,
        };
        // The starting PSN stays 0: the switch takes a message's first packet at any PSN.
        let rep = Rep {
            local_id: self.local_id,
            remote_id: self.req.local_id,
            local_qpn: self.local_qpn,
            local_guid: self.local_guid,
            failover: Rep::FAILOVER_UNSUPPORTED,
            private_data: grant.to_bytes(),
            ..Rep::default()
        };
        Mad::new(self.transaction, rep)
    }

    pub fn dreq(&self) -> Mad {
        let dreq = Dreq {
            local_id: self.local_id,
            remote_id: self.req.local_id,
            remote_qpn: self.req.local_qpn,
            private_data: cm::text(&self.disconnect_reason),
        };
        // A DREQ opens a transaction of its own, and the GUID is a number that no other has.
        Mad::new(self.local_guid, dreq)
    }

    /// A REJ for a timeout names its sender by GUID (12.6.7.2).
    pub fn timeout_rej(&self) -> Mad {
        let mut rej = Rej {
            local_id: self.local_id,
            remote_id: self.req.local_id,
            subject: subject::OTHER,
            reason: reason::TIMEOUT,
            info_len: 8,
            private_data: cm::text("the daemon got neither an RTU nor data in answer to its REP"),
            ..Rej::default()
        };
        rej.info[..8].copy_from_slice(&self.local_guid.to_be_bytes());
        Mad::new(self.transaction, rej)
    }
}

/// Connections change only by [`Table::put`], which keeps the timers and the counts true.
#[derive(Default)]
pub(crate) struct Table {
    connections: BTreeMap<Key, Connection>,
    timers: BTreeSet<(Instant, Key)>,
    half_open: usize,
    ended: usize,
}

impl Table {
    pub fn get(&self, key: Key) -> Option<Connection> {
        self.connections.get(&key).cloned()
    }

    pub fn put(&mut self, connection: Connection, state: State, deadline: Option<Instant>) {
        let key = connection.key();
        self.remove(key);
        self.timers.extend(deadline.map(|deadline| (deadline, key)));
        if let Some(count) = self.count_of(state) {
            *count += 1;
        }
        self.connections.insert(key, Connection { state, deadline, ..connection });
    }

    pub fn remove(&mut self, key: Key) {
        let Some(old) = self.connections.remove(&key) else { return };
        if let Some(deadline) = old.deadline {
            self.timers.remove(&(deadline, key));
        }
        if let Some(count) = self.count_of(old.state) {
            *count -= 1;
        }
    }

    fn count_of(&mut self, state: State) -> Option<&mut usize> {
        match state {
            State::HalfOpen { .. } => Some(&mut self.half_open),
            State::Established => None,
            State::Closing { .. } | State::TimeWait => Some(&mut self.ended),
        }
    }

    pub fn half_open(&self) -> usize {
        self.half_open
    }

    /// Connections that have left their job and are not yet forgotten.
    pub fn ended(&self) -> usize {
        self.ended
    }

    pub fn next_timer(&self) -> Option<(Instant, Key)> {
        self.timers.first().copied()
    }

    pub fn all(&self) -> impl Iterator<Item = &Connection> {
        self.connections.values()
    }

    pub fn of_peer(&self, peer: Ipv4Addr) -> impl Iterator<Item = &Connection> {
        self.connections.range((peer, 0)..=(peer, u32::MAX)).map(|(_, connection)| connection)
    }
}
