//! The demo's daemon: this program again, running `serve` for as long as the demo lives.

use std::{
    env,
    ffi::OsStr,
    fs::{self, File},
    io,
    net::{SocketAddr, TcpStream},
    os::{
        fd::AsRawFd,
        unix::{fs::OpenOptionsExt, process::CommandExt},
    },
    path::{Path, PathBuf},
    process::{self, Child, Command, Stdio},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use swml_config::ServeArgs;
use tempfile::TempDir;

use crate::commands::serve;

const START_UP_TIMEOUT: Duration = Duration::from_secs(60);
const SOCKET_NAME: &str = "admin.sock";

/// The arguments of the child process.
#[derive(clap::Args)]
pub struct Args {
    /// The directory that holds the admin socket
    directory: PathBuf,
    #[command(flatten)]
    serve: ServeArgs,
}

/// Serves until standard input closes, which it does however the demo ends.
pub fn run(args: &Args) -> Result<()> {
    let directory = args.directory.clone();
    thread::spawn(move || {
        io::copy(&mut io::stdin(), &mut io::sink()).ok();
        fs::remove_file(directory.join(SOCKET_NAME)).ok();
        fs::remove_dir(directory).ok();
        process::exit(0);
    });
    serve::run(&args.serve)
}

/// The demo's handle to the child process. Dropping it ends the child.
pub struct Daemon {
    child: Child,
    log: Option<JoinHandle<String>>,
    /// The admin socket, which loses its name once it is open, so that no file can be left behind.
    admin: Option<File>,
}

impl Daemon {
    /// Runs `swml serve` with `arguments` in this thread's network, and waits until it is ready.
    pub fn start(arguments: &[&str], controller: SocketAddr) -> Result<Self> {
        let directory = temporary_directory()?;
        let socket = directory.path().join(SOCKET_NAME);
        let mut command = swml("demo-daemon")?;
        command.arg(directory.path()).args(arguments).arg("--admin-socket").arg(&socket);
        command.args(["--listen", &controller.to_string(), "--log-level", "error"]);
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped());
        // In a group of its own, it outlives a signal to the demo's for long enough to clean up.
        let mut child = command.process_group(0).spawn().context("cannot start the daemon")?;
        let read_log = |stderr| thread::spawn(|| io::read_to_string(stderr).unwrap_or_default());
        let log = child.stderr.take().map(read_log);

        let mut daemon = Self { child, log, admin: None };
        let started = Instant::now();
        while TcpStream::connect(controller).is_err() {
            daemon.check()?;
            ensure!(started.elapsed() < START_UP_TIMEOUT, "the daemon did not become ready");
            thread::sleep(Duration::from_millis(10));
        }
        daemon.admin = File::options().read(true).custom_flags(nix::libc::O_PATH).open(socket).ok();
        Ok(daemon)
    }

    /// Fails with the daemon's error message if it has ended.
    pub fn check(&mut self) -> Result<()> {
        let Some(status) = self.child.try_wait()? else { return Ok(()) };
        match self.log.take().and_then(|log| log.join().ok()).filter(|log| !log.is_empty()) {
            Some(log) => bail!("{}", error_message(&log)),
            None => bail!("the daemon ended ({status})"),
        }
    }

    /// Runs an admin command against the daemon, and returns what it printed.
    pub fn admin(
        &self,
        name: &str,
        arguments: impl IntoIterator<Item: AsRef<OsStr>>,
    ) -> Result<String> {
        let socket = self.admin.as_ref().context("the daemon has no admin socket")?.as_raw_fd();
        let mut command = swml(name)?;
        command.args(arguments);
        command.args(["--admin-socket", &format!("/proc/{}/fd/{socket}", process::id())]);
        let output = command.output().with_context(|| format!("cannot run `swml {name}`"))?;
        let log = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{}", error_message(&log));
        Ok(String::from_utf8_lossy(&output.stdout).into())
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

fn swml(subcommand: &str) -> Result<Command> {
    let mut command = Command::new(env::current_exe().context("cannot find this program")?);
    command.arg(subcommand);
    Ok(command)
}

/// The error that `main` printed at the end of `log`.
fn error_message(log: &str) -> &str {
    log.rsplit_once("swml: ").map_or(log, |(_, message)| message).trim()
}

fn temporary_directory() -> Result<TempDir> {
    /// A socket's path has room for about a hundred bytes.
    const MAX_PARENT_LEN: usize = 70;
    let preferred = env::temp_dir();
    [preferred.as_path(), Path::new("/tmp"), Path::new("/dev/shm"), Path::new("/proc/self/cwd")]
        .into_iter()
        .filter(|parent| parent.as_os_str().len() <= MAX_PARENT_LEN)
        .find_map(|parent| TempDir::with_prefix_in("swml-demo-", parent).ok())
        .context("there is nowhere to put the admin socket: set TMPDIR to a writable directory")
}
