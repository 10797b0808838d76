//! The passive side's state machine (InfiniBand specification, volume 1, 12.9.7).

use std::collections::HashMap;
use std::mem;
use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use swml_limits::{Refusal, require};
use swml_wire::cm::{self, Apr, Drep, Dreq, Lap, Mad, Message, Mra, Rej, Req, subject};
use swml_wire::{Datagram, Ethernet, MacAddr, Malformed, Route, roce};

use crate::connection::{Connection, HALF_OPEN_LIFETIME, Key, ReturnPath, State, Table};
use crate::{Departure, Jobs, admission};

/// Connections that may await their RTU at one time.
pub const MAX_HALF_OPEN: usize = 4096;
/// How long an ended connection is remembered, and how many are.
const TIME_WAIT: Duration = Duration::from_secs(30);
const MAX_ENDED: usize = 1 << 16;

/// A port, and a finished Ethernet frame to send on it.
pub type Outgoing = (u8, Vec<u8>);

pub struct ConnectionManager {
    mac: MacAddr,
    ip: Ipv4Addr,
    table: Table,
    /// The id of the launch that last joined each job port.
    launches: HashMap<u16, u64>,
    serial: u32,
    psn: u32,
    outbox: Vec<Outgoing>,
}

impl ConnectionManager {
    /// `seed` should differ from one start to the next, so that a worker which outlives the switch
    /// does not take new connections for its old ones.
    pub fn new(mac: MacAddr, ip: Ipv4Addr, seed: u32) -> Self {
        let (table, launches, outbox) = Default::default();
        Self { mac, ip, table, launches, serial: seed, psn: 0, outbox }
    }

    /// Handles a frame for queue pair 1 that arrived on `port` with a good ICRC.
    pub fn receive(
        &mut self,
        now: Instant,
        port: u8,
        frame: &[u8],
        jobs: &mut impl Jobs,
    ) -> Result<Vec<Outgoing>, Malformed> {
        let (ethernet, datagram) = (Ethernet::parse(frame)?, Datagram::in_frame(frame)?);
        let mad = Mad::parse(datagram.payload)?;
        let peer = datagram.source;
        let route = Route {
            source_mac: self.mac,
            destination_mac: ethernet.source,
            vlan: ethernet.vlan,
            source_ip: self.ip,
            destination_ip: peer,
            dscp: datagram.dscp(),
        };
        let path = ReturnPath { port, route, source_port: datagram.ports.source };

        let mut answer: Option<Message> = None;
        match &mad.message {
            Message::Req(req) => {
                if let Err(refusal) = self.on_req(now, path, &mad, req, jobs) {
                    jobs.refused(peer, &refusal);
                    answer = Some(admission::rejection(req, &refusal).into());
                }
            }
            _ if mad.class_version != cm::CLASS_VERSION => return Err(Malformed::OtherProtocol),
            Message::Rtu(rtu) => self.on_rtu((peer, rtu.local_id), rtu.remote_id),
            Message::Mra(mra) => self.on_mra(now, peer, mra),
            Message::Rej(rej) => self.on_rej(now, peer, rej, jobs),
            Message::Dreq(dreq) => answer = self.on_dreq(now, peer, dreq, jobs).map(Message::from),
            Message::Drep(drep) => self.on_drep(now, peer, drep),
            Message::Lap(lap) => answer = Some(self.on_lap(peer, lap).into()),
            Message::SidrReq(sidr) => answer = Some(admission::describe(sidr, peer, jobs).into()),
            // These answer questions that the switch never asks.
            Message::Rep(_) | Message::SidrRep(_) | Message::Apr(_) => {}
        }
        if let Some(answer) = answer {
            self.send(path, &Mad::new(mad.transaction, answer));
        }
        Ok(mem::take(&mut self.outbox))
    }

