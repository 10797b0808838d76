//! The calls of a rank whose leader does the rest.

use std::{
    collections::VecDeque,
    io,
    os::fd::{AsFd, BorrowedFd},
    time::Duration,
};

use memmap2::MmapMut;
use socket2::Socket;
use swml_limits::MAX_DAEMONS;
use swml_wire::{
    MAX_WORKERS,
    native::{Block, Header, Operation},
};

use super::link::{self, CALL_ENDED, HostKey, MAX_BUFFERS};
use crate::{Error, Statistics, engine::Engine, error::failed_to, tensor::Tensors};

pub struct FollowerEngine {
    /// It is gone once the leader has closed it. The job's controller then says why.
    socket: Option<Socket>,
    timeout: Duration,
    buffers: Vec<MmapMut>,
    /// The unfinished calls: those with their results, those with the leader, and the others.
    ended: usize,
    with_leader: VecDeque<(Operation, usize)>,
    queued: VecDeque<Operation>,
    last_progress: Duration,
    fractions: Vec<f32>,
}

impl FollowerEngine {
    /// It fails until the leader listens.
    pub fn connect(key: HostKey, rank: usize, timeout: Duration) -> Result<Self, Error> {
        let connect = || -> io::Result<_> {
            let socket = link::new_socket()?;
            socket.connect(&key.address()?)?;
            link::send(&socket, &key.greeting(rank as u32), None).map(|()| socket)
        };
        Ok(Self {
            socket: Some(connect().map_err(failed_to("reach the lowest rank on this host"))?),
            timeout,
            buffers: Vec::new(),
            ended: 0,
            with_leader: VecDeque::new(),
            queued: VecDeque::new(),
            last_progress: Duration::ZERO,
            fractions: Vec::new(),
        })
    }

    pub fn with_shares(self, count: usize) -> Self {
        Self { fractions: vec![(count as f32).recip(); count], ..self }
    }

    fn hand_over(&mut self, operation: Operation, calls: &mut Tensors<'_>) -> io::Result<()> {
        let len = operation.wire_len() as usize;
        let free = (0..self.buffers.len())
            .filter(|&index| self.with_leader.iter().all(|call| call.1 != index));
        // The smallest that fits is best, and failing that, the largest is replaced.
        let best = free.min_by_key(|&index| {
            (self.buffers[index].len() < len, self.buffers[index].len().abs_diff(len))
        });
        let (index, mut file) = (best.unwrap_or(self.buffers.len()), None);
        if self.buffers.get(index).is_none_or(|buffer| buffer.len() < len) {
            let (new, memory) = link::new_buffer(len)?;
            self.buffers.splice(index..self.buffers.len().min(index + 1), [memory]);
            file = Some(new);
        }
        let call = &mut calls[self.ended + self.with_leader.len()];
        call.copy_to(operation.value_type, 0..len, &mut self.buffers[index][..len]);
        self.with_leader.push_back((operation, index));

        let header = Header {
            slot: index as u16,
            block: Block { operation, ..Block::default() },
            ..Header::default()
        };
        match self
            .socket
            .as_ref()
            .map(|socket| link::send(socket, &header.wrap(&[]), file.as_ref()))
        {
            Some(Err(error)) if !link::has_closed(&error) => Err(error),
            _ => Ok(()),
        }
    }

    fn take_answers(&mut self, calls: &mut Tensors<'_>) -> io::Result<bool> {
        let (mut words, mut has_received) = ([0_u32; 1 + MAX_DAEMONS + MAX_WORKERS], false);
        while let Some(socket) = &self.socket
            && let Some((len, _)) = link::receive(socket, bytemuck::cast_slice_mut(&mut words))?
        {
            has_received = true;
            if len == 0 {
                self.socket = None;
            } else if words[0] == CALL_ENDED
                && let Some((operation, index)) = self.with_leader.pop_front()
            {
                let len = operation.wire_len() as usize;
                calls[self.ended].write(operation.value_type, 0..len, &self.buffers[index][..len]);
                self.ended += 1;
                self.fractions
                    .iter_mut()
                    .zip(&words[1..])
                    .for_each(|(own, &bits)| *own = f32::from_bits(bits));
            }
        }
        Ok(has_received)
    }
}

impl Engine for FollowerEngine {
    fn begin(&mut self, operation: Operation) -> Result<(), Error> {
        self.queued.push_back(operation);
        Ok(())
    }

    fn poll(&mut self, calls: &mut Tensors<'_>, now: Duration) -> Result<bool, Error> {
        let action = "share memory with the lowest rank on this host";
        let has_received = self.take_answers(calls).map_err(failed_to(action))?;
        if has_received || self.with_leader.is_empty() {
            self.last_progress = now;
        }
        while self.with_leader.len() < MAX_BUFFERS
            && let Some(operation) = self.queued.pop_front()
        {
            self.hand_over(operation, calls).map_err(failed_to(action))?;
        }
        if now >= self.last_progress + self.timeout {
            return Err(Error::Stalled { waited: self.timeout });
        }
        Ok(has_received)
    }

    fn finished(&mut self) -> bool {
        self.ended.checked_sub(1).map(|rest| self.ended = rest).is_some()
    }

    fn next_tick(&self) -> Option<Duration> {
        Some(self.last_progress + self.timeout)
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.socket.iter().map(AsFd::as_fd).collect()
    }

    fn statistics(&self) -> Statistics {
        Statistics::default()
    }

    fn fractions(&self) -> &[f32] {
        &self.fractions
    }
}
