//! Child processes that end with the test, and checks on how they ended.

use std::{
    fs,
    process::{Child, Command, ExitStatus, Stdio},
    sync::{LazyLock, mpsc},
    thread,
    time::Duration,
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::Value;
use tempfile::NamedTempFile;

use crate::{TIMEOUT, wait_for_within, wait_until};

/// A child whose output is kept, and printed if the test fails. Dropping it kills it.
pub struct Process {
    description: String,
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Process {
    pub fn spawn(mut command: Command) -> Self {
        let (stdout, stderr) = (NamedTempFile::new().unwrap(), NamedTempFile::new().unwrap());
        command.stdin(Stdio::null());
        command.stdout(stdout.reopen().unwrap()).stderr(stderr.reopen().unwrap());
        Self {
            description: format!("{command:?}"),
            child: spawn_from_lasting_thread(command),
            stdout,
            stderr,
        }
    }

    /// Runs `command` to its end.
    #[track_caller]
    pub fn run(command: Command) -> Finished {
        Self::spawn(command).wait()
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Standard output so far.
    pub fn stdout(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.stdout).unwrap()).into()
    }

    /// Standard error so far.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.stderr).unwrap()).into()
    }

    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        wait_until(&format!("{text:?} in the log"), || self.log().contains(text));
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.id().cast_signed()), signal).unwrap();
    }

    #[track_caller]
    pub fn wait_until_stopped(&self) {
        wait_until("a process to stop", || self.status_field("State") == "T");
    }

    /// Lets it go on, once it has stopped.
    #[track_caller]
    pub fn resume(&self) {
        self.wait_until_stopped();
        self.signal(Signal::SIGCONT);
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    #[track_caller]
    pub fn wait(&mut self) -> Finished {
        self.wait_within(TIMEOUT)
    }

    #[track_caller]
    pub fn wait_within(&mut self, limit: Duration) -> Finished {
        let status = wait_for_within(limit, "a process to end", || self.child.try_wait().unwrap());
        let description = self.description.clone();
        Finished { description, status, stdout: self.stdout(), stderr: self.log() }
    }

    #[track_caller]
    pub fn stop(&mut self, signal: Signal) -> Finished {
        self.signal(signal);
        self.wait()
    }

    /// The first word of a line of `/proc/PID/status`.
    pub fn status_field(&self, name: &str) -> String {
        let status = fs::read_to_string(format!("/proc/{}/status", self.id())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
        line.and_then(|line| line.split_whitespace().next()).expect(name).into()
    }

    pub fn resident_kib(&self) -> u64 {
        self.status_field("VmRSS").parse().unwrap()
    }

    pub fn open_descriptors(&self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.id())).unwrap().count()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let status = self.child.wait();
        if thread::panicking() {
            eprintln!("--- {} ({status:?})\n{}{}", self.description, self.stdout(), self.log());
        }
    }
}

/// A child's parent-death signal comes when the *thread* that started it ends, so all children are
/// started by one thread that never does.
fn spawn_from_lasting_thread(command: Command) -> Child {
    type Request = (Command, mpsc::Sender<std::io::Result<Child>>);
    static REQUESTS: LazyLock<mpsc::Sender<Request>> = LazyLock::new(|| {
        let (sender, requests) = mpsc::channel::<Request>();
        thread::spawn(|| {
            for (mut command, reply) in requests {
                let _ = reply.send(command.spawn());
            }
        });
        sender
    });
    let program = command.get_program().to_owned();
    let (reply, child) = mpsc::channel();
    REQUESTS.send((command, reply)).unwrap();
    child.recv().unwrap().unwrap_or_else(|error| panic!("cannot start {program:?}: {error}"))
}

pub struct Finished {
    pub(crate) description: String,
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    /// Standard output of a command that must have succeeded.
    #[track_caller]
    pub fn success(self) -> String {
        assert!(self.status.success(), "{}", self.report());
        self.stdout
    }

    /// As [`Finished::success`], where the output must be one JSON value.
    #[track_caller]
    pub fn json(self) -> Value {
        let text = self.success();
        serde_json::from_str(&text).unwrap_or_else(|error| panic!("{error} in:\n{text}"))
    }

    /// Standard error of a command that must have failed in good order, saying each of `phrases`.
    #[track_caller]
    pub fn failure(self, phrases: &[&str]) -> String {
        let orderly = self.status.code().is_some_and(|code| code != 0);
        assert!(orderly && !self.stderr.contains("panicked"), "{}", self.report());
        for phrase in phrases {
            assert!(self.stderr.contains(phrase), "no {phrase:?} from {}", self.report());
        }
        self.stderr
    }

    fn report(&self) -> String {
        format!("{}\n{}\n{}{}", self.description, self.status, self.stdout, self.stderr)
    }
}
