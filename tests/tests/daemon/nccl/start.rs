//! The environment plugin and the tuner: one variable turns swml on, and it says when it is off.

use std::sync::LazyLock;

use swml_tests::{
    Finished, Netns, Process,
    nccl::{Driver, plugin},
    require_root,
};

use super::nodes::assert_has;

fn start(env_version: u8, variables: &[(&str, &str)], calls: &[&str]) -> Finished {
    static DRIVER: LazyLock<Driver> = LazyLock::new(|| Driver::compile("start"));
    let host = Netns::private();
    let mut command = DRIVER.command(&host);
    command.arg(env_version.to_string()).args(calls).envs(variables.iter().copied());
    let finished = Process::run(command);
    assert!(finished.status.success(), "{}", finished.stderr);
    finished
}

fn settings(finished: &Finished) -> String {
    let own = finished.stdout.lines().filter(|line| !line.starts_with("NCCL "));
    own.collect::<Vec<_>>().join(" ")
}

#[test]
fn the_environment_plugin_supplies_every_other_setting() {
    require_root!();
    for version in [1, 2] {
        let finished = start(version, &[], &["2:2:1000000:9:5"]);
        let expected = "NCCL_COLLNET_ENABLE=1 NCCL_NET_PLUGIN_REF_COUNT=1 \
                        NCCL_NET_PLUGIN=libnccl-net.so,libnccl-net-swml.so network swml";
        assert_eq!((settings(&finished).as_str(), finished.stderr.as_str()), (expected, ""));
    }
}

#[test]
fn the_users_settings_stand() {
    require_root!();
    let variables = [
        ("NCCL_COLLNET_ENABLE", "0"),
        ("NCCL_DEBUG", "INFO"),
        ("NCCL_NET", "SWML"),
        ("NCCL_NET_PLUGIN", "absent"),
    ];
    let expected = "NCCL_COLLNET_ENABLE=0 NCCL_NET_PLUGIN_REF_COUNT=1 NCCL_DEBUG=INFO \
                    NCCL_NET_PLUGIN=absent,libnccl-net-swml.so network swml";
    assert_eq!(settings(&start(2, &variables, &[])), expected);
}

#[test]
fn it_says_why_nccl_takes_another_network() {
    require_root!();
    for (variable, cause) in [
        (("NCCL_NET", "Socket"), "NCCL_NET is \"Socket\""),
        (("NCCL_NET_PLUGIN", "None"), "NCCL_NET_PLUGIN is \"none\""),
        (("NCCL_NET_PLUGIN", "/dev/null"), "another network plugin has come first"),
    ] {
        let finished = start(2, &[variable], &[]);
        assert_has(&finished.stdout, &["network other"]);
        assert_has(&finished.stderr, &["warning: NCCL runs without swml", cause]);
    }
}

#[test]
fn an_allreduce_on_the_ring_is_said_once_with_its_cause() {
    require_root!();
    let own = plugin();
    let by_hand = [("NCCL_NET_PLUGIN", own.to_str().unwrap())];
    let (ours, large_on_ring) = ("16:2:4:9:5", "16:2:25000000:9:-1");
    for (env_version, variables, calls, cause) in [
        (2, &[][..], &[ours, "2:2:4:9:-1", "4:2:4:9:-1"][..], "ncclCommSplit has made"),
        (2, &[], &[ours, large_on_ring], "swml has no 8-bit or unsigned types"),
        (2, &[], &["16:2:25000000:5:9"], "NCCL expects that to be faster"),
        (2, &[], &["32:2:4:9:-1"], "more than 8 GPUs on a node"),
        (2, &[("MINOR", "31")], &[large_on_ring], "only with one GPU on each node"),
        (2, &[("MINOR", "31")], &["2:2:4:9:-1"], "as it does for 8-bit"),
        (2, &[("NCCL_ALGO", "Ring")], &[large_on_ring], "NCCL_ALGO is set"),
        (2, &[("NCCL_PROTO", "LL")], &[large_on_ring], "NCCL_PROTO is set"),
        (2, &[("NCCL_COLLNET_ENABLE", "0")], &[large_on_ring], "set NCCL_COLLNET_ENABLE=1"),
        (0, &by_hand, &[large_on_ring], "set NCCL_COLLNET_ENABLE=1"),
    ] {
        let said = start(env_version, variables, calls).stderr;
        assert_has(&said, &["warning: an allreduce stays with NCCL's ring", cause]);
        assert_eq!(said.lines().count(), 1, "{said}");
    }
}

#[test]
fn one_node_and_small_calls_beside_swmls_need_no_warning() {
    require_root!();
    let calls = ["8:1:25000000:9:-1", "16:2:4:5:9", "16:2:1000:5:-1", "16:2:25000000:9:5"];
    assert_eq!(start(2, &[], &calls).stderr, "");
}
