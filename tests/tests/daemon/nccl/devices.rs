//! Which interfaces the plugin takes, and when it leaves the network to NCCL.

use swml_tests::{
    Finished, Netns, Process,
    nccl_net::{Ring, assert_error},
    require_root,
};

fn run(host: &Netns, settings: &str) -> Finished {
    Process::run(Ring::new(1).command(host, 0, settings, "devices"))
}

/// Each device's name and speed.
fn devices(host: &Netns, settings: &str) -> String {
    let output = run(host, settings).success();
    let lines =
        output.lines().filter_map(|it| it.strip_prefix("device ")?.strip_suffix(" virtual"));
    lines.collect::<Vec<_>>().join(", ")
}

fn names(host: &Netns, settings: &str) -> String {
    devices(host, settings).replace(" 10000", "")
}

/// Adds a running interface, whose cable's other end has no address.
fn add(host: &Netns, name: &str, subnet: u8) {
    host.sh(&format!(
        "ip link add {name} up type veth peer name far{subnet}; ip link set far{subnet} up
         ip address add 198.18.{subnet}.1/24 dev {name}; ip address add 198.18.{subnet}.2/24 dev {name}"
    ));
    host.wait_until_up(name);
}

#[test]
fn interfaces_are_preferred_in_nccls_order() {
    require_root!();
    let host = Netns::private();
    add(&host, "virbr0", 0);
    assert_eq!(names(&host, ""), "lo");
    add(&host, "docker0", 1);
    assert_eq!(names(&host, ""), "docker0");
    add(&host, "eth0", 2);
    add(&host, "eth1", 3);
    host.sh("ip link add unplugged up type veth; ip address add 198.18.9.1/24 dev unplugged");
    assert_eq!(names(&host, ""), "eth0, eth1");
    let root = "NCCL_COMM_ID=198.18.3.7:1234";
    assert_eq!(names(&host, root), "eth1");
    add(&host, "ib0", 4);
    assert_eq!(names(&host, root), "ib0");
    host.sh("ip link del ib0; ip link del eth0; ip link del eth1; ip link del docker0; ip link set lo down");
    assert_eq!(names(&host, ""), "virbr0");
}

#[test]
fn a_list_of_names_has_prefixes_whole_names_or_exceptions() {
    require_root!();
    let host = Netns::private();
    for (subnet, name) in ["eth1", "eth10", "ib0"].into_iter().enumerate() {
        add(&host, name, subnet as u8);
    }
    let named = |list| names(&host, &format!("NCCL_SOCKET_IFNAME={list}"));
    assert_eq!(named("eth1"), "eth1, eth10");
    assert_eq!(named("=ib0,eth1"), "eth1, ib0");
    assert_eq!(named("^lo,eth"), "ib0");
    assert_eq!(named("^=lo,eth1"), "eth10, ib0");
    for settings in ["NCCL_SOCKET_IFNAME=wlan", "NCCL_SOCKET_FAMILY=AF_INET6"] {
        assert_error(run(&host, settings), "init", 5, &["no running interface matches"]);
    }
}

#[test]
fn the_first_sixteen_are_taken_and_the_fastest_comes_first() {
    require_root!();
    let host = Netns::private();
    host.sh("for i in $(seq 0 16); do
                 ip link add br$i up type bridge; ip address add 198.18.$i.1/24 dev br$i
             done");
    add(&host, "eth0", 20);
    assert_eq!(devices(&host, "").split(", ").count(), 16);
    // Loopback tells no speed, so it comes after a link with the speed that is assumed of it.
    assert_eq!(devices(&host, "NCCL_SOCKET_IFNAME=lo,eth"), "eth0 10000, lo 10000");
}

/// Runs the driver on a made-up machine of Amazon's, after `script` has changed that.
fn on_amazon(script: &str, settings: &str, scenario: &str) -> Finished {
    let (host, ring) = (Netns::private(), Ring::new(1));
    let driver = ring.command(&Netns::machine(), 0, settings, scenario);
    let mut command = host.command("sh");
    command.arg("-ec").arg(format!(
        "mount -t tmpfs none /sys; mount -t tmpfs none /dev
         cd /sys; verbs=class/infiniband_verbs/uverbs0
         mkdir -p $verbs/device class/net/lo devices/pci0 /dev/infiniband
         ln -s ../../../devices/pci0 class/net/lo/device; echo 0x1d0f >devices/pci0/vendor
         ln -s ../drivers/efa $verbs/device/driver; echo rdmap0s6 >$verbs/ibdev
         touch /dev/infiniband/uverbs0
         {script}
         exec \"$@\""
    ));
    command.arg("sh").arg(driver.get_program()).args(driver.get_args());
    for (name, value) in driver.get_envs() {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    Process::run(command)
}

#[test]
fn the_plugin_steps_aside_for_efa_and_says_why() {
    require_root!();
    let rank = on_amazon("", "", "devices");
    let warning =
        "swml: warning: the NCCL plugin steps aside, because NCCL can use EFA on rdmap0s6";
    rank.failure(&[warning, "Set NCCL_NET=swml on all nodes", "init returned"]);
    for (script, settings) in [("", "NCCL_NET=SWML"), ("rm /dev/infiniband/uverbs0", "")] {
        let rank = on_amazon(script, settings, "devices");
        assert_eq!(rank.stderr, "");
        assert!(rank.success().contains("device lo 10000 /sys/devices/pci0\n"));
    }
}

#[test]
fn a_clouds_nic_gets_as_many_connections_as_nccl_gives_it() {
    require_root!();
    let output = on_amazon("", "NCCL_NET=swml", "exchange 1").success();
    assert!(output.contains(&format!("descriptors {}\n", 2 * (16 + 1) + 2)), "{output}");
}
