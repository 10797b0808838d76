//! Reads `swml_options`.

use std::{
    ffi::{CStr, c_char, c_void},
    mem::{MaybeUninit, offset_of},
    time::Duration,
};

use swml_worker::{Environment, Error, Options, Transport};
use tracing::level_filters::LevelFilter;

use crate::status::required;

const EMBED: u32 = 1;
const ROCE: u32 = 2;
const TOFINO_FORMAT: u32 = 4;
const EMBED_IF_ABLE: u32 = 8;
const NO_EMBED: u32 = 16;
const VERBOSE: u32 = 32;
const PATIENT: u32 = 64;

#[repr(C)]
pub struct RawOptions {
    size: usize,
    controller: *const c_char,
    job: *const c_char,
    interface: *const c_char,
    rendezvous: *const c_char,
    timeout_ms: u64,
    call_timeout_ms: u64,
    rank: i32,
    workers: u32,
    payload: u32,
    window: u32,
    flags: u32,
    reserved: u32,
    ip: *const c_char,
    pub should_stop: ShouldStop,
}

/// The program's function that ends a wait, and its argument.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ShouldStop(Option<extern "C" fn(*mut c_void) -> bool>, *mut c_void);

impl ShouldStop {
    pub fn ask(self) -> bool {
        self.0.is_some_and(|should_stop| should_stop(self.1))
    }
}

impl RawOptions {
    /// # Safety
    ///
    /// `raw` must be null, or have as many bytes as its first field says.
    pub unsafe fn at(raw: *const Self) -> Result<Self, Error> {
        // SAFETY: Every release's struct begins with its size.
        let size = *required(unsafe { raw.cast::<usize>().as_ref() }, "options")?;
        // The struct grows at its end, and a program has it as it was when that was compiled.
        if !(offset_of!(Self, ip)..=size_of::<Self>()).contains(&size) || !size.is_multiple_of(8) {
            return Err(Error::Invalid(format!(
                "the options have {size} bytes, and this library's have {}: begin with \
                 swml_default_options(), and use a libswml that is as new as swml.h",
                size_of::<Self>()
            )));
        }
        let mut whole = MaybeUninit::<Self>::zeroed();
        // SAFETY: `raw` has `size` bytes, which fit, and zero is every later field's default.
        unsafe {
            raw.cast::<u8>().copy_to_nonoverlapping(whole.as_mut_ptr().cast(), size);
            Ok(whole.assume_init())
        }
    }

    /// Returns the default options for this rank, which are enough to take part in an all-gather.
    pub fn place(&self) -> Result<Options, Error> {
        if self.rank < -1 {
            return Err(Error::Invalid(format!("ranks count from 0, so {} is none", self.rank)));
        }
        Options::or_from_launcher("", self.rank.try_into().ok(), number(self.workers))
    }

    /// Adds the other fields to `options`, and starts the log.
    ///
    /// # Safety
    ///
    /// The strings must be null or end with a zero.
    pub unsafe fn read(&self, mut options: Options) -> Result<Options, Error> {
        let has = |flags| self.flags & flags != 0;
        let level = if has(VERBOSE) { LevelFilter::INFO } else { LevelFilter::WARN };
        Environment::read().start_log(level);
        let known = EMBED | ROCE | TOFINO_FORMAT | EMBED_IF_ABLE | NO_EMBED | VERBOSE | PATIENT;
        if has(!known) || self.reserved != 0 {
            return Err(Error::Invalid(
                "the options have a flag that this release's swml.h lacks".into(),
            ));
        } else if has(NO_EMBED) && has(EMBED | EMBED_IF_ABLE) {
            return Err(Error::Invalid("SWML_NO_EMBED contradicts another flag: drop one".into()));
        }
        // SAFETY: That is this function's condition.
        unsafe {
            options.controller = text(self.controller, "controller")?.unwrap_or_default();
            options.job = text(self.job, "job")?;
            options.interface = text(self.interface, "interface")?;
            options.rendezvous = text(self.rendezvous, "rendezvous")?;
            options.ip = text(self.ip, "ip")?
                .map(|ip| swml_worker::parse_ip(&ip))
                .transpose()
                .map_err(|why| Error::Invalid(format!("in `ip`, {why}")))?;
        }
        let duration = |ms: u64| (ms != 0).then(|| Duration::from_millis(ms));
        options.choose_timeout(duration(self.timeout_ms), options.timeout);
        options.choose_embed(has(EMBED | NO_EMBED).then_some(has(EMBED)), has(EMBED_IF_ABLE));
        options.call_timeout = duration(self.call_timeout_ms);
        options.is_patient = has(PATIENT);
        options.payload = number(self.payload);
        options.window = number(self.window);
        options.tofino_format = has(TOFINO_FORMAT);
        options.transport = if has(ROCE) { Transport::Roce } else { Transport::Udp };
        Ok(options)
    }
}

/// # Safety
///
/// `pointer` must be null, or a string that ends with a zero.
pub unsafe fn text(pointer: *const c_char, name: &str) -> Result<Option<String>, Error> {
    // SAFETY: That is this function's condition.
    let text = (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }.to_str());
    let text = text.transpose().map_err(|_| Error::Invalid(format!("`{name}` must be UTF-8")))?;
    Ok(text.map(String::from))
}

fn number(value: u32) -> Option<usize> {
    (value != 0).then_some(value as usize)
}
