//! Reads `swml_options`.

use std::{
    ffi::{CStr, c_char},
    time::Duration,
};

use swml_worker::{Options, Transport};

use crate::{
    environment,
    status::{Failure, required},
};

const EMBED: u32 = 1;
const ROCE: u32 = 2;
const TOFINO_FORMAT: u32 = 4;
const EMBED_IF_ABLE: u32 = 8;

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
}

/// # Safety
///
/// `raw` must be null, or have as many bytes as its first field says. Its strings must be null or
/// end with a zero.
pub unsafe fn read(raw: *const RawOptions) -> Result<Options, Failure> {
    // SAFETY: Every release's struct begins with its size.
    let size = *required(unsafe { raw.cast::<usize>().as_ref() }, "options")?;
    if size != size_of::<RawOptions>() {
        return Err(Failure::invalid(format!(
            "the options have {size} bytes, and this library's have {}: begin with \
             swml_default_options(), and use a libswml that is as new as swml.h",
            size_of::<RawOptions>()
        )));
    }
    // SAFETY: It is not null, and has the size of this struct.
    let raw = unsafe { &*raw };
    if raw.flags & !(EMBED | ROCE | TOFINO_FORMAT | EMBED_IF_ABLE) != 0 || raw.reserved != 0 {
        return Err(Failure::invalid("the options have a flag that this release's swml.h lacks"));
    }
    let text = |pointer: *const c_char, name: &str| {
        // SAFETY: That is this function's condition.
        let text = (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }.to_str());
        let text = text.transpose().map(|text| text.map(String::from));
        text.map_err(|_| Failure::invalid(format!("the option `{name}` must be UTF-8")))
    };
    let number = |value: u32| (value != 0).then_some(value as usize);
    let duration = |ms: u64| (ms != 0).then(|| Duration::from_millis(ms));
    if raw.rank < -1 {
        return Err(Failure::invalid(format!("ranks count from 0, so {} is none", raw.rank)));
    }

    let controller = text(raw.controller, "controller")?.unwrap_or_default();
    let mut options =
        Options::or_from_launcher(controller, raw.rank.try_into().ok(), number(raw.workers))?;
    options.job = text(raw.job, "job")?;
    options.interface = text(raw.interface, "interface")?;
    options.rendezvous = text(raw.rendezvous, "rendezvous")?;
    options.timeout =
        duration(raw.timeout_ms).or(environment::timeout()?).unwrap_or(options.timeout);
    options.call_timeout = duration(raw.call_timeout_ms);
    options.payload = number(raw.payload);
    options.window = number(raw.window);
    options.is_embed_optional = raw.flags & (EMBED | EMBED_IF_ABLE | ROCE) == EMBED_IF_ABLE;
    options.embed = raw.flags & EMBED != 0 || options.is_embed_optional;
    options.tofino_format = raw.flags & TOFINO_FORMAT != 0;
    if raw.flags & ROCE != 0 {
        options.transport = Transport::Roce;
    }
    Ok(options)
}
