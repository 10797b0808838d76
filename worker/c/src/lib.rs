//! `libswml`: the functions of `swml.h`, which has their contracts.
//!
//! This file turns pointers into references, and runs each function under [`guard`], so that an
//! error or a panic becomes a status. Enums arrive as integers, since C can pass any value.

#![allow(unsafe_code, reason = "a C interface is made of raw pointers")]

mod calls;
mod memory;
mod options;
mod rocm;
mod status;

use std::{
    ffi::{CString, c_char, c_int, c_uint, c_void},
    io::{self, Write},
    mem::MaybeUninit,
    ops::Deref,
    sync::Arc,
    time::Duration,
};

use options::{RawOptions, ShouldStop};
use status::{Status, choose, guard, required};
use swml_front::{exit, summary};
use swml_worker::{Call, Environment, Error, Introduction, Share, Worker};

/// `swml_worker`.
struct Rank {
    /// The list of workers that leave at exit refers to it too.
    worker: Arc<Worker>,
    job: CString,
    should_stop: ShouldStop,
}

impl Rank {
    fn new(worker: Worker, should_stop: ShouldStop) -> Self {
        let job = CString::new(worker.job()).unwrap_or_default();
        Self { worker: exit::watch(worker), job, should_stop }
    }
}

impl Deref for Rank {
    type Target = Worker;

    fn deref(&self) -> &Worker {
        &self.worker
    }
}

/// `swml_share`.
#[repr(C)]
struct RawShare {
    address: [u8; 64],
    fraction: f32,
    is_embedded: bool,
}

/// Where the caller wants a result. It may not have put a value there.
type Place<'a, T> = Option<&'a mut MaybeUninit<T>>;
type Handle<T> = Option<Box<T>>;
type AllGather = unsafe extern "C" fn(*mut c_void, *const c_void, *mut c_void, usize) -> c_int;

#[unsafe(no_mangle)]
extern "C" fn swml_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

#[unsafe(no_mangle)]
extern "C" fn swml_last_error() -> *const c_char {
    status::last_error()
}

#[unsafe(no_mangle)]
extern "C" fn swml_is_host_memory(buffer: *const c_void, bytes: usize) -> bool {
    memory::is_on_host(buffer, bytes)
}

