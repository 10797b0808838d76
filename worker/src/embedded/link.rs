//! The socket and the memory between a follower and its leader.
//!
//! The socket has an abstract name and the memory is a `memfd`, so nothing outlives the processes.
//! A follower puts a call's input in one of its buffers, and names that in a message. The leader
//! writes the result over the input, and answers. Neither touches a buffer in the other's turn.

// Mapping a file is unsafe.
#![allow(unsafe_code)]

use std::{
    fs::File,
    io::{self, IoSlice, IoSliceMut},
    os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd},
};

use memmap2::MmapMut;
use nix::{
    fcntl::{FcntlArg, SealFlag, fcntl},
    sys::{
        memfd::{MFdFlags, memfd_create},
        socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg},
    },
};
use socket2::{Domain, SockAddr, Socket, Type};

/// A follower has at most this many calls with its leader, and so this many buffers.
pub const MAX_BUFFERS: usize = 64;

/// The leader's answers begin with one of these. The end of a call is followed by the split.
pub const CALL_ENDED: u32 = 0;
pub const STILL_PROGRESSING: u32 = 1;

/// What the ranks of a host know in common, from the job's controller.
#[derive(Clone, Copy)]
pub struct HostKey {
    pub launch: u64,
    /// Anybody can list abstract sockets, so a follower proves itself with this.
    pub secret: u64,
}

impl HostKey {
    pub fn address(&self) -> io::Result<SockAddr> {
        SockAddr::unix(format!("\0swml/{:016x}", self.launch))
    }

    pub fn greeting(&self, rank: u32) -> Vec<u8> {
        [&self.secret.to_le_bytes()[..], &rank.to_le_bytes()].concat()
    }
}

pub fn new_socket() -> io::Result<Socket> {
    Socket::new(Domain::UNIX, Type::SEQPACKET, None).inspect(crate::fork::close_in_children)
}

/// Makes a buffer that can never shrink, and returns the file for the leader.
pub fn new_buffer(len: usize) -> io::Result<(File, MmapMut)> {
    let file =
        File::from(memfd_create("swml", MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)?);
    file.set_len(len.max(1) as u64)?;
    fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK))?;
    map(&file).map(|memory| (file, memory))
}

fn map(file: &File) -> io::Result<MmapMut> {
    // SAFETY: the file is sealed against shrinking, and the two processes take turns with it.
    unsafe { MmapMut::map_mut(file) }
}

/// It never waits: the socket holds far more than [`MAX_BUFFERS`] messages.
pub fn send(socket: &Socket, message: &[u8], buffer: Option<&File>) -> io::Result<()> {
    let descriptor = buffer.map(AsRawFd::as_raw_fd);
    let rights = descriptor.is_some().then_some(ControlMessage::ScmRights(descriptor.as_slice()));
    let (parts, flags) = ([IoSlice::new(message)], MsgFlags::MSG_NOSIGNAL | MsgFlags::MSG_DONTWAIT);
    sendmsg::<()>(socket.as_raw_fd(), &parts, rights.as_slice(), flags, None)?;
    Ok(())
}

/// Returns the length of a message, which is 0 once the other end has closed, and any new buffer.
pub fn receive(
    socket: &Socket,
    message: &mut [u8],
) -> io::Result<Option<(usize, Option<MmapMut>)>> {
    let (mut parts, mut controls) = ([IoSliceMut::new(message)], nix::cmsg_space!(RawFd));
    let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_CMSG_CLOEXEC;
    let received = match recvmsg::<()>(socket.as_raw_fd(), &mut parts, Some(&mut controls), flags) {
        Err(nix::Error::EAGAIN) => return Ok(None),
        Err(nix::Error::ECONNRESET) => return Ok(Some((0, None))),
        outcome => outcome?,
    };
    let Some(ControlMessageOwned::ScmRights(descriptors)) = received.cmsgs()?.next() else {
        return Ok(Some((received.bytes, None)));
    };
    // SAFETY: the kernel has just made this descriptor for us, and nothing else has it.
    let file = File::from(unsafe { OwnedFd::from_raw_fd(descriptors[0]) });
    Ok(Some((received.bytes, Some(map(&file)?))))
}

/// Whether a send failed because the other rank has gone, which the job's controller reports.
pub fn has_closed(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset)
}
