//! Starts `swml serve`, and runs admin commands against it.

use std::{
    env,
    net::{Ipv4Addr, SocketAddr, TcpStream},
    ops::{Deref, DerefMut},
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
};

use serde_json::Value;
use swml_proto::DEFAULT_PORT;
use tempfile::TempDir;

use crate::{Controller, Finished, Netns, Process, wait_until};

/// `$SWML`, or else the binary that `cargo build` put beside this test.
pub fn swml_binary() -> &'static Path {
    static PATH: LazyLock<PathBuf> = LazyLock::new(|| {
        let beside = || env::current_exe().unwrap().ancestors().nth(2).unwrap().join("swml");
        env::var_os("SWML").map_or_else(beside, PathBuf::from)
    });
    assert!(PATH.is_file(), "no {}: run `cargo build` first, or set SWML", PATH.display());
    &PATH
}

/// A running `swml serve`, with an admin socket of its own.
pub struct Daemon {
    process: Process,
    netns: Netns,
    listen: Vec<SocketAddr>,
    directory: TempDir,
}

impl Daemon {
    /// Runs `swml serve` with `arguments`, and waits until it is ready.
    #[track_caller]
    pub fn start(netns: &Netns, arguments: &str) -> Self {
        let mut daemon = Self::spawn(netns, netns.swml(&format!("serve {arguments}")));
        daemon.wait_until_ready();
        daemon
    }

    /// Starts a `swml serve` command that runs in `netns`, and does not wait.
    pub fn spawn(netns: &Netns, mut command: Command) -> Self {
        let arguments: Vec<_> = command.get_args().map(|word| word.to_str().unwrap()).collect();
        let values = arguments.windows(2).filter(|pair| pair[0] == "--listen");
        let mut listen: Vec<_> = values.filter_map(|pair| pair[1].parse().ok()).collect();
        if listen.is_empty() {
            listen.push(SocketAddr::from((Ipv4Addr::LOCALHOST, DEFAULT_PORT)));
        }
        for address in listen.iter_mut().filter(|address| address.ip().is_unspecified()) {
            address.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        let directory = TempDir::new().unwrap();
        command.arg("--admin-socket").arg(directory.path().join("admin.sock"));
        // DPDK keeps its files there.
        command.env("RUNTIME_DIRECTORY", directory.path());
        Self { process: Process::spawn(command), netns: netns.clone(), listen, directory }
    }

    /// Waits for the controller's ports, which the daemon opens last.
    #[track_caller]
    pub fn wait_until_ready(&mut self) {
        wait_until("the controller to listen", || {
            assert!(self.process.is_running(), "the daemon ended before it was ready");
            self.netns.run(|| self.listen.iter().all(|address| TcpStream::connect(address).is_ok()))
        });
    }

    /// A new connection to the first `--listen` address, from the daemon's own host.
    pub fn controller(&self) -> Controller {
        self.controller_of_job(0)
    }

    pub fn controller_of_job(&self, index: usize) -> Controller {
        Controller::connect(&self.netns, self.listen[index])
    }

    /// A place for files, which goes away with the daemon.
    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    pub fn admin_socket(&self) -> PathBuf {
        self.directory().join("admin.sock")
    }

    /// `swml` with `arguments` and this daemon's `--admin-socket`.
    pub fn admin_command(&self, arguments: &str) -> Command {
        let mut command = Netns::machine().swml(arguments);
        command.arg("--admin-socket").arg(self.admin_socket());
        command
    }

    #[track_caller]
    pub fn try_admin(&self, arguments: &str) -> Finished {
        Process::run(self.admin_command(arguments))
    }

    /// The `--json` output of an admin command, such as `show drops`.
    #[track_caller]
    pub fn admin(&self, arguments: &str) -> Value {
        self.try_admin(&format!("{arguments} --json")).json()
    }
}

impl Deref for Daemon {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl DerefMut for Daemon {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}
