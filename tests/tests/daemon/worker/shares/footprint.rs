//! What embedded shares need from their host, and what they leave on it.

use std::{fs, thread, time::Duration};

use nix::sys::signal::Signal;
use swml_tests::{Lan, Netns, Process, require_root, swml_binary, wait_until};

use super::{start, wait_until_joined};

/// In hundredths of a second.
fn cpu_time(process: &Process) -> u64 {
    let stat = fs::read_to_string(format!("/proc/{}/stat", process.id())).unwrap();
    let fields = stat.rsplit_once(')').unwrap().1.split_whitespace();
    fields.skip(11).take(2).map(|ticks| ticks.parse::<u64>().unwrap()).sum()
}

#[test]
fn idle_ranks_spin_no_core() {
    require_root!();
    let lan = Lan::new(2);
    let arguments = "--embed --rendezvous 198.18.0.1 --threads 2 --delay 600000";
    let ranks = start(&lan, &[0, 0, 1], arguments);
    wait_until_joined(&ranks);
    let total = || ranks.iter().map(cpu_time).sum::<u64>();
    let before = total();
    thread::sleep(Duration::from_secs(2));
    assert!(total() - before < 10);
}

#[test]
fn unprivileged_ranks_leave_nothing_behind_when_they_are_killed() {
    require_root!();
    let host = Netns::private();
    // The binary may be in a directory that is closed to others.
    let script = r#"exec 3<"$0"; for place in /dev/shm /tmp; do mount -t tmpfs tmpfs $place; done
        cd /tmp; exec setpriv --reuid 65534 --regid 65534 --clear-groups --pdeathsig KILL \
            /proc/self/fd/3 "$@""#;
    let mut ranks = [0, 1].map(|rank| {
        let mut command = host.command("sh");
        command.args(["-ec", script]).arg(swml_binary());
        let arguments = format!(
            "allreduce --embed --rendezvous 127.0.0.1 --rank {rank} --workers 2 --timeout 60 \
             --iterations 1 --delay 200 --elements {}",
            ["1000"; 300].join(",")
        );
        command.args(arguments.split(' '));
        Process::spawn(command)
    });
    wait_until("a call", || ranks.iter().all(|it| it.stdout().contains("elements/s")));
    // These keep each rank's own mounts in view after its death.
    let roots = ranks.each_ref().map(|rank| {
        assert_eq!(rank.status_field("Uid"), "65534");
        let maps = fs::read_to_string(format!("/proc/{}/maps", rank.id())).unwrap();
        let mut shared = maps.lines().filter(|line| line.contains(" rw-s ")).peekable();
        assert!(shared.peek().is_some() && shared.all(|it| it.contains("/memfd:")), "{maps}");
        ["dev/shm", "tmp"].map(|it| fs::read_dir(format!("/proc/{}/root/{it}", rank.id())).unwrap())
    });
    ranks.iter_mut().for_each(|rank| drop(rank.stop(Signal::SIGKILL)));
    assert_eq!(roots.into_iter().flatten().flatten().count(), 0);
    assert_eq!(host.sh("ss -Hxul"), "");
}
