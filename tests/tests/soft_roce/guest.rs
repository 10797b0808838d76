//! Debian's kernel under QEMU, with Soft-RoCE on a NIC that is plugged into a [`Lan`].

use std::{cell::Cell, fs, io::Write, os::unix::net::UnixStream, path::Path};

use swml_tests::{Lan, Netns, Process, Station, wait_for_within};
use tempfile::TempDir;

/// Emulation is slow, and the first run downloads a kernel.
const PATIENCE: std::time::Duration = std::time::Duration::from_secs(600);

/// It has the addresses of workers 0 and 1.
pub struct Guest {
    _qemu: Process,
    shell: UnixStream,
    share: TempDir,
    commands: Cell<usize>,
}

impl Guest {
    pub fn boot(lan: &Lan) -> Self {
        let share = TempDir::new().unwrap();
        let mut prepare = Netns::machine().command("tests/soft_roce/prepare");
        prepare.arg(Path::new(env!("CARGO_TARGET_TMPDIR")).join("guest-kernel")).arg(share.path());
        let mut prepare = Process::spawn(prepare);
        wait_for_within(PATIENCE, "the guest's files", || (!prepare.is_running()).then_some(()));
        prepare.wait().success();

        lan.fabric.sh("ip tuntap add guest mode tap; ip link set guest master br0 up");
        let arguments = format!(
            "-accel tcg -cpu max -m 768 -nodefaults -display none -no-reboot \
             -kernel vmlinuz -initrd initramfs \
             -serial stdio -serial unix:shell,server=on,wait=off \
             -netdev tap,id=lan,ifname=guest,script=no,downscript=no \
             -device virtio-net-pci,netdev=lan,romfile=,mac={} \
             -virtfs local,path=/usr,mount_tag=usr,security_model=none,readonly=on,multidevs=remap \
             -virtfs local,path=.,mount_tag=share,security_model=none",
            Station::worker(0).mac_text()
        );
        let mut qemu = lan.fabric.command("qemu-system-x86_64");
        qemu.current_dir(&share).args(arguments.split_whitespace());
        qemu.args(["-append", "console=ttyS0 quiet panic=-1 no_timer_check mitigations=off"]);
        let mut qemu = Process::spawn(qemu);
        wait_for_within(PATIENCE, "the guest to boot", || {
            assert!(qemu.is_running(), "the guest has stopped");
            qemu.stdout().contains("guest is ready").then_some(())
        });
        let shell = UnixStream::connect(share.path().join("shell")).unwrap();
        Self { _qemu: qemu, shell, share, commands: Cell::new(0) }
    }

    /// Starts a shell command, and does not wait.
    pub fn start(&self, command: &str) -> Running<'_> {
        let id = self.commands.replace(self.commands.get() + 1);
        self.send(&format!(
            "mkfifo /tmp/{id}; ({command}; echo \"exit $?\") <>/tmp/{id} >/share/{id}.out 2>&1 &"
        ));
        Running { guest: self, id, command: command.into() }
    }

    fn send(&self, line: &str) {
        writeln!(&self.shell, "{line}").unwrap();
    }
}

pub struct Running<'a> {
    guest: &'a Guest,
    id: usize,
    command: String,
}

impl Running<'_> {
    fn output(&self) -> String {
        let path = self.guest.share.path().join(format!("{}.out", self.id));
        fs::read_to_string(path).unwrap_or_default()
    }

    /// All of the output so far, once a whole line of it contains `text`.
    #[track_caller]
    pub fn expect(&self, text: &str) -> String {
        wait_for_within(PATIENCE, &format!("{text:?} from {}", self.command), || {
            let output = Some(self.output()).filter(|output| output.ends_with('\n'))?;
            let has_ended = output.lines().any(|line| line.starts_with("exit "));
            let has_text = output.contains(text);
            assert!(has_text || !has_ended, "no {text:?} from {}:\n{output}", self.command);
            has_text.then_some(output)
        })
    }

    pub fn type_line(&self, line: &str) {
        self.guest.send(&format!("echo '{line}' >/tmp/{}", self.id));
    }
}
