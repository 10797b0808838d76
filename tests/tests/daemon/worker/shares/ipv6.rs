//! Hosts that have only IPv6, or both versions of IP.

use std::{fs, process::Command};

use swml_tests::{Lan, Netns, Process, Rule, Veth, require_root, swml_binary, wait_until};
use swml_worker::Worker;
use tempfile::TempDir;

use super::{ENDLESS, check_sums, join, join_with, serve, share_ips, start, wait_until_joined};

/// The payloads that fill an MTU of 1500.
const OVER_IPV4: usize = 1432;
const OVER_IPV6: usize = 1408;

fn assert_none_was_fragmented(hosts: &[Netns]) {
    for host in hosts {
        assert_eq!(host.sh("awk '/Ip6FragCreates/ { print $2 }' /proc/net/snmp6"), "0\n");
    }
}

#[test]
fn a_daemon_and_embedded_shares_need_no_ipv4() {
    require_root!();
    let lan = Lan::ipv6(3);
    lan.offload(Some(0));
    let daemon = serve(&lan.switch, "--cores 0,1 --stripe 16");
    for (controller, embed) in [("fd00::fe", false), ("[fd00::fe]", true)] {
        let mut workers = join(&lan, &[0, 1, 2], controller, embed);
        assert_eq!(workers[0].payload(), OVER_IPV6);
        assert_eq!(share_ips(&workers[0]).len(), if embed { 4 } else { 1 });
        check_sums(&mut workers, &[1, 300_000]);
    }
    assert_none_was_fragmented(&lan.workers);
    for core in daemon.admin("show cores").as_array().unwrap() {
        assert!(core["packets"].as_u64() > Some(1000) && core["handed_in"] == 0, "{core:#}");
    }
    assert!(!daemon.log().contains("WARN"), "{}", daemon.log());
}

#[test]
fn cores_hand_ipv6_to_each_other() {
    require_root!();
    let lan = Lan::ipv6(2);
    let daemon = serve(&lan.switch, "--cores 0,1 --stripe 16");
    let mut workers = join_with(&lan.workers, false, |options| {
        (options.controller, options.ports) = ("fd00::fe".into(), Some(1));
    });
    check_sums(&mut workers, &[300_000]);
    assert!(daemon.admin("show cores")[1]["handed_in"].as_u64() > Some(100));
}

#[test]
fn ranks_meet_without_a_daemon_at_the_launchers_address_or_through_cards() {
    require_root!();
    let lan = Lan::ipv6(2);
    for master in ["fd00::1", "[fd00::1]"] {
        let start = |(rank, host): (usize, &Netns)| {
            let mut command = host.swml(&format!(
                "allreduce --rank {rank} --workers 2 --embed --job six --elements 20000 --timeout 60"
            ));
            command.env("MASTER_ADDR", master);
            Process::spawn(command)
        };
        for mut rank in Vec::from_iter(lan.workers.iter().enumerate().map(start)) {
            assert!(rank.wait().success().contains("[fd00::2]:"));
        }
    }

    let introduce = |(rank, host): (usize, &Netns)| {
        let mut options = super::options("", rank, 2, true);
        options.interface = (rank == 1).then(|| "eth0".into());
        host.run(|| swml_worker::Introduction::new(&options, "six"))
    };
    let introductions: Vec<_> = lan.workers.iter().enumerate().map(introduce).collect();
    let cards: Vec<_> = introductions.iter().flat_map(|it| it.card().to_vec()).collect();
    let mut workers: Vec<Worker> = super::in_parallel(introductions, |rank, introduction| {
        lan.workers[rank].enter();
        introduction.join(&cards).unwrap()
    });
    assert_eq!(share_ips(&workers[1]), ["fd00::1", "fd00::2"]);
    check_sums(&mut workers, &[50_000]);
}

#[test]
fn one_job_has_ranks_of_both_versions() {
    require_root!();
    let lan = Lan::dual_stack(3);
    lan.workers[0].sh("ip -6 address flush dev eth0");
    lan.workers[1].sh("ip -4 address flush dev eth0");
    let daemon = serve(&lan.switch, "");
    let controllers = ["198.18.0.254", "fd00::fe", "fd00::fe"];
    for embed in [false, true] {
        let mut workers =
            join_with(&lan.workers, embed, |it| it.controller = controllers[it.rank].into());
        assert!(workers.iter().all(|worker| worker.payload() == OVER_IPV6), "{workers:?}");
        check_sums(&mut workers, &[1, 100_000]);
        let table = daemon.try_admin("show workers").success();
        assert!(table.contains("198.18.0.1 ") && table.contains("fd00::2 "), "{table}");
    }
    assert_none_was_fragmented(&lan.workers);
}

