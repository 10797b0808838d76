//! Debian's kernel under QEMU, with emulated NICs that are plugged into a [`Lan`].
//!
//! The guest sees the host's `/usr`, so it has the host's programs, and `swml` is on its `PATH`.

mod hardware;
mod running;

use std::{
    cell::Cell,
    fs,
    io::{BufRead, BufReader, Write},
    os::unix::net::UnixStream,
    path::{Path, PathBuf},
    time::Duration,
};

use serde_json::{Value, json};
use tempfile::TempDir;

pub use self::{
    hardware::{Hardware, Kernel, Nic},
    running::Running,
};
use crate::{
    Finished, Lan, Netns, Process, has_program, has_root, skip, swml_binary, wait_for_within,
};

/// Returns from the test, which is reported as skipped, unless it can boot a [`Guest`].
#[macro_export]
macro_rules! require_guest {
    () => {
        if !$crate::Guest::can_boot() {
            return;
        }
    };
}

/// The directory of a download, which `tests/prepare` makes on first use.
pub fn prepared(name: &str) -> PathBuf {
    let mut prepare = Netns::machine().command(concat!(env!("CARGO_MANIFEST_DIR"), "/prepare"));
    prepare.arg(name);
    Process::spawn(prepare).wait_within(Duration::from_secs(1200)).success().trim().into()
}

pub struct Guest {
    qemu: Process,
    shell: UnixStream,
    directory: TempDir,
    commands: Cell<usize>,
}

impl Guest {
    /// How long anything in a guest may take. Emulation is slow.
    pub const TIMEOUT: Duration = Duration::from_secs(300);

    /// If not, [`skip`]s.
    pub fn can_boot() -> bool {
        if !cfg!(target_arch = "x86_64") {
            skip("an x86-64 host");
            return false;
        }
        let programs = ["qemu-system-x86_64", "apt-get", "busybox", "cpio", "modprobe"];
        has_root() && programs.into_iter().all(has_program)
    }

    /// Boots, and loads the NICs' drivers. Their interfaces are down and have no address.
    pub fn boot(lan: &Lan, hardware: Hardware) -> Self {
        let guest = Self::boot_without_drivers(lan, hardware);
        // The kernel numbers interfaces by driver, so they are renamed, by way of unused names.
        let (mut load, mut rename) = (String::new(), String::new());
        for (index, nic) in hardware.nics.iter().enumerate() {
            load += &format!(
                "modprobe {}; cd /sys/bus/pci/devices/{}; cd net 2>/dev/null || cd virtio*/net
                 /busybox ip link set * name new{index}\n",
                nic.driver(),
                Nic::pci_address(index)
            );
            rename += &format!("/busybox ip link set new{index} name eth{index}\n");
        }
        guest.sh(&(load + &rename));
        guest
    }

    /// A NIC has no interface until `modprobe` loads its [`Nic::driver`].
    pub fn boot_without_drivers(lan: &Lan, hardware: Hardware) -> Self {
        let (kernel, directory) = (prepared(hardware.kernel.name()), TempDir::new().unwrap());
        make_files(directory.path(), &kernel);
        for (index, nic) in hardware.nics.iter().enumerate() {
            let queues = if nic.tap_queues() > 1 { "multi_queue" } else { "" };
            lan.fabric.sh(&format!(
                "ip tuntap add tap{index} mode tap {queues}
                 ip link set tap{index} mtu 9216 master br0 up"
            ));
        }

        let mut qemu = lan.fabric.command(prepared("qemu").join("qemu"));
        qemu.current_dir(&directory).args(hardware.qemu_arguments());
        qemu.args(["-kernel", "kernel/vmlinuz", "-initrd", "initramfs", "-serial", "stdio"]);
        qemu.args(["-serial", "unix:shell,server=on,wait=off"]);
        qemu.args(["-qmp", "unix:monitor,server=on,wait=off"]);
        let exports =
            [("usr", "/usr"), ("local", "local"), ("kernel", "kernel/"), ("share", "share")];
        for (tag, path) in exports {
            qemu.arg("-virtfs").arg(format!(
                "local,path={path},mount_tag={tag},security_model=none,multidevs=remap,readonly={}",
                if tag == "share" { "off" } else { "on" }
            ));
        }
        let mut qemu = Process::spawn(qemu);
        wait_for_within(Self::TIMEOUT, "the guest to boot", || {
            assert!(qemu.is_running(), "the guest has stopped");
            qemu.stdout().contains("guest is ready").then_some(())
        });
        let shell = UnixStream::connect(directory.path().join("shell")).unwrap();
        let guest = Self { qemu, shell, directory, commands: Cell::new(0) };
        if hardware.systemd {
            guest.sh("until [ -e /run/systemd/private ]; do sleep 0.5; done; systemctl start basic.target");
        }
        guest
    }

