//! A leader's followers: their calls, and the reduction of the host's values.

use std::{
    collections::VecDeque,
    io,
    os::fd::{AsFd, BorrowedFd},
};

use memmap2::MmapMut;
use socket2::Socket;
use swml_switch::reduce::reduce_part;
use swml_wire::native::{HEADER_LEN, Header, MAX_PAYLOAD, Operation};

use super::link::{self, CALL_ENDED, HostKey, STILL_PROGRESSING};
use crate::{Error, error::failed_to, protocol::native::Part, tensor::Tensor};

struct Follower {
    rank: u32,
    /// It is gone once the follower has closed it. The job's controller then says why.
    socket: Option<Socket>,
    buffers: Vec<MmapMut>,
    /// Its unfinished calls, each with the index of its buffer.
    calls: VecDeque<(Operation, usize)>,
}

/// The other ranks on this host, in rank order.
#[derive(Default)]
pub struct Followers {
    followers: Vec<Follower>,
    /// The ranks of the job, if any host has several. Each host then divides its part of an average.
    ranks: Option<usize>,
    own_values: Vec<u8>,
}

impl Followers {
    /// Followers can connect from now on.
    pub fn listen(key: HostKey, count: usize) -> Result<Socket, Error> {
        let listen = || -> io::Result<_> {
            let listener = link::new_socket()?;
            listener.set_nonblocking(true)?;
            listener.bind(&key.address()?)?;
            listener.listen(count as i32 + 16).map(|()| listener)
        };
        listen().map_err(failed_to("listen for the other ranks on this host"))
    }

    /// Takes the connections of the followers with `ranks`, all of which have been made.
    pub fn accept(
        listener: &Socket,
        key: HostKey,
        ranks: &[u32],
        job_ranks: Option<usize>,
    ) -> Result<Self, Error> {
        let mut followers = Vec::new();
        while followers.len() < ranks.len() {
            let (socket, _) =
                listener.accept().map_err(failed_to("accept the ranks on this host"))?;
            crate::fork::close_in_children(&socket);
            let mut greeting = vec![0; key.greeting(0).len()];
            if link::receive(&socket, &mut greeting).is_ok()
                && let Some(&rank) = ranks.iter().find(|&&rank| key.greeting(rank) == greeting)
            {
                let (buffers, calls) = Default::default();
                followers.push(Follower { rank, socket: Some(socket), buffers, calls });
            }
        }
        followers.sort_by_key(|follower| follower.rank);
        Ok(Self { followers, ranks: job_ranks, own_values: vec![0; MAX_PAYLOAD] })
    }

    /// Whether every follower has made the call that has `earlier` unfinished ones before it.
    pub fn have_made(&mut self, earlier: usize, ours: Operation) -> Result<bool, Error> {
        let mut have_all = true;
        for follower in &mut self.followers {
            if follower.calls.len() <= earlier {
                follower
                    .take_calls()
                    .map_err(failed_to("share memory with the ranks on this host"))?;
            }
            match follower.calls.get(earlier) {
                Some(&(theirs, _)) if theirs != ours => {
                    tracing::error!(
                        "this rank asks for {ours}, and rank {} for {theirs}",
                        follower.rank
                    );
                    return Err(Error::Mismatch);
                }
                call => have_all &= call.is_some(),
            }
        }
        Ok(have_all)
    }

    /// The sockets of those that have not made that call.
    pub fn awaited(&self, earlier: usize) -> impl Iterator<Item = BorrowedFd<'_>> {
        let late = self.followers.iter().filter(move |follower| follower.calls.len() <= earlier);
        late.filter_map(|follower| Some(follower.socket.as_ref()?.as_fd()))
    }

    /// The ranks of those that have not made that call.
    pub fn late_ranks(&self, earlier: usize) -> impl Iterator<Item = u32> {
        self.followers.iter().filter(move |it| it.calls.len() <= earlier).map(|it| it.rank)
    }

    /// The host's values for a part of a call. They are put in `room` unless `own` has them as they
    /// travel.
    #[inline]
    pub fn read<'a>(
        &mut self,
        own: &'a mut (dyn Tensor + '_),
        part: Part,
        room: &'a mut [u8],
    ) -> &'a [u8] {
        let Operation { value_type, op, .. } = part.operation;
        let Some(ranks) = self.ranks else { return own.read(value_type, part.bytes, room) };
        let own_values = own.read(value_type, part.bytes.clone(), &mut self.own_values);
        let others =
            self.followers.iter().map(|it| &it.buffers[it.calls[part.call].1][part.bytes.clone()]);
        let inputs: Vec<_> = [own_values].into_iter().chain(others).collect();
        let room = &mut room[..own_values.len()];
        reduce_part(value_type, op, &inputs, ranks, room);
        room
    }

    #[inline]
    pub fn write(&mut self, own: &mut (dyn Tensor + '_), part: Part, wire: &[u8]) {
        for follower in &mut self.followers {
            follower.buffers[follower.calls[part.call].1][part.bytes.clone()].copy_from_slice(wire);
        }
        own.write(part.operation.value_type, part.bytes, wire);
    }

    /// Gives the followers the buffers of their oldest call back.
    pub fn end_call(&mut self, fractions: &[f32]) {
        if !self.followers.is_empty() {
            self.followers.iter_mut().for_each(|follower| _ = follower.calls.pop_front());
            self.tell(&[&CALL_ENDED.to_ne_bytes(), bytemuck::cast_slice(fractions)].concat());
        }
    }

    /// Keeps the followers' timeouts from passing while a long call gets on.
    pub fn report_progress(&mut self) {
        self.tell(&STILL_PROGRESSING.to_ne_bytes());
    }

    fn tell(&mut self, message: &[u8]) {
        for follower in &mut self.followers {
            // One that misses a message is cut off, so that it cannot take a later one for it.
            follower.socket.take_if(|socket| link::send(socket, message, None).is_err());
        }
    }
}

impl Follower {
    fn take_calls(&mut self) -> io::Result<()> {
        let mut message = [0; HEADER_LEN];
        while let Some(socket) = &self.socket
            && let Some((len, buffer)) = link::receive(socket, &mut message)?
        {
            let Some((header, _)) = Header::parse(&message[..len]) else {
                self.socket = None;
                break;
            };
            let (index, operation) = (usize::from(header.slot), header.block.operation);
            match buffer {
                Some(buffer) if index < self.buffers.len() => self.buffers[index] = buffer,
                buffer => self.buffers.extend(buffer),
            }
            if self
                .buffers
                .get(index)
                .is_none_or(|buffer| (buffer.len() as u64) < operation.wire_len())
            {
                return Err(io::ErrorKind::InvalidData.into());
            }
            self.calls.push_back((operation, index));
        }
        Ok(())
    }
}
