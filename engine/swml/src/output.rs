//! Writes to standard output and standard error, either of which may have been closed.

use std::{
    fmt::Display,
    io::{self, Write},
    process,
};

use anyhow::{Context, Result};

/// Ends the program quietly once the reader has had enough, as `head` does.
pub fn print(text: impl Display) -> Result<()> {
    match write!(io::stdout(), "{text}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => process::exit(0),
        written => written.context("cannot write to standard output"),
    }
}

pub fn print_line(text: impl Display) -> Result<()> {
    print(format_args!("{text}\n"))
}

/// Writes to standard error. Nobody is left to tell if that fails.
pub fn remark(text: impl Display) {
    write!(io::stderr(), "{text}").ok();
}

pub fn remark_line(text: impl Display) {
    remark(format_args!("{text}\n"));
}