#[test]
fn a_job_outlives_its_daemon_and_takes_the_next_by_a_route_that_fits() {
    require_root!();
    for (lan, first, payload) in
        [(Lan::ipv6(3), "fd00::fe", OVER_IPV6), (Lan::dual_stack(3), "198.18.0.254", OVER_IPV4)]
    {
        let daemon = serve(&lan.switch, "");
        let mut workers = join(&lan, &[0, 1], &format!("{first},fd00::3"), true);
        assert_eq!(workers[0].payload(), payload);
        drop(daemon);
        check_sums(&mut workers, &[50_000]);
        let _next = serve(&lan.workers[2], "");
        wait_until("the job to take the next daemon", || {
            check_sums(&mut workers, &[50_000]);
            share_ips(&workers[0]).contains(&"fd00::3".into())
        });
        check_sums(&mut workers, &[50_000]);
    }
}

#[test]
fn a_name_leads_to_ipv4_if_that_works_and_else_to_ipv6() {
    require_root!();
    let lan = Lan::dual_stack(2);
    lan.workers[1].sh("ip -4 address flush dev eth0");
    let (_daemon, directory) = (serve(&lan.switch, ""), TempDir::new().unwrap());
    let hosts = directory.path().join("hosts");
    fs::write(&hosts, "fd00::fe both six\n198.18.0.254 both\n").unwrap();
    for (host, name, payload) in
        [(0, "both", OVER_IPV4), (0, "six", OVER_IPV6), (1, "both", OVER_IPV6)]
    {
        let finished = lan.workers[host].try_sh(&format!(
            "unshare --mount sh -c 'mount --bind {} /etc/hosts && exec {} allreduce \
             --controller {name} --rank 0 --workers 1 --elements 20000 --timeout 60'",
            hosts.display(),
            swml_binary().display()
        ));
        assert_eq!(finished.stderr, "");
        let output = finished.success();
        assert!(output.contains(&format!(" {payload} B")), "{name}: {output}");
    }
}

