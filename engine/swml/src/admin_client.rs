//! What the admin commands share: where the daemon is, and how answers are printed.

use std::{
    fmt::Display,
    io::{self, Write},
    path::PathBuf,
    process,
};

use anyhow::{Context, Result};
use serde::{Serialize, de::DeserializeOwned};
use swml_admin::{
    Replies, Request,
    report::{Frame, Status},
    text::{Listed, table_of},
};

#[derive(clap::Args)]
pub struct Daemon {
    /// The daemon's admin socket [default: /run/swml/admin.sock for root]
    #[arg(long, value_name = "PATH", global = true)]
    admin_socket: Option<PathBuf>,
    /// Print JSON
    #[arg(long, global = true)]
    pub json: bool,
}

impl Daemon {
    pub fn send(&self, request: &Request) -> Result<Replies> {
        let socket = self.admin_socket.clone().unwrap_or_else(swml_config::default_admin_socket);
        Ok(Replies::to(&socket, request)?)
    }

    pub fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        Ok(self.send(request)?.read()?)
    }

    pub fn status(&self) -> Result<Status> {
        self.ask(&Request::Status)
    }

    /// Returns the next `frames` frames. The capture is on by the time that this returns.
    pub fn capture(&self, frames: u64) -> Result<impl Iterator<Item = Result<Frame>>> {
        let mut replies = self.send(&Request::Capture { frames })?;
        replies.read::<()>()?;
        Ok((0..frames).map(move |_| Ok(replies.read()?)))
    }

    /// Prints `value` as a line of JSON, or else `text`.
    pub fn print(&self, value: &impl Serialize, text: impl Display) -> Result<()> {
        if self.json { print_line(serde_json::to_string(value)?) } else { print_line(text) }
    }

    pub fn list<T: Listed + Serialize>(&self, rows: impl IntoIterator<Item = T>) -> Result<()> {
        let rows: Vec<T> = rows.into_iter().collect();
        self.print(&rows, table_of(&rows))
    }
}

/// Ends the program quietly once the reader has had enough, as `head` does.
pub fn print_line(text: impl Display) -> Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => process::exit(0),
        written => written.context("cannot write to standard output"),
    }
}