#[unsafe(no_mangle)]
extern "C" fn swml_read_variable(variable: c_uint, value: Option<&mut u64>) -> Status {
    guard(|| {
        let Environment { controller, embed, mpi_min_bytes, timeout, .. } = Environment::read();
        let milliseconds = |it: Duration| it.as_millis().clamp(1, u64::MAX.into()) as u64;
        let (embed, timeout) =
            (embed.map(|it| it.map(u64::from)), timeout.map(|it| it.map(milliseconds)));
        let all = [Ok(controller.map(|_| 1)), embed, mpi_min_bytes, timeout];
        let value = required(value, "value")?;
        *value = choose(&all, variable, "swml_variable")??.unwrap_or(*value);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn swml_join(options: *const RawOptions, worker: Place<Handle<Rank>>) -> Status {
    hand_out(worker, "worker", || {
        // SAFETY: The caller passes options that began as `swml_default_options`.
        let raw = unsafe { RawOptions::at(options) }?;
        // SAFETY: The caller passes strings that are null or end with a zero.
        let options = unsafe { raw.read(raw.place()?) }?;
        let worker = Worker::join_unless(&options, || raw.should_stop.ask())?;
        Ok(Rank::new(worker, raw.should_stop))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn swml_join_through(
    options: *const RawOptions,
    label: *const c_char,
    all_gather: Option<AllGather>,
    context: *mut c_void,
    worker: Place<Handle<Rank>>,
) -> Status {
    hand_out(worker, "worker", || {
        // SAFETY: The caller passes options that began as `swml_default_options`.
        let raw = unsafe { RawOptions::at(options) }?;
        let (all_gather, place) = (required(all_gather, "all_gather")?, raw.place()?);
        let (rank, workers) = (place.rank, place.workers);
        // SAFETY: The caller passes strings that are null or end with a zero.
        let (options, label) = unsafe { (raw.read(place), options::text(label, "label")) };
        let introduction = options
            .and_then(|options| Ok(Introduction::new(&options, &label?.unwrap_or_default())))
            .unwrap_or_else(|error| Introduction::failed(rank, error));
        let own = introduction.card().to_vec();
        let join = |cards: &[u8]| {
            let worker = introduction.join_unless(cards, || raw.should_stop.ask())?;
            Ok(Rank::new(worker, raw.should_stop))
        };
        // Every rank refuses a count as wild as this by itself, so none needs room for it.
        if u16::try_from(workers).is_err() {
            return join(&[]);
        }
        let mut all = vec![0_u8; workers * own.len()];
        // SAFETY: The caller's function writes that many bytes for each of the ranks.
        match unsafe {
            all_gather(context, own.as_ptr().cast(), all.as_mut_ptr().cast(), own.len())
        } {
            0 => join(&all),
            status => Err(Error::Io {
                action: "meet through the program's all-gather".into(),
                cause: io::Error::other(format!("it returned {status}")).into(),
            }),
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn swml_leave(worker: Handle<Rank>) {
    guard(|| {
        worker.inspect(|rank| rank.leave_unless(|| rank.should_stop.ask()));
        Ok(())
    });
}

#[unsafe(no_mangle)]
extern "C" fn swml_test(call: Option<&Call<()>>, timeout_us: u64) -> bool {
    // `swml_wait` is the one to report a null handle.
    call.is_none_or(|call| call.wait_for(Duration::from_micros(timeout_us)))
}

#[unsafe(no_mangle)]
extern "C" fn swml_wait(call: Handle<Call<()>>) -> Status {
    guard(|| required(call, "call")?.wait())
}

#[unsafe(no_mangle)]
extern "C" fn swml_cancel(worker: Option<&Rank>) {
    worker.inspect(|worker| worker.canceller().cancel());
}

#[unsafe(no_mangle)]
extern "C" fn swml_set_call_timeout(worker: Option<&Rank>, timeout_ms: u64) -> Status {
    guard(|| required(worker, "worker")?.set_call_timeout(Duration::from_millis(timeout_ms)))
}

#[unsafe(no_mangle)]
extern "C" fn swml_job(worker: Option<&Rank>) -> *const c_char {
    worker.map_or(c"", |rank| &rank.job).as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn swml_read_counter(
    worker: Option<&Rank>,
    counter: c_uint,
    value: Place<u64>,
) -> Status {
    guard(|| {
        let all = required(worker, "worker")?.statistics();
        let counters = [all.packets_sent, all.retransmissions, all.queries, all.ignored_replies];
        required(value, "value")?.write(choose(&counters, counter, "swml_counter")?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn swml_read_split(worker: Option<&Rank>, to: *mut f32, room: usize) -> usize {
    // SAFETY: The caller passes a place for `room` values.
    unsafe { store_shares(worker, to, room, |share| share.fraction) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn swml_read_shares(
    worker: Option<&Rank>,
    to: *mut RawShare,
    room: usize,
) -> usize {
    let raw = |&Share { address: parsed, fraction, is_embedded, .. }: &Share| {
        let mut address = [0; 64];
        write!(&mut address[..63], "{parsed}").expect("an address is shorter");
        RawShare { address, fraction, is_embedded }
    };
    // SAFETY: The caller passes a place for `room` shares.
    unsafe { store_shares(worker, to, room, raw) }
}

#[unsafe(no_mangle)]
extern "C" fn swml_announce(worker: Option<&Rank>) {
    worker.inspect(|worker| summary::announce(worker));
}

#[unsafe(no_mangle)]
unsafe extern "C" fn swml_warn_of_bypass(
    through_swml: u64,
    bypassed: u64,
    other: *const c_char,
    advice: *const c_char,
) {
    // SAFETY: The caller passes strings that are null or end with a zero.
    let [other, advice] = [other, advice].map(|it| unsafe { text_or_nothing(it) });
    summary::warn_of_bypass(through_swml, bypassed, &other, &advice);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn swml_report(
    through_swml: u64,
    bypassed: u64,
    other: *const c_char,
    advice: *const c_char,
) {
    // SAFETY: The caller passes strings that are null or end with a zero.
    unsafe {
        summary::report(through_swml, bypassed, &text_or_nothing(other));
        swml_warn_of_bypass(through_swml, bypassed, other, advice);
    }
}

/// # Safety
///
/// The condition is that of [`options::text`].
unsafe fn text_or_nothing(pointer: *const c_char) -> String {
    // SAFETY: That is this function's condition.
    unsafe { options::text(pointer, "") }.ok().flatten().unwrap_or_default()
}

/// Returns the number of shares, and stores what `read` makes of up to `room`.
///
/// # Safety
///
/// `to` must be null, or have room for that many.
unsafe fn store_shares<T>(
    worker: Option<&Rank>,
    to: *mut T,
    room: usize,
    read: impl Fn(&Share) -> T,
) -> usize {
    let shares = worker.map(|worker| worker.shares()).unwrap_or_default();
    for (at, share) in shares.iter().take(if to.is_null() { 0 } else { room }).enumerate() {
        // SAFETY: That is this function's condition.
        unsafe { to.add(at).write(read(share)) };
    }
    shares.len()
}

/// Stores a new handle in `place`, or null if `make` fails.
fn hand_out<T>(
    place: Place<Handle<T>>,
    name: &str,
    make: impl FnOnce() -> Result<T, Error>,
) -> Status {
    guard(|| {
        let handle = required(place, name)?.write(None);
        make().map(|made| *handle = Some(Box::new(made)))
    })
}