    /// When [`ConnectionManager::tick`] next has work.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.table.next_timer().map(|(deadline, _)| deadline)
    }

    /// Resends what is still unanswered, and gives up on what has been so for too long.
    pub fn tick(&mut self, now: Instant, jobs: &mut impl Jobs) -> Vec<Outgoing> {
        while let Some((deadline, key)) = self.table.next_timer()
            && deadline <= now
            && let Some(connection) = self.table.get(key)
        {
            let next = now + connection.resend_interval();
            match connection.state {
                State::HalfOpen { .. } if jobs.has_carried_data(&connection.queue_pair) => {
                    self.table.put(connection, State::Established, None);
                }
                State::HalfOpen { resends_left: left @ 1.., expiry } if now < expiry => {
                    self.send(connection.path, &connection.rep());
                    let state = State::HalfOpen { resends_left: left - 1, expiry };
                    self.table.put(connection, state, Some(next.min(expiry)));
                }
                State::HalfOpen { .. } => {
                    self.send(connection.path, &connection.timeout_rej());
                    self.finish(now, connection, Departure::TimedOut, jobs);
                }
                State::Closing { resends_left: left @ 1.. } => {
                    self.send(connection.path, &connection.dreq());
                    let state = State::Closing { resends_left: left - 1 };
                    self.table.put(connection, state, Some(next));
                }
                State::Closing { .. } => self.linger(connection, State::TimeWait, now + TIME_WAIT),
                State::Established | State::TimeWait => self.table.remove(key),
            }
        }
        mem::take(&mut self.outbox)
    }

    /// Tells the workers of a job that it is gone, and `why`. [`Jobs::leave`] is not called.
    pub fn disconnect_job(&mut self, now: Instant, job_port: u16, why: &str) -> Vec<Outgoing> {
        self.disconnect_where(now, why, |port| port == job_port);
        mem::take(&mut self.outbox)
    }

    /// As [`ConnectionManager::disconnect_job`], for every job.
    pub fn disconnect_all(&mut self, now: Instant, why: &str) -> Vec<Outgoing> {
        self.disconnect_where(now, why, |_| true);
        mem::take(&mut self.outbox)
    }

    fn on_req(
        &mut self,
        now: Instant,
        path: ReturnPath,
        mad: &Mad,
        req: &Req,
        jobs: &mut impl Jobs,
    ) -> Result<(), Refusal> {
        let version = mad.class_version;
        require!(version == cm::CLASS_VERSION, ClassVersion, "CM class version {version} is not 2");
        let queue_pair = admission::examine(req, &path.route, jobs)?;
        if let Some(known) = self.table.get((queue_pair.ip, req.local_id))
            && (known.req, known.transaction) == (*req, mad.transaction)
        {
            require!(known.is_in_job(), Stale, "this connection has already ended");
            self.send(path, &known.rep());
            return Ok(());
        }
        let has_room = self.table.half_open() < MAX_HALF_OPEN;
        require!(has_room, Full, "{MAX_HALF_OPEN} connections are already half open: try again");
        self.supersede(now, queue_pair.ip, req, jobs);

        let local_qpn = jobs.join(&queue_pair)?;
        let (job_port, job_id) = (queue_pair.job_port, queue_pair.join.job_id);
        if self.launches.insert(job_port, job_id) != Some(job_id) {
            let why = format!("job id {job_id} has replaced this job");
            self.disconnect_where(now, &why, |port| port == job_port);
        }

        self.serial = self.serial.wrapping_add(1);
        let expiry = now + HALF_OPEN_LIFETIME;
        let state = State::HalfOpen { resends_left: req.max_cm_retries, expiry };
        let connection = Connection {
            state,
            deadline: None,
            path,
            req: *req,
            transaction: mad.transaction,
            queue_pair,
            local_id: u32::from(roce::CM_ID_PREFIX) << 16 | self.serial & 0xffff,
            // Linux rejects a second connection with the same GUID and QPN as stale, and our QPNs
            // repeat from job to job. So each connection has a GUID of its own.
            local_guid: u64::from(self.ip.to_bits()) << 32 | u64::from(self.serial),
            local_qpn,
            disconnect_reason: String::new(),
        };
        self.send(path, &connection.rep());
        let deadline = now + connection.resend_interval();
        self.table.put(connection, state, Some(deadline));
        Ok(())
    }

    /// A host gives a QPN or a communication id to one connection at a time. When it reuses one,
    /// the earlier holder has died without a DREQ, and must not keep a restarted worker out.
    fn supersede(&mut self, now: Instant, peer: Ipv4Addr, req: &Req, jobs: &mut impl Jobs) {
        let is_dead = |old: &&Connection| {
            let same_qp =
                (old.req.local_guid, old.req.local_qpn) == (req.local_guid, req.local_qpn);
            old.is_in_job() && (same_qp || old.req.local_id == req.local_id)
        };
        let dead: Vec<_> = self.table.of_peer(peer).filter(is_dead).cloned().collect();
        for connection in dead {
            self.finish(now, connection, Departure::Superseded, jobs);
        }
    }

    /// The connection that a message belongs to, if both of its ids are right.
    fn find(&self, key: Key, local_id: u32) -> Option<Connection> {
        self.table.get(key).filter(|connection| connection.local_id == local_id)
    }

    fn on_rtu(&mut self, key: Key, local_id: u32) {
        if let Some(connection) = self.find(key, local_id).filter(Connection::is_in_job) {
            self.table.put(connection, State::Established, None);
        }
    }

    fn on_mra(&mut self, now: Instant, peer: Ipv4Addr, mra: &Mra) {
        if let Some(connection) = self.find((peer, mra.local_id), mra.remote_id)
            && let state @ State::HalfOpen { expiry, .. } = connection.state
            && mra.subject == subject::REP
        {
            let wait = cm::timeout(mra.service_timeout) + connection.resend_interval();
            self.table.put(connection, state, Some(expiry.min(now + wait)));
        }
    }

    fn on_rej(&mut self, now: Instant, peer: Ipv4Addr, rej: &Rej, jobs: &mut impl Jobs) {
        // A peer that gives up before our REP arrives does not know our id.
        if let Some(connection) = self.table.get((peer, rej.local_id))
            && [0, connection.local_id].contains(&rej.remote_id)
        {
            self.finish(now, connection, Departure::Rejected, jobs);
        }
    }

    fn on_dreq(
        &mut self,
        now: Instant,
        peer: Ipv4Addr,
        dreq: &Dreq,
        jobs: &mut impl Jobs,
    ) -> Option<Drep> {
        // An unknown connection is confirmed too, or its owner would ask for a minute more.
        if let Some(connection) = self.find((peer, dreq.local_id), dreq.remote_id) {
            if dreq.remote_qpn != connection.local_qpn {
                return None;
            }
            self.finish(now, connection, Departure::Disconnected, jobs);
        }
        Some(Drep { local_id: dreq.remote_id, remote_id: dreq.local_id, ..Drep::default() })
    }

    fn on_drep(&mut self, now: Instant, peer: Ipv4Addr, drep: &Drep) {
        if let Some(connection) = self.find((peer, drep.local_id), drep.remote_id)
            && matches!(connection.state, State::Closing { .. })
        {
            self.linger(connection, State::TimeWait, now + TIME_WAIT);
        }
    }

    fn on_lap(&self, peer: Ipv4Addr, lap: &Lap) -> Apr {
        let connection = self.find((peer, lap.local_id), lap.remote_id);
        let (status, text) = match connection.filter(Connection::is_in_job) {
            Some(_) => (Apr::UNSUPPORTED, "replies follow the path of the worker's own packets"),
            None => (Apr::INVALID_ID, "the daemon has no such connection"),
        };
        let (local_id, remote_id) = (lap.remote_id, lap.local_id);
        Apr { local_id, remote_id, status, private_data: cm::text(text), ..Apr::default() }
    }

    fn disconnect_where(&mut self, now: Instant, why: &str, is_gone: impl Fn(u16) -> bool) {
        let is_affected =
            |each: &&Connection| each.is_in_job() && is_gone(each.queue_pair.job_port);
        let affected: Vec<_> = self.table.all().filter(is_affected).cloned().collect();
        for mut connection in affected {
            connection.disconnect_reason = why.into();
            self.send(connection.path, &connection.dreq());
            let state = State::Closing { resends_left: connection.req.max_cm_retries };
            let deadline = now + connection.resend_interval();
            self.linger(connection, state, deadline);
        }
    }

    /// Ends a connection about which nothing more needs to be said.
    fn finish(&mut self, now: Instant, ended: Connection, why: Departure, jobs: &mut impl Jobs) {
        if ended.is_in_job() {
            jobs.leave(&ended.queue_pair, why);
        }
        self.linger(ended, State::TimeWait, now + TIME_WAIT);
    }

    /// Keeps a connection that has left its job until `deadline`, if there is room.
    fn linger(&mut self, connection: Connection, state: State, deadline: Instant) {
        self.table.remove(connection.key());
        if self.table.ended() < MAX_ENDED {
            self.table.put(connection, state, Some(deadline));
        }
    }

    fn send(&mut self, path: ReturnPath, mad: &Mad) {
        self.outbox.push((path.port, mad.to_frame(&path.route, path.source_port, self.psn)));
        self.psn = roce::next_psn(self.psn);
    }
}