    /// The directory that the guest has as `/share`, which is on its `PATH`.
    pub fn share(&self) -> PathBuf {
        self.directory.path().join("share")
    }

    /// What the kernel has printed: its errors, and worse.
    pub fn console(&self) -> String {
        self.qemu.stdout()
    }

    /// Runs a shell script that must succeed, and returns its output.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.try_sh(script).success()
    }

    #[track_caller]
    pub fn try_sh(&self, script: &str) -> Finished {
        self.start(script).wait()
    }

    /// Starts a shell script, and does not wait.
    pub fn start(&self, script: &str) -> Running<'_> {
        let number = self.commands.replace(self.commands.get() + 1);
        let running = Running::new(self, number, script);
        writeln!(&self.shell, "{number}").unwrap();
        running
    }

    /// Runs `swml serve` with `arguments`, and waits until it is ready.
    #[track_caller]
    pub fn serve(&self, arguments: &str) -> Running<'_> {
        let daemon = self.start(&format!("exec swml serve {arguments}"));
        daemon.wait_for_log("ready: the controller listens");
        daemon
    }

    /// The `--json` output of an admin command, such as `show ports`.
    #[track_caller]
    pub fn admin(&self, arguments: &str) -> Value {
        self.try_sh(&format!("swml {arguments} --json")).json()
    }

    /// Sets an interface up, and waits for its carrier.
    #[track_caller]
    pub fn bring_up(&self, interface: &str) {
        self.sh(&format!(
            "ip link set {interface} up
             until grep -qx up /sys/class/net/{interface}/operstate; do sleep 0.1; done"
        ));
    }

    /// Plugs in or pulls out the cable of NIC number `index`.
    pub fn set_link(&self, index: usize, up: bool) {
        let monitor = UnixStream::connect(self.directory.path().join("monitor")).unwrap();
        let arguments = json!({"name": format!("eth{index}"), "up": up});
        writeln!(&monitor, "{}", json!({"execute": "qmp_capabilities"})).unwrap();
        writeln!(&monitor, "{}", json!({"execute": "set_link", "arguments": arguments})).unwrap();
        let messages = BufReader::new(&monitor).lines();
        let messages = messages.map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
        let mut replies = messages.filter(|m| m.get("QMP").or(m.get("event")).is_none());
        assert_eq!(replies.nth(1), Some(json!({"return": {}})));
    }
}

/// Makes the initramfs, and the directories that the guest mounts.
fn make_files(directory: &Path, kernel: &Path) {
    let init = concat!(env!("CARGO_MANIFEST_DIR"), "/src/guest/init");
    Netns::machine().sh(&format!(
        "cd {directory:?}; mkdir -p share local/bin root; ln -s {kernel:?} kernel
         cp {:?} local/bin/swml
         cp -r kernel/early {init:?} \"$(command -v busybox)\" root
         cp /etc/ld.so.cache local
         install /dev/null local/bin/modprobe
         cd root; find . | cpio --create --format newc --quiet >../initramfs",
        swml_binary()
    ));
    let modprobe = "#!/bin/sh\nexec /usr/sbin/modprobe --dirname /kernel \"$@\"\n";
    fs::write(directory.join("local/bin/modprobe"), modprobe).unwrap();
}
