//! The memory that makes ranks a host.
//!
//! The first rank to bind the job's abstract socket makes a `memfd`, and passes it to those that
//! connect. Ranks that have the same one are a host, whatever their kernels' identities say. The
//! kernel frees both when the last rank has ended, however that happens.

// Taking descriptors from another process, and mapping its memory, is unsafe.
#![allow(unsafe_code)]

use std::{
    fs::File,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    io::{self, ErrorKind, IoSlice, IoSliceMut, Write},
    os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use memmap2::{MmapOptions, MmapRaw};
use nix::{
    fcntl::{FallocateFlags, FcntlArg, SealFlag, fallocate, fcntl},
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

/// The words before the rings. The first counts the ranks that have moved on to the next epoch's.
const HEADER: usize = 8;
const RETRY_PAUSE: Duration = Duration::from_millis(1);
const SHARE_MEMORY: &str = "share memory with the ranks on this host";

pub struct Host {
    pub id: u64,
    /// The memory, and then two eventfds for each thread: the leader's and the followers'.
    files: Vec<Arc<File>>,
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
        Ok(Self { id: swml_io::random(), files: files.collect::<nix::Result<_>>()? })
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
            Ok(Self { id: u64::from_ne_bytes(id), files })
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
        let (file, thread) =
            (self.files[0].clone(), Thread { index: thread, count: agreement.threads });
        let region = Region::map(&file, 0, agreement.layout().words(), thread);
        let (region, ranks) =
            (region.map_err(failed_to(SHARE_MEMORY))?, agreement.local_ranks.len());
        let mapping = Mapping { file, region, thread, ranks, others: pair[1 - own].clone() };
        Ok((Box::new(mapping), pair[own].as_fd()))
    }
}

/// The memory has the ranks' values, so it stays with one user.
fn check_user(stream: &UnixStream) -> io::Result<()> {
    let is_same = stream.peer_cred()?.uid() == geteuid().as_raw();
    if is_same { Ok(()) } else { Err(ErrorKind::PermissionDenied.into()) }
}

/// One thread's words for one epoch. Those of all threads lie behind the epoch before.
struct Region {
    memory: MmapRaw,
    offset: usize,
    /// Where the next epoch's begin.
    end: usize,
}

impl Region {
    fn map(file: &File, start: usize, words: usize, thread: Thread) -> io::Result<Self> {
        // That is a whole number of pages on any CPU.
        let len = (8 * (HEADER + words)).next_multiple_of(64 << 10);
        let (offset, end) = (start + thread.index * len, start + thread.count * len);
        file.set_len(end as u64)?;
        Ok(Self {
            memory: MmapOptions::new().offset(offset as u64).len(len).map_raw(file)?,
            offset,
            end,
        })
    }

    #[inline]
    fn all(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is aligned, the file cannot shrink, and others may write atomics.
        unsafe { std::slice::from_raw_parts(self.memory.as_ptr().cast(), self.memory.len() / 8) }
    }
}

struct Mapping {
    file: Arc<File>,
    region: Region,
    thread: Thread,
    ranks: usize,
    others: Arc<File>,
}

impl Link for Mapping {
    fn words(&self) -> &[AtomicU64] {
        &self.region.all()[HEADER..]
    }

    fn wake_others(&self) {
        (&*self.others).write_all(&1_u64.to_ne_bytes()).expect("an eventfd never fills up");
    }

    fn renew(&mut self, words: usize) -> Result<(), Error> {
        let next = Region::map(&self.file, self.region.end, words, self.thread);
        let old = std::mem::replace(&mut self.region, next.map_err(failed_to(SHARE_MEMORY))?);
        if old.all()[0].fetch_add(1, SeqCst) + 1 == self.ranks as u64 {
            let free = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
            // Otherwise the memory is only freed later, with the job.
            fallocate(&*self.file, free, old.offset as i64, old.memory.len() as i64).ok();
        }
        Ok(())
    }
}
