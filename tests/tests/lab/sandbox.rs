//! A cluster in namespaces of its own, which ends with the test and leaves the machine alone.

use std::{fs, path::PathBuf, process::Command, thread, time::Duration};

use swml_tests::{Finished, Netns, Process, swml_binary, wait_for_within, wait_until};

/// How long anything in a cluster may take. Guests under emulation compete for the CPUs.
pub const PATIENCE: Duration = Duration::from_secs(300);
pub const CONFIG: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../config");
const LAB: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/lab");

/// The parent-death signal is asked for again, since gaining capabilities clears it.
const ISOLATE: &str = r#"until grep -q . /proc/self/uid_map; do sleep 0.01; done
    exec setpriv --pdeathsig KILL \
        unshare --net --uts --ipc --pid --mount-proc --kill-child "$@""#;

pub struct Sandbox {
    init: Process,
    path: String,
}

impl Sandbox {
    /// Runs the script `NAME/cluster` inside, and waits for it. `programs` go before the `PATH`.
    pub fn start(name: &str, programs: &[PathBuf]) -> Self {
        let programs: String = programs.iter().map(|path| format!("{}:", path.display())).collect();
        let path = format!("/run/lab/bin:{programs}/usr/sbin:/usr/bin:/sbin:/bin");
        let mut command = Netns::machine().command("unshare");
        command.args(["--user", "sh", "-c", ISOLATE, "sh", &format!("{LAB}/sandbox-init")]);
        command.arg(swml_binary()).arg(format!("{LAB}/{name}/cluster"));
        command.env_clear().env("PATH", &path).env("HOME", "/run/lab");
        let mut sandbox = Self { init: Process::spawn(command), path };
        let init = &mut sandbox.init;

        // Root in a user namespace has no say over the machine's kernel. Jobs run as other users.
        let file = |name| format!("/proc/{}/{name}", init.id());
        let ours = fs::read_link("/proc/self/ns/user").unwrap();
        wait_until("a user namespace", || fs::read_link(file("ns/user")).unwrap() != ours);
        for map in ["gid_map", "uid_map"] {
            fs::write(file(map), "0 0 65536").unwrap();
        }
        wait_for_within(PATIENCE, "the cluster", || {
            assert!(init.is_running(), "the cluster did not start");
            init.stdout().contains("the cluster is up").then_some(())
        });
        sandbox
    }

    /// A shell script that runs inside, in `/run/lab`.
    pub fn command(&self, script: &str) -> Command {
        let id = self.init.id();
        let mut command = Netns::machine().command("nsenter");
        command.args([format!("--target={id}"), format!("--pid=/proc/{id}/ns/pid_for_children")]);
        command.args(["--user", "--mount", "--net", "--uts", "--ipc"]);
        command.args(["sh", "-ec", &format!("cd; {script}")]);
        command.env_clear().env("PATH", &self.path).env("HOME", "/run/lab");
        command
    }

    #[track_caller]
    pub fn try_sh(&self, script: &str) -> Finished {
        Process::spawn(self.command(script)).wait_within(PATIENCE)
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.try_sh(script).success()
    }

    /// Runs `script` again and again, until it succeeds.
    #[track_caller]
    pub fn wait_until(&self, script: &str) {
        wait_for_within(PATIENCE, script, || self.try_sh(script).status.success().then_some(()));
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        if thread::panicking() {
            let logs = self.try_sh("tail -n 25 log/* /var/log/containers/* || true");
            eprintln!("{}", logs.stdout);
        }
    }
}
