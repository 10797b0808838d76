//! What NCCL's tables of functions have in common, and how errors and panics reach NCCL.

use std::{
    ffi::{CStr, c_char, c_int},
    mem::{self, MaybeUninit},
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Mutex,
};

use swml_front::summary;
use swml_worker::Error;

use crate::{devices::Device, log};

/// `NCCL_NET` selects a network by this name.
pub const NAME: Name = Name(c"swml".as_ptr());
/// The bytes that NCCL takes from a `listen` to the peers' `connect`.
pub const HANDLE_BYTES: usize = 128;
/// `NCCL_PTR_HOST`, the only kind of memory that the plugin takes.
const HOST_MEMORY: c_int = 1;
/// `test` gives a request's size as an `int`.
const MAX_REQUEST_BYTES: usize = 1 << 30;

/// Where NCCL wants a result. It has not put a value there.
pub type Place<'a, T> = &'a mut MaybeUninit<T>;
/// A function that the plugin does not have.
pub type Absent = Option<extern "C" fn()>;

#[repr(transparent)]
pub struct Name(*const c_char);

// SAFETY: It points to a constant.
unsafe impl Sync for Name {}

impl Name {
    pub fn as_str(&self) -> &'static str {
        // SAFETY: It points to a constant that ends with a zero.
        unsafe { CStr::from_ptr(self.0) }.to_str().expect("it is ASCII")
    }
}

/// `ncclResult_t`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Success = 0,
    SystemError = 2,
    InternalError = 3,
    InvalidArgument = 4,
    InvalidUsage = 5,
    RemoteError = 6,
}

#[derive(Clone, Debug)]
pub struct Failure {
    pub status: Status,
    pub text: String,
}

impl Status {
    pub fn because(self, text: impl Into<String>) -> Failure {
        Failure { status: self, text: text.into() }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = match error {
            Error::Invalid(_) | Error::Mismatch => Status::InvalidUsage,
            Error::RankLeft { .. }
            | Error::JobEnded(_)
            | Error::SwitchStopped { .. }
            | Error::Stalled { .. } => Status::RemoteError,
            Error::Bug => Status::InternalError,
            _ => Status::SystemError,
        };
        status.because(error.to_string())
    }
}

/// Runs the body of a function that NCCL calls. A failure's text becomes NCCL's last error.
pub fn guard(body: impl FnOnce() -> Result<(), Failure>) -> Status {
    match catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|_| Err(Error::Bug.into())) {
        Ok(()) => Status::Success,
        Err(Failure { status, text }) => {
            log::error(&text);
            status
        }
    }
}

/// As [`guard`], for a failure that ends the run. Not every program prints NCCL's last error.
pub fn guard_aloud(body: impl FnOnce() -> Result<(), Failure>) -> Status {
    static SAID: Mutex<String> = Mutex::new(String::new());
    guard(|| {
        body().inspect_err(|Failure { text, .. }| {
            if mem::replace(&mut *SAID.lock().expect("no holder panics"), text.clone()) != *text {
                summary::error(text);
            }
        })
    })
}

pub fn require_host_memory(kind: c_int) -> Result<(), Failure> {
    let refusal = || Status::InvalidArgument.because("only host memory can be registered");
    (kind == HOST_MEMORY).then_some(()).ok_or_else(refusal)
}

/// `ncclNetProperties_t`. Its versions differ in the devices that can be merged, and in their end.
#[repr(C)]
pub struct Properties<const MERGED: usize, End> {
    name: *const c_char,
    pci_path: *const c_char,
    guid: u64,
    memory_kinds: c_int,
    is_registration_global: c_int,
    forces_flush: c_int,
    megabits: c_int,
    port: c_int,
    latency: f32,
    max_comms: c_int,
    max_receives: c_int,
    offload_type: c_int,
    offload_version: c_int,
    merged_count: c_int,
    merged: [c_int; MERGED],
    max_message_bytes: usize,
    max_collective_bytes: usize,
    end: End,
}

pub type PropertiesV10 = Properties<4, ()>;
pub type PropertiesV11 = Properties<4, EndV11>;
pub type PropertiesV12 = Properties<8, EndV12>;

#[repr(C)]
pub struct EndV11 {
    max_multi_request: c_int,
}

impl Default for EndV11 {
    fn default() -> Self {
        Self { max_multi_request: 1 }
    }
}

#[repr(C)]
pub struct EndV12 {
    older: EndV11,
    rail: i16,
    plane: i16,
}

impl Default for EndV12 {
    fn default() -> Self {
        Self { older: EndV11::default(), rail: -1, plane: -1 }
    }
}

/// `getProperties`, of both the network and CollNet.
pub extern "C" fn get_properties<const MERGED: usize, End: Default>(
    index: c_int,
    properties: Place<Properties<MERGED, End>>,
) -> Status {
    guard(|| {
        let device = Device::at(index)?;
        let mut merged = [0; MERGED];
        merged[0] = index;
        properties.write(Properties {
            name: device.name.as_ptr(),
            pci_path: device.pci_path.as_deref().map_or(std::ptr::null(), CStr::as_ptr),
            guid: index as u64,
            memory_kinds: HOST_MEMORY,
            is_registration_global: 0,
            forces_flush: 0,
            megabits: device.megabits as c_int,
            port: 0,
            latency: 0.0,
            max_comms: 65536,
            max_receives: 1,
            offload_type: 0,
            offload_version: 0,
            merged_count: 1,
            merged,
            max_message_bytes: MAX_REQUEST_BYTES,
            max_collective_bytes: MAX_REQUEST_BYTES,
            end: End::default(),
        });
        Ok(())
    })
}
