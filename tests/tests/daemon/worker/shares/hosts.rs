//! What makes ranks a host, and the memory that they share.

use std::fs;

use swml_tests::{Lan, Netns, Process, require_root, swml_binary, wait_until};
use swml_worker::Op;

use super::{in_parallel, input, join, start, sums};

#[test]
fn machines_with_one_boot_id_and_namespace_number_are_two_hosts() {
    require_root!();
    let lan = Lan::new(2);
    // That is what two guests look like that were restored from one snapshot.
    let identity = tempfile::NamedTempFile::new().unwrap();
    fs::write(&identity, "7d4f0c1e-0000-4000-8000-000000000000\n").unwrap();
    let script = r#"identity=$1; shift; mount -t tmpfs tmpfs /proc
        for file in /proc/thread-self/ns/net /proc/sys/kernel/random/boot_id; do
            mkdir -p "${file%/*}"; ln -s "$identity" $file
        done; exec "$0" "$@""#;
    let ranks = [0, 1, 1].into_iter().enumerate().map(|(rank, host)| {
        let mut command = lan.workers[host].command("sh");
        command.args(["-ec", script]).arg(swml_binary()).arg(identity.path());
        let arguments = format!(
            "allreduce --embed --rendezvous 198.18.0.1 --rank {rank} --workers 3 --elements 30000"
        );
        command.args(arguments.split(' '));
        Process::spawn(command)
    });
    for mut rank in ranks.collect::<Vec<_>>() {
        assert_eq!(rank.wait().success().matches("goes to the embedded share").count(), 2);
    }
}

#[test]
fn ranks_of_two_users_share_no_memory() {
    require_root!();
    let host = Netns::private();
    // The binary may be in a directory that is closed to others.
    let script = r#"exec 3<"$0"; user=$1; shift
        exec setpriv --reuid $user --regid $user --clear-groups --pdeathsig KILL /proc/self/fd/3 "$@""#;
    let ranks = [0, 65534, 65534].into_iter().enumerate().map(|(rank, user)| {
        let mut command = host.command("sh");
        command.args(["-ec", script]).arg(swml_binary()).arg(user.to_string());
        let arguments = format!(
            "allreduce --embed --rendezvous 127.0.0.1 --rank {rank} --workers 3 --elements 30000"
        );
        command.args(arguments.split(' '));
        Process::spawn(command)
    });
    for mut rank in ranks.collect::<Vec<_>>() {
        assert_eq!(rank.wait().success().matches("goes to the embedded share").count(), 2);
    }
}

#[test]
fn the_shared_memory_does_not_grow_with_the_tensor() {
    require_root!();
    let lan = Lan::new(2);
    let arguments =
        "--embed --rendezvous 198.18.0.1 --iterations 1 --elements 8000000,1,1,1 --delay 1000";
    let ranks = start(&lan, &[0, 0, 1], arguments);
    wait_until("the long call", || ranks[1].stdout().contains("elements/s"));
    let kibibytes: usize = ranks[1].status_field("RssShmem").parse().unwrap();
    assert!((1..8 << 10).contains(&kibibytes), "{kibibytes} KiB for a tensor of 32 MB");
}

#[test]
fn followers_may_be_thousands_of_calls_ahead_of_their_leader() {
    require_root!();
    let lan = Lan::new(2);
    let mut workers = join(&lan, &[0, 0, 0, 1], "", true);
    let len = |call: usize| if call % 500 == 7 { 300_000 } else { call % 5 };
    let started = workers.iter_mut().enumerate().rev().map(|(rank, worker)| {
        Vec::from_iter(
            (0..3000).map(|call| worker.start_in_place(input(rank, call, len(call)), Op::Sum)),
        )
    });
    in_parallel(started.collect::<Vec<_>>(), |_, calls| {
        for (call, handle) in calls.into_iter().enumerate() {
            assert!(handle.wait().unwrap() == sums(4, call, len(call)), "call {call}");
        }
    });
}
