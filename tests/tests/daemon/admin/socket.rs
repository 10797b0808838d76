//! The admin socket itself.

use std::{
    io::{BufRead, BufReader, Write},
    os::unix::{fs::PermissionsExt, net::UnixStream},
    path::Path,
};

use nix::sys::signal::Signal;
use swml_tests::{Loopback, Netns, Process, require_root, swml_binary, wait_until};

fn swml(arguments: &str) -> Process {
    Process::spawn(Netns::machine().swml(arguments))
}

#[test]
fn a_dead_daemons_socket_is_reclaimed_and_a_live_ones_is_not() {
    let (first, second) = (Loopback::claim(), Loopback::claim());
    let mut daemon = first.serve("");
    let socket = daemon.admin_socket();
    assert_eq!(socket.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let on_same_socket = format!("serve {} --admin-socket {socket:?}", second.arguments());
    swml(&on_same_socket).wait().failure(&["another daemon is using it", "--admin-socket"]);
    assert_eq!(daemon.admin("top")["address"]["ip"], first.switch_ip().to_string());

    daemon.stop(Signal::SIGKILL);
    daemon.try_admin("show ports").failure(&["no daemon is listening", "swml serve"]);
    let mut successor = swml(&on_same_socket);
    successor.wait_for_log("ready");
    assert_eq!(daemon.admin("top")["address"]["ip"], second.switch_ip().to_string());
    successor.stop(Signal::SIGTERM).success();
    assert!(!socket.exists());
}

#[test]
fn only_a_default_socket_may_be_done_without() {
    require_root!();
    let as_user = |runtime: &Path, arguments: &str| {
        let mut command = Netns::machine().command("unshare");
        command.arg("--map-user=1000").arg(swml_binary()).args(arguments.split(' '));
        command.env("XDG_RUNTIME_DIR", runtime);
        Process::spawn(command)
    };
    let (runtime, subnets) = (tempfile::tempdir().unwrap(), [(); 3].map(|()| Loopback::claim()));
    let places = [runtime.path(), runtime.path(), Path::new("/dev/null")];
    let daemons = [0, 1, 2].map(|n| {
        let daemon = as_user(places[n], &format!("serve {}", subnets[n].arguments()));
        daemon.wait_for_log("ready");
        daemon
    });
    let warned = daemons.each_ref().map(|daemon| daemon.log().contains("without admin commands"));
    assert_eq!(warned, [false, true, true]);
    let status = as_user(runtime.path(), "top --json").wait().json();
    assert_eq!(status["address"]["ip"], subnets[0].switch_ip().to_string());

    let explicit = format!("serve {} --admin-socket /dev/null/s", Loopback::claim().arguments());
    swml(&explicit).wait().failure(&["/dev/null/s", "Not a directory"]);
}

#[test]
fn requests_and_connections_are_bounded() {
    let subnet = Loopback::claim();
    let daemon = subnet.serve("");
    let connect = || UnixStream::connect(daemon.admin_socket()).unwrap();
    let answer_to = |request: &[u8]| {
        let mut stream = connect();
        stream.write_all(request).ok();
        BufReader::new(stream).lines().next().unwrap().unwrap()
    };
    let silent: Vec<_> = (0..32).map(|_| connect()).collect();
    assert!(answer_to(b"").contains("32 admin connections"));
    drop(silent);

    wait_until("room again", || answer_to(b"\xff\n").contains("cannot read the request"));
    wait_until("a refusal", || answer_to(&[b' '; 5000]).contains("4096 bytes at most"));
}
