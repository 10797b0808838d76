//! NCCL's own log. `NCCL_DEBUG` hides it by default, so what users must see goes elsewhere.

use std::{
    ffi::{CString, c_char, c_int, c_ulong},
    sync::OnceLock,
};

/// `ncclDebugLogger_t`: a level, subsystems, a file, a line, and a format with its arguments.
pub type Logger =
    Option<unsafe extern "C" fn(c_int, c_ulong, *const c_char, c_int, *const c_char, ...)>;

const WARN: c_int = 2;
const INFO: c_int = 3;
/// `NCCL_INIT | NCCL_NET`.
const SUBSYSTEMS: c_ulong = 0x11;

static LOGGER: OnceLock<Logger> = OnceLock::new();

pub fn start(logger: Logger) {
    LOGGER.get_or_init(|| logger);
}

/// `ncclGetLastError` returns this text.
pub fn error(text: &str) {
    write(WARN, text);
}

pub fn info(text: &str) {
    write(INFO, text);
}

fn write(level: c_int, text: &str) {
    let Some(Some(logger)) = LOGGER.get() else { return };
    let text = CString::new(text.replace('\0', "")).expect("it has no zero");
    // SAFETY: NCCL's logger takes a format as printf does, and this one has one string.
    unsafe { logger(level, SUBSYSTEMS, c"swml".as_ptr(), 0, c"swml: %s".as_ptr(), text.as_ptr()) };
}
