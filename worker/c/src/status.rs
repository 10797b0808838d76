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
}

pub struct Failure(Status, String);

impl Failure {
    pub fn invalid(text: impl Into<String>) -> Self {
        Self(Status::Invalid, text.into())
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        use Error::*;
        let status = match error {
            Invalid(_) => Status::Invalid,
            Unreachable { .. } | PathBlocked(_) => Status::Unreachable,
            Refused(_) => Status::Refused,
            RanksMissing { .. } | Stalled { .. } => Status::Timeout,
            Mismatch => Status::Mismatch,
            RankLeft { .. } | JobEnded(_) | SwitchStopped { .. } => Status::JobEnded,
            Cancelled => Status::Cancelled,
            Poisoned => Status::Poisoned,
            Io { .. } => Status::System,
            _ => Status::Internal,
        };
        Self(status, error.to_string())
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
pub fn guard(body: impl FnOnce() -> Result<(), Failure>) -> Status {
    // A worker that has panicked fails its later calls, so no broken state is used.
    let Failure(status, text) = match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => return Status::Ok,
        Ok(Err(failure)) => failure,
        Err(_) => Failure(
            Status::Internal,
            "libswml has a bug: please report the panic that it printed on standard error".into(),
        ),
    };
    let text = CString::new(text.replace('\0', "")).unwrap_or_default();
    LAST_ERROR.try_with(|last| last.replace(text)).ok();
    status
}

pub fn required<T>(pointer: Option<T>, name: &str) -> Result<T, Failure> {
    pointer.ok_or_else(|| Failure::invalid(format!("`{name}` must not be NULL")))
}

/// Looks up a value of the C enum `name`, whose values are the indices of `meanings`.
pub fn choose<T: Copy>(meanings: &[T], value: c_uint, name: &str) -> Result<T, Failure> {
    meanings.get(value as usize).copied().ok_or_else(|| {
        Failure::invalid(format!("{value} is not a {name}: use one that this release's swml.h has"))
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
