//! What the admin commands share: where the daemon is, and how answers are printed.

use std::{fmt::Display, path::PathBuf};

use anyhow::Result;
use serde::{Serialize, de::DeserializeOwned};
use swml_admin::{
    ClientError, Replies, Request,
    report::{Frame, Status},
    text::{Listed, Pages},
};

use crate::output::{print, print_line};

const ROWS_PER_PAGE: usize = 2048;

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
        self.stream(rows.into_iter().map(Ok))
    }

    /// Prints the rows that are `wanted` of a table which may be too long to hold.
    pub fn list_from<T: Listed + Serialize + DeserializeOwned>(
        &self,
        request: &Request,
        wanted: impl Fn(&T) -> bool,
    ) -> Result<()> {
        self.stream(self.rows(request, wanted)?)
    }

    pub fn rows<T: DeserializeOwned>(
        &self,
        request: &Request,
        wanted: impl Fn(&T) -> bool,
    ) -> Result<impl Iterator<Item = Result<T, ClientError>>> {
        Ok(self.send(request)?.rows()?.filter(move |row| row.as_ref().map_or(true, &wanted)))
    }

    fn stream<T: Listed + Serialize>(
        &self,
        mut rows: impl Iterator<Item = Result<T, ClientError>>,
    ) -> Result<()> {
        let (mut pages, mut is_first) = (Pages::default(), true);
        loop {
            let page: Vec<T> = rows.by_ref().take(ROWS_PER_PAGE).collect::<Result<_, _>>()?;
            let is_last = page.len() < ROWS_PER_PAGE;
            if self.json {
                let objects: Vec<_> =
                    page.iter().map(serde_json::to_string).collect::<Result<_, _>>()?;
                let before = if is_first {
                    "["
                } else if page.is_empty() {
                    ""
                } else {
                    ","
                };
                print(format_args!(
                    "{before}{}{}",
                    objects.join(","),
                    if is_last { "]\n" } else { "" }
                ))?;
            } else {
                let text = pages.lay_out(&page.iter().map(T::cells).collect::<Vec<_>>());
                text.or(is_first.then(|| T::NONE.into())).map_or(Ok(()), print_line)?;
            }
            if is_last {
                return Ok(());
            }
            is_first = false;
        }
    }
}