#[test]
fn the_payload_fits_a_narrow_path() {
    require_root!();
    let lan = Lan::ipv6(2);
    let (router, far) = (&lan.workers[1], Netns::private());
    router.sh("echo 0 >/proc/sys/net/ipv6/conf/default/disable_ipv6
        echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad");
    Veth::default().connect((&far, "eth0"), (router, "eth1"));
    far.assign_ipv6("fd00:1::1");
    router.sh("ip address add fd00:1::fe/64 dev eth1 nodad; ip link set eth0 mtu 1400
        echo 1 >/proc/sys/net/ipv6/conf/all/forwarding");
    far.sh("ip route add default via fd00:1::fe");
    lan.switch.sh("ip route add fd00:1::/64 via fd00::2");
    let _daemon = serve(&lan.switch, "--ip [fd00::fe] --allow [fd00::]/16");
    let hosts = [lan.workers[0].clone(), far];
    let check = |payload| {
        let mut workers = join_with(&hosts, false, |it| it.controller = "fd00::fe".into());
        assert_eq!(workers[0].payload(), payload);
        check_sums(&mut workers, &[50_000]);
    };
    check(1312);
    let _black_hole = Rule::add(&lan, "worker0", "ip6 length > 1260 drop");
    check(1208);
    assert_none_was_fragmented(&hosts);
}

#[test]
fn traces_captures_and_profiles_show_the_senders() {
    require_root!();
    let lan = Lan::ipv6(2);
    let daemon = serve(&lan.switch, "");
    let ranks = start(&lan, &[0, 1], &format!("--controller fd00::fe --job six {ENDLESS}"));
    wait_until_joined(&ranks);
    let trace = daemon.try_admin("trace 200").success();
    assert!(trace.contains("> [fd00::fe]:48864 swml") && trace.contains("> [fd00::2]:"), "{trace}");

    let path = |name| daemon.directory().join(name).display().to_string();
    daemon.try_admin(&format!("capture --count 2000 --out {}", path("six.pcap"))).success();
    let profile = format!("profile --pcap {} --out {}", path("six.pcap"), path("out"));
    Process::run(Netns::machine().swml(&profile)).success();
    let summary = fs::read_to_string(path("out/summary.json")).unwrap();
    assert!(summary.contains("\"fd00::1\"") && summary.contains("\"fd00::2\""), "{summary}");
}

#[test]
fn an_operator_moves_a_daemon_from_one_version_to_the_other() {
    require_root!();
    let lan = Lan::dual_stack(1);
    let daemon = serve(&lan.switch, "--ip 198.18.0.254");
    assert_eq!(daemon.admin("set address 02:00:00:00:00:fe [fd00::fe]")["ip"], "fd00::fe");
    let mut workers = join(&lan, &[0], "198.18.0.254", false);
    assert_eq!(workers[0].payload(), OVER_IPV6);
    check_sums(&mut workers, &[50_000]);
}

#[test]
fn what_has_only_ipv4_says_so() {
    require_root!();
    let lan = Lan::ipv6(1);
    let run = |command: Command| Process::run(command);
    let refusal = ["the af-packet back end does not serve IPv6: use --backend udp"];
    let raw = "--interface eth0 --backend af-packet";
    run(lan.switch.swml(&format!("serve {raw}"))).failure(&refusal);
    let doctor = run(lan.switch.swml(&format!("doctor {raw}")));
    assert!(!doctor.status.success() && doctor.stdout.contains(refusal[0]), "{}", doctor.stdout);
    run(lan.switch.swml("doctor --interface eth0 --backend udp")).success();
    run(lan.switch.swml(&format!("serve {raw} --ip fd00::99"))).failure(&["serves only IPv4"]);

    let allreduce = |arguments: &str| {
        run(lan.workers[0]
            .swml(&format!("allreduce --rank 0 --workers 1 --timeout 60 {arguments}")))
    };
    let daemon = serve(&lan.switch, "");
    for way in ["--tofino-format", "--transport roce"] {
        allreduce(&format!("--controller fd00::fe {way}")).failure(&["need IPv4, not fd00::fe"]);
    }
    allreduce("--controller fd00::fe --ip 198.18.0.1").failure(&["one version of IP"]);
    drop(daemon);
    let raw = lan.serve("--backend af-packet --idle-sleep 0 --ip 198.18.0.254");
    raw.try_admin("set address 02:00:00:00:00:fe fd00::fe").failure(&["serves only IPv4"]);
    allreduce("--controller fd00::fe").failure(&["serves only IPv4", "--backend udp"]);
}

#[test]
fn the_doctor_and_the_daemon_both_refuse_a_link_local_address_alone() {
    require_root!();
    let lan = Lan::ipv6(0);
    lan.switch.sh("ip address flush dev eth0 && ip address add fe80::1/64 dev eth0 nodad");
    let run =
        |name| Process::run(lan.switch.swml(&format!("{name} --interface eth0 --backend udp")));
    let refusal = "eth0 has no address that workers can send to";
    run("serve").failure(&[refusal]);
    let doctor = run("doctor");
    assert!(!doctor.status.success() && doctor.stdout.contains(refusal), "{}", doctor.stdout);
}

#[test]
fn a_share_that_is_left_out_for_its_version_of_ip_comes_with_advice() {
    require_root!();
    let lan = Lan::dual_stack(2);
    lan.workers[1].sh("ip -4 address flush dev eth0");
    let _daemon = serve(&lan.switch, "");
    let start = |(rank, controller): (usize, &str)| {
        Process::spawn(lan.workers[rank].swml(&format!(
            "allreduce --rank {rank} --workers 2 --embed --controller {controller} --elements 20000 \
             --timeout 60"
        )))
    };
    let ranks = Vec::from_iter(["198.18.0.254", "fd00::fe"].into_iter().enumerate().map(start));
    let outputs = Vec::from_iter(ranks.into_iter().map(|mut rank| rank.wait()));
    let said = &outputs[0].stderr;
    assert!(outputs.iter().all(|it| it.status.success()), "{said}");
    assert!(said.contains("give all ranks an address of the same version"), "{said}");
}
