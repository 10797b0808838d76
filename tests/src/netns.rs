//! Network namespaces, and ways to run threads and commands in them.

use std::{
    ffi::OsStr,
    fs::{self, File},
    os::fd::AsRawFd,
    panic,
    process::{self, Command},
    sync::Arc,
    thread,
};

use nix::sched::{CloneFlags, setns, unshare};

use crate::{Finished, Process, swml_binary};

/// Gives a command the `/sys/class/net` of its namespace, as `ip netns exec` does.
const WITH_OWN_SYSFS: &str = r#"mount -t sysfs sysfs /sys && exec "$@""#;

/// A network namespace. It has no name, so it vanishes with the test however that ends.
#[derive(Clone)]
pub struct Netns(Option<Arc<File>>);

impl Netns {
    /// A new namespace with only its loopback up. It sends nothing unasked, as IPv6 would.
    pub fn private() -> Self {
        let handle = thread::spawn(|| {
            unshare(CloneFlags::CLONE_NEWNET).expect("start the test with require_root!()");
            // Either setting is absent where the kernel lacks the feature.
            let _ = fs::write("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1");
            let _ = fs::write("/proc/sys/net/bridge/bridge-nf-call-iptables", "0");
            File::open("/proc/thread-self/ns/net").unwrap()
        });
        let netns = Self(Some(Arc::new(handle.join().unwrap())));
        netns.sh("ip link set lo up");
        netns
    }

    /// The machine's own namespace, for tests that stay on loopback and need no privileges.
    pub fn machine() -> Self {
        Self(None)
    }

    /// The path by which `ip link ... netns` and `nsenter` can name it.
    pub fn path(&self) -> String {
        let handle = self.0.as_ref().expect("tests leave the machine's own network alone");
        format!("/proc/{}/fd/{}", process::id(), handle.as_raw_fd())
    }

    /// Moves the calling thread, and the threads that it starts later, into the namespace.
    pub fn enter(&self) {
        if let Some(handle) = &self.0 {
            setns(handle, CloneFlags::CLONE_NEWNET).unwrap();
        }
    }

    /// Runs `work` inside. Sockets that it opens stay there.
    pub fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let inside = || {
            self.enter();
            work()
        };
        thread::scope(|scope| scope.spawn(inside).join())
            .unwrap_or_else(|cause| panic::resume_unwind(cause))
    }

    /// A command that runs inside, and is killed if the test is. Start it with [`Process`].
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("setpriv");
        // A test that runs in the background or under nohup would pass its ignored signals on.
        command.args(["--pdeathsig", "KILL", "env", "--default-signal"]);
        if self.0.is_some() {
            command.args(["nsenter", &format!("--net={}", self.path())]);
            command.args(["unshare", "--mount", "sh", "-c", WITH_OWN_SYSFS, "sh"]);
        }
        command.arg(program);
        command
    }

    /// `swml` with `arguments`, which are split as a shell would.
    pub fn swml(&self, arguments: &str) -> Command {
        let mut command = self.command(swml_binary());
        command.args(shlex::split(arguments).expect("unbalanced quotes"));
        command
    }

    /// Runs a shell script that must succeed, and returns its output.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.try_sh(script).success()
    }

    pub fn try_sh(&self, script: &str) -> Finished {
        let mut command = self.command("sh");
        command.args(["-ec", script]);
        Process::run(command)
    }
}
