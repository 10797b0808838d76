//! The `bpf` system call. Every object here lives only as long as its descriptor, so nothing stays
//! attached after the process ends, however it ends.

use std::{
    io,
    marker::PhantomData,
    os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
    ptr,
};

use nix::errno::Errno;

use super::program;
use crate::Filter;

const MAP_CREATE: i32 = 0;
const MAP_UPDATE_ELEM: i32 = 2;
const PROG_LOAD: i32 = 5;
const LINK_CREATE: i32 = 28;
const LINK_UPDATE: i32 = 29;

const MAP_TYPE_XSKMAP: u32 = 17;
const PROG_TYPE_XDP: u32 = 6;
const ATTACH_TYPE_XDP: u32 = 37;
const XDP_HAS_FRAGS: u32 = 1 << 5;
const MAX_QUEUES: u32 = 4096;

/// A `union bpf_attr`, written field by field at the offsets of `<linux/bpf.h>`. It borrows
/// whatever its pointers and descriptors refer to.
struct Attributes<'a>([u8; 128], PhantomData<&'a ()>);

impl<'a> Attributes<'a> {
    fn new() -> Self {
        Self([0; _], PhantomData)
    }

    fn bytes(mut self, offset: usize, value: &[u8]) -> Self {
        self.0[offset..][..value.len()].copy_from_slice(value);
        self
    }

    fn word(self, offset: usize, value: u32) -> Self {
        self.bytes(offset, &value.to_ne_bytes())
    }

    fn descriptor(self, offset: usize, fd: &'a OwnedFd) -> Self {
        self.word(offset, fd.as_raw_fd() as u32)
    }

    fn pointer<T: ?Sized>(self, offset: usize, value: &'a T) -> Self {
        self.bytes(offset, &(ptr::from_ref(value).expose_provenance() as u64).to_ne_bytes())
    }

    /// # Safety
    /// Each address that `command` uses must have been set with [`Self::pointer`], and the command
    /// must only read there, no more than the value holds.
    unsafe fn call(&mut self, command: i32) -> Result<i32, Errno> {
        // SAFETY: the values are still borrowed, and the caller vouches for the rest.
        let result =
            unsafe { libc::syscall(libc::SYS_bpf, command, self.0.as_mut_ptr(), self.0.len()) };
        Errno::result(result).map(|value| value as i32)
    }

    /// # Safety
    /// The rules of [`Self::call`] hold, and `command` must be one that returns a new descriptor.
    unsafe fn create(mut self, command: i32) -> Result<OwnedFd, Errno> {
        // SAFETY: the caller vouches for both steps.
        unsafe { self.call(command).map(|fd| OwnedFd::from_raw_fd(fd)) }
    }
}

/// The AF_XDP socket of each queue.
pub struct SocketMap(OwnedFd);

impl SocketMap {
    pub fn new() -> Result<Self, Errno> {
        let shape = Attributes::new().word(0, MAP_TYPE_XSKMAP).word(4, 4).word(8, 4);
        // SAFETY: the command creates a map, and uses no address.
        unsafe { shape.word(12, MAX_QUEUES).create(MAP_CREATE) }.map(Self)
    }

    pub fn insert(&self, queue: usize, socket: impl AsFd) -> Result<(), Errno> {
        let (key, value) = (queue as u32, socket.as_fd().as_raw_fd());
        let mut entry =
            Attributes::new().descriptor(0, &self.0).pointer(8, &key).pointer(16, &value);
        // SAFETY: the command reads a key and a value, which in this map have four bytes each.
        unsafe { entry.call(MAP_UPDATE_ELEM) }.map(drop)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    /// The program runs in the network stack, for drivers without XDP.
    Generic = 2,
    Driver = 4,
}

pub struct Program(OwnedFd);

impl Program {
    pub fn load(filter: &Filter, sockets: &SocketMap) -> Result<Self, Errno> {
        let instructions = program::assemble(filter, sockets.0.as_raw_fd());
        let load = |flags| {
            let program = Attributes::new()
                .word(0, PROG_TYPE_XDP)
                .word(4, instructions.len() as u32)
                .pointer(8, instructions.as_slice())
                .pointer(16, c"Apache-2.0")
                .word(44, flags)
                .bytes(48, b"swml_filter")
                .word(68, ATTACH_TYPE_XDP);
            // SAFETY: the command creates a program from the counted instructions and a C string.
            unsafe { program.create(PROG_LOAD) }
        };
        // Drivers refuse a jumbo MTU without this flag, and kernels before 5.18 refuse the flag.
        load(XDP_HAS_FRAGS).or_else(|_| load(0)).map(Self)
    }

    pub fn attach(&self, interface: u32, hook: Hook) -> Result<Attachment, Errno> {
        let target = Attributes::new().descriptor(0, &self.0).word(4, interface);
        let target = target.word(8, ATTACH_TYPE_XDP).word(12, hook as u32);
        // SAFETY: the command creates a `bpf_link`, and uses no address.
        unsafe { target.create(LINK_CREATE) }.map(Attachment)
    }
}

impl AsFd for Program {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A `bpf_link`, which keeps a program attached to an interface.
pub struct Attachment(OwnedFd);

impl Attachment {
    /// Swaps programs, so that each frame meets one or the other.
    pub fn replace(&self, program: &Program) -> io::Result<()> {
        let mut update = Attributes::new().descriptor(0, &self.0).descriptor(4, &program.0);
        // SAFETY: the command uses no address.
        unsafe { update.call(LINK_UPDATE) }?;
        Ok(())
    }
}

#[cfg(test)]
mod samples;

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    const PROG_TEST_RUN: i32 = 10;
    const XDP_DROP: u32 = 1;
    const XDP_PASS: u32 = 2;

    fn verdict(program: &Program, frame: &[u8]) -> u32 {
        let mut run = Attributes::new()
            .descriptor(0, &program.0)
            .word(8, frame.len() as u32)
            .pointer(16, frame);
        // SAFETY: the command reads the frame, and is given no address to write its output to.
        unsafe { run.call(PROG_TEST_RUN) }.unwrap();
        crate::netlink::u32_at(&run.0, 4)
    }

    #[test]
    fn the_kernel_runs_each_filter_to_the_expected_verdicts() {
        let Ok(no_sockets) = SocketMap::new() else {
            assert!(std::env::var_os("CI").is_none(), "CI must run this test as root");
            return writeln!(io::stderr(), "SKIPPED the XDP filter's verdicts: needs root")
                .unwrap();
        };
        for (filter, cases) in samples::by_filter() {
            // With no socket to go to, a frame that the filter takes is dropped.
            let program = Program::load(&filter, &no_sockets).unwrap();
            assert_eq!(verdict(&program, &samples::marker()), XDP_DROP);
            for (name, frame, is_taken) in cases {
                let expected = if is_taken { XDP_DROP } else { XDP_PASS };
                assert_eq!(verdict(&program, &frame), expected, "{name}");
            }
        }
    }
}
