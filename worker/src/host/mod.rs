//! The memory that makes ranks a host.
//!
//! The first rank to bind the job's abstract socket makes a `memfd`, and passes it to those that
//! connect. Ranks that have the same one are a host, whatever their kernels' identities say. The
//! kernel frees both when the last rank has ended, however that happens.

// Taking descriptors from another process is unsafe.
#![allow(unsafe_code)]

mod mapping;

use std::{
    fs::File,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    io::{self, ErrorKind, IoSlice, IoSliceMut},
    os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd},
    sync::{Arc, Mutex},
    time::Duration,
};

use mapping::{Mapping, Place};
use nix::{
    fcntl::{FcntlArg, SealFlag, fcntl},
    sys::{
        eventfd::{EfdFlags, EventFd},
        memfd::{MFdFlags, memfd_create},
        socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg},
    },
    unistd::geteuid,
};
use swml_limits::MAX_THREADS;
use swml_worker_core::{Error, failed_to, host::Link, membership::Agreement, native::Thread};
use tokio::{
    io::Interest,
    net::{UnixListener, UnixStream},
};

use crate::sys::fork;

const RETRY_PAUSE: Duration = Duration::from_millis(1);
const SHARE_MEMORY: &str = "share memory with the ranks on this host";

pub struct Host {
    pub id: u64,
    /// The memory, and then two eventfds for each thread: the leader's and the followers'.
    files: Vec<Arc<File>>,
    place: Arc<Mutex<Place>>,
}

impl Host {
    /// Gives `found` the host of the ranks that know `key`. If this rank is the first of them, it
    /// then serves the others until it is dropped.
    pub async fn find(key: u64, threads: usize, found: impl FnOnce(Result<Arc<Self>, Error>)) {
        // Anybody can list abstract sockets, so the name must not give the key away.
        let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(key);
        let name = format!("\0swml/{}/{hash:016x}", geteuid());
        let listener = loop {
            match UnixListener::bind(&name) {
                Err(error) if error.kind() == ErrorKind::AddrInUse => {}
                // A rank that may not use such sockets is a host of its own.
                outcome => break outcome.inspect(fork::close_in_children).ok(),
            }
            match Self::fetch(&name).await {
                Ok(host) => return found(Ok(Arc::new(host))),
                Err(error) if error.kind() == ErrorKind::PermissionDenied => break None,
                // The first rank may not listen yet, or may have gone.
                Err(_) => tokio::time::sleep(RETRY_PAUSE).await,
            }
        };
        let host = Self::make(threads).map(Arc::new).map_err(failed_to(SHARE_MEMORY));
        found(host.clone());
        let (Ok(host), Some(listener)) = (host, listener) else { return };
        loop {
            if listener.accept().await.and_then(|(stream, _)| host.give(&stream)).is_err() {
                tokio::time::sleep(RETRY_PAUSE).await;
            }
        }
    }

    fn make(threads: usize) -> io::Result<Self> {
        let memory = memfd_create("swml", MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)?;
        fcntl(&memory, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK))?;
        let events =
            (0..2 * threads).map(|_| EventFd::from_flags(EfdFlags::EFD_CLOEXEC).map(OwnedFd::from));
        let files =
            [Ok(memory)].into_iter().chain(events).map(|it| it.map(File::from).map(Arc::new));
        Ok(Self {
            id: swml_io::random(),
            files: files.collect::<nix::Result<_>>()?,
            place: Arc::default(),
        })
    }

    fn give(&self, stream: &UnixStream) -> io::Result<()> {
        check_user(stream)?;
        let (id, descriptors) =
            (self.id.to_ne_bytes(), Vec::from_iter(self.files.iter().map(AsRawFd::as_raw_fd)));
        let (parts, rights) = ([IoSlice::new(&id)], [ControlMessage::ScmRights(&descriptors)]);
        sendmsg::<()>(stream.as_raw_fd(), &parts, &rights, MsgFlags::MSG_NOSIGNAL, None)?;
        Ok(())
    }

    async fn fetch(name: &str) -> io::Result<Self> {
        let stream = UnixStream::connect(name).await?;
        check_user(&stream)?;
        let receive = || {
            let (mut id, mut controls) = ([0; 8], nix::cmsg_space!([RawFd; 1 + 2 * MAX_THREADS]));
            let (parts, flags) = (&mut [IoSliceMut::new(&mut id)], MsgFlags::MSG_CMSG_CLOEXEC);
            let received = recvmsg::<()>(stream.as_raw_fd(), parts, Some(&mut controls), flags)?;
            let Some(ControlMessageOwned::ScmRights(descriptors)) = received.cmsgs()?.next() else {
                return Err(ErrorKind::UnexpectedEof.into());
            };
            // SAFETY: the kernel has just made these descriptors for us, and nothing else has them.
            let files = descriptors
                .into_iter()
                .map(|it| Arc::new(unsafe { File::from_raw_fd(it) }))
                .collect();
            Ok(Self { id: u64::from_ne_bytes(id), files, place: Arc::default() })
        };
        stream.async_io(Interest::READABLE, receive).await
    }

    /// Maps a thread's part of the memory. Also returns the eventfd that the other side writes.
    pub fn link(
        &self,
        agreement: &Agreement,
        thread: usize,
    ) -> Result<(Box<dyn Link>, BorrowedFd<'_>), Error> {
        let (pair, own) = (&self.files[1 + 2 * thread..], usize::from(agreement.place > 0));
        let thread = Thread { index: thread, count: agreement.threads };
        let mapping = Mapping::new(self, agreement, thread, pair[1 - own].clone())?;
        Ok((Box::new(mapping), pair[own].as_fd()))
    }
}

/// The memory has the ranks' values, so it stays with one user.
fn check_user(stream: &UnixStream) -> io::Result<()> {
    let is_same = stream.peer_cred()?.uid() == geteuid().as_raw();
    if is_same { Ok(()) } else { Err(ErrorKind::PermissionDenied.into()) }
}
