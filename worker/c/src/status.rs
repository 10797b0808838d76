//! How errors and panics reach C: as a status, and a text that each thread keeps.

use std::{
    cell::RefCell,
    ffi::{CString, c_char, c_uint},
    panic::{AssertUnwindSafe, catch_unwind},
};

use swml_worker::Error;

/// `swml_status`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Ok,
    Invalid,
    Unreachable,
    Refused,
    Timeout,
    Mismatch,
    JobEnded,
    Cancelled,
    Poisoned,
    System,
    Internal,
    OverLimit,
}

impl From<&Error> for Status {
    fn from(error: &Error) -> Self {
        match error {
            Error::Invalid(_) => Self::Invalid,
            Error::Unreachable { .. } | Error::PathBlocked(_) => Self::Unreachable,
            Error::Refused(_) => Self::Refused,
            Error::OverLimit(_) => Self::OverLimit,
            Error::RanksMissing { .. } | Error::Stalled { .. } => Self::Timeout,
            Error::Mismatch | Error::RankLeft { is_mismatch: true, .. } => Self::Mismatch,
            Error::RankLeft { .. } | Error::JobEnded(_) | Error::SwitchStopped { .. } => {
                Self::JobEnded
            }
            Error::Cancelled => Self::Cancelled,
            Error::Poisoned => Self::Poisoned,
            Error::Io { .. } => Self::System,
            _ => Self::Internal,
        }
    }
}

thread_local! {
    /// It is already gone when `atexit` handlers run, and they may still call the library.
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

pub fn last_error() -> *const c_char {
    LAST_ERROR.try_with(|text| text.borrow().as_ptr()).unwrap_or(c"the thread is ending".as_ptr())
}

/// Runs the body of an exported function.
pub fn guard(body: impl FnOnce() -> Result<(), Error>) -> Status {
    // A worker that has panicked fails its later calls, so no broken state is used.
    let Err(error) = catch_unwind(AssertUnwindSafe(body)).unwrap_or(Err(Error::Bug)) else {
        return Status::Ok;
    };
    let text = CString::new(error.to_string().replace('\0', "")).unwrap_or_default();
    LAST_ERROR.try_with(|last| last.replace(text)).ok();
    Status::from(&error)
}

pub fn required<T>(pointer: Option<T>, name: &str) -> Result<T, Error> {
    pointer.ok_or_else(|| Error::Invalid(format!("`{name}` must not be NULL")))
}

/// Looks up a value of the C enum `name`, whose values are the indices of `meanings`.
pub fn choose<T: Clone>(meanings: &[T], value: c_uint, name: &str) -> Result<T, Error> {
    meanings.get(value as usize).cloned().ok_or_else(|| {
        Error::Invalid(format!("{value} is not a {name}: use one that this release's swml.h has"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status_and_a_text() {
        assert_eq!(guard(|| panic!("on purpose")), Status::Internal);
        LAST_ERROR.with_borrow(|text| assert!(text.to_str().unwrap().contains("has a bug")));
    }
}
