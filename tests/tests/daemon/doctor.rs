//! `swml doctor` on real interfaces.

use serde_json::Value;
use swml_tests::{Netns, Process, Veth, require_root};

fn host(veth: Veth) -> Netns {
    let host = Netns::private();
    veth.connect((&host, "eth0"), (&host, "peer0"));
    host
}

/// The finding of one check, from a report whose exit status agrees with it.
fn finding(command: std::process::Command, check: &str) -> Value {
    let finished = Process::run(command);
    let report: Value = serde_json::from_str(&finished.stdout).unwrap();
    let findings = report["findings"].as_array().unwrap();
    let is_ready = findings.iter().all(|finding| finding["level"] != "problem");
    assert_eq!((report["ready"].as_bool(), finished.status.success()), (Some(is_ready), is_ready));
    findings.iter().find(|finding| finding["check"] == check).cloned().unwrap_or_default()
}

fn fixes(finding: &Value) -> Vec<&str> {
    finding["fix"].as_array().unwrap().iter().map(|command| command.as_str().unwrap()).collect()
}

#[test]
fn a_good_interface_passes_every_check_and_is_left_as_it_was() {
    require_root!();
    let host = host(Veth::default());
    let state = || host.sh("ip -details address; ethtool -k eth0; ethtool -l eth0");
    let before = state();
    let report = Process::run(host.swml("doctor --interface eth0")).success();
    for check in
        ["kernel", "capabilities", "memlock", "queues", "mtu", "offloads", "numa", "hugepages"]
    {
        assert!(report.contains(&format!("ok       {check} ")), "{report}");
    }
    assert!(report.contains("driver veth") && !report.contains("WARNING"), "{report}");
    assert_eq!(state(), before);
}

#[test]
fn running_a_printed_fix_clears_its_finding() {
    require_root!();
    let host = host(Veth { queues: 2, ..Veth::default() });
    for (fault, arguments, check, level) in [
        ("ip link set eth0 mtu 100", "", "mtu", "problem"),
        ("ip link set eth0 mtu 600", "", "mtu", "warning"),
        ("ethtool -K eth0 gro on", "--backend af-packet", "offloads", "warning"),
        ("ethtool -L eth0 tx 1", "--cores 0,1", "queues", "problem"),
        ("ip link set eth0 down", "", "link", "problem"),
    ] {
        let examine =
            || finding(host.swml(&format!("doctor --interface eth0 --json {arguments}")), check);
        host.sh(fault);
        let found = examine();
        assert_eq!(found["level"], level, "{found}");
        host.sh(&fixes(&found).join("\n"));
        assert_eq!(examine()["level"], "ok", "after {found}");
    }
}

#[test]
fn the_predicted_mode_is_the_one_that_the_daemon_gets() {
    require_root!();
    for (change, mode) in [("true", "copy"), ("ethtool -L eth0 rx 1", "generic")] {
        let host = host(Veth { queues: 2, ..Veth::default() });
        host.sh(change);
        let report = Process::run(host.swml("doctor --interface eth0 --json")).json();
        if mode == "generic" && !host.try_sh("genl ctrl get name netdev").status.success() {
            return swml_tests::skip("Linux 6.3");
        }
        assert_eq!(report["mode"], mode, "{report}");
        let daemon = swml_tests::Daemon::start(&host, "--interface eth0 --ip 198.18.0.254");
        assert!(daemon.log().contains(mode), "{}", daemon.log());

        // No command can remove the daemon's filter.
        let found = finding(host.swml("doctor --interface eth0 --json"), "xdp");
        assert_eq!((found["level"].as_str(), fixes(&found).len()), (Some("problem"), 0), "{found}");
        let holder = format!("process {} ", daemon.id());
        assert!(found["detail"].as_str().unwrap().contains(&holder), "{found}");
    }
}

#[test]
fn other_back_ends_have_no_mode() {
    let report = Process::run(Netns::machine().swml("doctor --interface lo --backend udp --json"));
    assert_eq!(report.json().get("mode"), Some(&Value::Null));
}

#[test]
fn a_program_that_ip_attached_is_removed_from_either_hook() {
    require_root!();
    if !swml_tests::has_program("as") {
        return;
    }
    let (host, directory) = (host(Veth::default()), tempfile::tempdir().unwrap());
    let object = directory.path().join("pass.o");
    // The two instructions of `return XDP_PASS`, in an ELF file whose machine is changed to BPF.
    host.sh(&format!(
        r#"echo '.section xdp,"ax"; .global pass; .type pass,%function
                 pass: .quad 0x2000000b7, 0x95; .size pass,16' | as -o {object:?}
           printf '\367' | dd of={object:?} bs=1 seek=18 conv=notrunc"#
    ));
    for hook in ["xdpdrv", "xdpgeneric"] {
        host.sh(&format!("ip link set eth0 {hook} object {object:?} section xdp"));
        let examine = || finding(host.swml("doctor --interface eth0 --json"), "xdp");
        let found = examine();
        assert_eq!(found["level"], "problem", "{found}");
        host.sh(&fixes(&found).join("\n"));
        assert_eq!(examine()["level"], "ok", "after {found}");
    }
}

#[test]
fn a_stacked_interface_gets_fixes_for_the_nics_under_it() {
    require_root!();
    let host = host(Veth::default());
    host.sh("ip link add br0 up type bridge; ip link set eth0 master br0; ethtool -K eth0 gro on");
    let found = finding(host.swml("doctor --interface br0 --json"), "offloads");
    assert_eq!(fixes(&found), ["ethtool -K eth0 gro off"]);
}

#[test]
fn the_hazards_that_the_daemon_logs_are_warnings() {
    require_root!();
    let host = host(Veth::default());
    host.sh("ip address add 198.18.0.254/24 dev eth0; ip address add 198.18.0.253/24 dev peer0");
    let examine = || finding(host.swml("doctor --interface eth0 --json"), "arp");
    let found = examine();
    assert_eq!(found["level"], "warning", "{found}");
    host.sh(&fixes(&found).join("\n"));
    assert_eq!(examine(), Value::Null);
}

#[test]
fn missing_privileges_are_problems() {
    require_root!();
    let host = host(Veth::default());
    let examine = |check| {
        let mut command = host.command("prlimit");
        command.args(["--memlock=65536", "setpriv", "--bounding-set=-all", "--inh-caps=-all"]);
        command.arg(swml_tests::swml_binary()).args(["doctor", "--interface", "eth0", "--json"]);
        finding(command, check)
    };
    assert!(
        fixes(&examine("capabilities"))[0].starts_with("setcap cap_net_admin,cap_net_raw,cap_bpf")
    );
    assert_eq!(fixes(&examine("memlock")), ["ulimit -l unlimited"]);
}

#[test]
fn a_device_without_steering_rules_is_given_none() {
    require_root!();
    let host = host(Veth { queues: 2, ..Veth::default() });
    let steering = finding(host.swml("doctor --interface eth0 --cores 0,1 --json"), "steering");
    assert_eq!((steering["level"].as_str(), fixes(&steering).len()), (Some("note"), 0));
}

#[test]
fn a_missing_interface_is_named() {
    Process::run(Netns::machine().swml("doctor --interface nonesuch0"))
        .failure(&["nonesuch0", "lo"]);
}
