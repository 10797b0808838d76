//! What ships beside the daemon.

use std::{fs, os::unix::net::UnixDatagram};

use nix::sys::signal::Signal;
use swml_tests::{
    Daemon, Finished, Loopback, Netns, Process, TIMEOUT, capture_path,
    frames::{self, Datagram},
    has_program, swml_binary,
};

use super::assert_says;

pub(super) const CONFIG: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../config");

fn swml(arguments: &str) -> Finished {
    Process::run(Netns::machine().swml(arguments))
}

#[test]
fn check_config_says_what_it_understood_or_what_is_wrong() {
    let check = |file: &str| swml(&format!("check-config '{file}'"));
    let many_ports = check(&format!("{CONFIG}/many-ports.toml")).success();
    assert_says(&many_ports, &["cores 2 3 4 5", "02:00:00:00:00:03=eth3", "ethtool", "is valid"]);
    assert_says(&check(&format!("{CONFIG}/ports.yaml")).success(), &["4/0 02:00:00:00:00:04"]);

    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("my.toml");
    fs::write(&file, "events = 'made'\nring-sise = 64\n").unwrap();
    check(file.to_str().unwrap()).failure(&["my.toml, line 2", "\"ring-size\""]);
    fs::write(&file, "events = 'made'\n").unwrap();
    assert_says(&check(file.to_str().unwrap()).success(), &["needs --interface"]);
    assert!(!directory.path().join("made").exists());

    assert_says(
        &check(&format!("{CONFIG}/switchml.cfg")).success(),
        &["general.rank 0", "is valid"],
    );
    fs::write(&file, "[general]\nbackend = dpdk\ntimeout = 10000\n").unwrap();
    let verdict = check(file.to_str().unwrap());
    assert_says(&verdict.stdout, &["Unsafe: timeout = 10000 (line 3)", "switchml/context.h"]);
    verdict.failure(&["unsafe for the stock worker"]);
}

#[test]
fn bash_completes_commands_and_their_arguments() {
    let script = format!(
        "source <({:?} completions bash); COMP_WORDS=(swml show wa); COMP_CWORD=2
         _swml swml wa show; echo ${{COMPREPLY[@]}}",
        swml_binary()
    );
    let mut bash = Netns::machine().command("bash");
    bash.args(["-c", &script]);
    assert_eq!(Process::run(bash).success(), "waiting\n");
}

#[test]
fn the_man_page_covers_every_command() {
    if !has_program("man") {
        return;
    }
    let page = Netns::machine().sh(&format!("{:?} man | MANWIDTH=200 man -l -", swml_binary()));
    assert_says(&page, &["SWML SERVE", "--resend-holdoff", "SWML SET LOSS", "queue-pairs"]);
}

#[test]
fn systemd_hears_of_readiness_once_the_controller_listens() {
    let (subnet, host, directory) =
        (Loopback::claim(), Netns::machine(), tempfile::tempdir().unwrap());
    let path = directory.path().join("notify");
    let systemd = UnixDatagram::bind(&path).unwrap();
    systemd.set_read_timeout(Some(TIMEOUT)).unwrap();
    let next_message = || {
        let mut buffer = [0; 64];
        let len = systemd.recv(&mut buffer).unwrap();
        String::from_utf8_lossy(&buffer[..len]).trim().to_owned()
    };
    let mut command = host.swml(&format!("serve {}", subnet.arguments()));
    command.env("NOTIFY_SOCKET", &path);
    let mut daemon = Daemon::spawn(&host, command);
    assert_eq!(next_message(), "READY=1");
    daemon.controller().describe().unwrap();
    daemon.stop(Signal::SIGTERM).success();
    assert_eq!(next_message(), "STOPPING=1");
}

#[test]
fn the_dissector_reads_the_stock_workers_packets() {
    if !has_program("tshark") {
        return;
    }
    let capture = capture_path("udp-int32-256B-2w.pcap");
    let fields =
        "-e switchml.size -e switchml.tsi -e switchml.set -e switchml.slot -e switchml.value";
    let decoded = Netns::machine().sh(&format!(
        "tshark -X lua_script:'{CONFIG}/wireshark/switchml.lua' -r {capture:?} \
         -Y 'switchml && !_ws.expert' -T fields -E occurrence=l {fields}"
    ));
    let by_hand = |frame: &Vec<u8>| {
        let bytes = Datagram::parse(frame).unwrap().payload;
        let tsi = u32::from_le_bytes(bytes[2..6].try_into().unwrap());
        let index = u16::from_be_bytes([bytes[6], bytes[7]]);
        let last = i32::from_be_bytes(*bytes.last_chunk().unwrap());
        format!("1\t{tsi}\t{}\t{}\t{last}\n", index >> 15, index & 0x3fff)
    };
    assert_eq!(decoded, frames::read_pcap(&capture).iter().map(by_hand).collect::<String>());
}
