use std::{fs, os::unix::process::ExitStatusExt, process::ExitStatus, thread};

use super::Guest;
use crate::{Finished, wait_for_within};

/// A script in a guest. Its output is kept in shared files, and printed if the test fails.
pub struct Running<'a> {
    guest: &'a Guest,
    number: usize,
    script: String,
}

impl<'a> Running<'a> {
    pub(super) fn new(guest: &'a Guest, number: usize, script: &str) -> Self {
        let file = guest.share().join(format!("{number}.sh"));
        fs::write(file, format!("echo $$ >/tmp/{number}.pid; {script}\n")).unwrap();
        Self { guest, number, script: script.into() }
    }

    fn read(&self, extension: &str) -> String {
        let file = self.guest.share().join(format!("{}.{extension}", self.number));
        String::from_utf8_lossy(&fs::read(file).unwrap_or_default()).into()
    }

    fn status(&self) -> Option<ExitStatus> {
        let code: i32 = self.read("status").strip_suffix('\n')?.parse().unwrap();
        Some(ExitStatus::from_raw(code << 8))
    }

    /// Standard output so far.
    pub fn stdout(&self) -> String {
        self.read("out")
    }

    /// Standard error so far.
    pub fn log(&self) -> String {
        self.read("err")
    }

    /// Standard output so far, once a whole line of it contains `text`.
    #[track_caller]
    pub fn wait_for_output(&self, text: &str) -> String {
        self.wait_for_text(text, Self::stdout)
    }

    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        self.wait_for_text(text, Self::log);
    }

    #[track_caller]
    fn wait_for_text(&self, text: &str, read: fn(&Self) -> String) -> String {
        wait_for_within(Guest::TIMEOUT, &format!("{text:?} from {}", self.script), || {
            let has_ended = self.status().is_some();
            let output = Some(read(self)).filter(|all| all.ends_with('\n') && all.contains(text));
            assert!(output.is_some() || !has_ended, "no {text:?} from {}", self.script);
            output
        })
    }

    #[track_caller]
    pub fn wait(&self) -> Finished {
        let status = wait_for_within(Guest::TIMEOUT, &self.script, || self.status());
        let description = self.script.clone();
        Finished { description, status, stdout: self.stdout(), stderr: self.log() }
    }

    /// Sends SIGTERM to the script, or to the program that it started with `exec`.
    #[track_caller]
    pub fn stop(&self) -> Finished {
        self.guest.sh(&format!("read pid </tmp/{}.pid; kill $pid", self.number));
        self.wait()
    }

    #[track_caller]
    pub fn type_line(&self, line: &str) {
        self.guest.sh(&format!("echo '{line}' >/tmp/{}", self.number));
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("--- in the guest: {}\n{}{}", self.script, self.stdout(), self.log());
        }
    }
}
