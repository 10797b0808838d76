"""Without a daemon, sums take the network that the program has chosen."""

import os
import socket
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import ranks
import swml.torch
from swml.torch._network import address_for

CLONE_NEWUTS, CLONE_NEWNS = 0x4000000, 0x20000


def become_host_on_three_networks(rank):
    """Both have a second network on eth1, and the same address on a bridge that leads nowhere."""
    ranks.become_host(rank)
    setup = [
        "link add eth1 link eth0 type macvlan mode bridge",
        f"address add 198.18.1.{rank + 1}/24 dev eth1",
        "link add docker0 index 1000 up type bridge",
        "address add 198.19.0.1/24 dev docker0",
        "link set eth1 up",
    ]
    subprocess.run(["ip", "-batch", "-"], input="\n".join(setup), text=True, check=True)


def take_name(name, address):
    ranks.unshare(CLONE_NEWUTS | CLONE_NEWNS)
    socket.sethostname(name)
    (hosts := ranks.directory() / name).write_text(f"{address} {name}\n")
    mounts = f"mount --make-rprivate / && mount --bind {hosts} /etc/hosts"
    subprocess.check_call(mounts, shell=True)


def summing(rank, size, way):
    become_host_on_three_networks(rank)
    del os.environ["GLOO_SOCKET_IFNAME"]
    take_name(f"node{rank}", f"198.18.{int(way == 'name')}.{rank + 1}")
    if way == "variable":
        os.environ["GLOO_SOCKET_IFNAME"] = "eth1"
    with ranks.world(rank, size):
        dist.all_reduce(torch.ones(1), group=(group := dist.new_group()))
        shares = [*swml.torch.statistics().shares, *swml.torch.statistics(group).shares]
        return {share.address.split(":")[0] for share in shares}


@pytest.mark.parametrize("way", ["variable", "name"])
def test_the_shares_are_on_gloos_network(way):
    assert ranks.run(summing, 2, way) == [{"198.18.1.1", "198.18.1.2"}] * 2


def choosing(rank, _size):
    become_host_on_three_networks(rank)
    take_name(f"node{rank}", "127.0.1.1")
    for backends, variables, network in [
        ("nccl", {"NCCL_SOCKET_IFNAME": "eth"}, "198.18.0"),
        ("nccl", {"NCCL_SOCKET_IFNAME": "=eth,eth1"}, "198.18.1"),
        ("nccl", {"NCCL_SOCKET_IFNAME": "^eth0"}, "198.18.1"),
        ("nccl", {"GLOO_SOCKET_IFNAME": "eth0", "MASTER_ADDR": "198.18.1.1"}, "198.18.1"),
        ("gloo", {"NCCL_SOCKET_IFNAME": "eth0", "MASTER_ADDR": "198.18.1.1"}, "198.18.1"),
        ("gloo nccl", {"NCCL_SOCKET_IFNAME": "eth1", "GLOO_SOCKET_IFNAME": "eth0"}, "198.18.1"),
        ("nccl", {"MASTER_ADDR": f"node{rank}"}, None),
    ]:
        for name in "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME", "MASTER_ADDR":
            os.environ[name] = variables.get(name, "")
        expected = f"{network}.{rank + 1}" if network else ""
        assert address_for(frozenset(backends.split())) == expected, variables
    # The link goes with the first of the two that ends.
    (ranks.directory() / f"done-{rank}").touch()
    ranks.wait_until((ranks.directory() / f"done-{1 - rank}").exists)


def test_the_variables_of_nccl_and_the_master_address_choose_a_network():
    ranks.run(choosing, 2)


def left_to_the_worker(rank, size):
    become_host_on_three_networks(rank)
    # This link is as fast as any, and has the same address on both hosts too.
    subprocess.check_call(["ip", "link", "add", "fast", "up", "type", "veth"])
    subprocess.check_call(["ip", "address", "add", "198.19.1.1/24", "dev", "fast"])
    if rank == 1:
        subprocess.check_call(["ip", "address", "flush", "dev", "eth0"])
    swml.torch._backend.address_for = lambda _: ""
    with ranks.world(rank, size):
        return {share.address.split(":")[0] for share in swml.torch.statistics().shares}


def test_with_no_choice_the_shares_are_on_a_network_that_all_hosts_have():
    shares = ranks.run(left_to_the_worker, 2, env={"GLOO_SOCKET_IFNAME": "eth1"})
    assert shares == [{"198.18.1.1", "198.18.1.2"}] * 2


# The most threads follow from the CPUs, of which a test machine may have few.
MANY_CPUS = """
#include <string.h>
int sched_getaffinity(int process, size_t bytes, void *mask) {
    memset(mask, 0, bytes);
    memset(mask, 0xff, 2);
    return 0;
}
"""
ONE_RANK = """
import torch.distributed as dist, swml.torch
dist.init_process_group("swml", store=dist.HashStore(), rank=0, world_size=1)
"""


def test_a_rank_that_meets_by_loopback_may_use_half_of_its_cpus(tmp_path):
    compiler = ["cc", "-shared", "-fPIC", "-o", tmp_path / "cpus.so", "-xc", "-"]
    subprocess.run(compiler, input=MANY_CPUS, text=True, check=True)
    # The machine's own quota would count too.
    setup = 'ip link set lo up && mount -t tmpfs tmpfs /sys/fs/cgroup && exec "$@"'
    rank = ["env", f"LD_PRELOAD={tmp_path}/cpus.so", sys.executable, "-c", ONE_RANK]
    command = ["unshare", "--net", "--mount", "sh", "-c", setup, "sh", *rank]
    output = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
    assert "0 daemons, up to 8 threads" in output


def summing_over_ipv6(rank, size, way):
    ranks.become_host(rank)
    subprocess.check_call(["ip", "-4", "address", "flush", "dev", "eth0"])
    subprocess.check_call(["ip", "address", "add", f"fd00::{rank + 1}/64", "dev", "eth0", "nodad"])
    del os.environ["GLOO_SOCKET_IFNAME"]
    take_name(f"node{rank}", f"fd00::{rank + 1}")
    os.environ["MASTER_ADDR"] = "fd00::1"
    assert address_for(frozenset(["nccl"])) == f"fd00::{rank + 1}"
    if way == "variable":
        os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    with ranks.world(rank, size):
        dist.all_reduce(values := torch.ones(100_000))
        assert values.eq(size).all()
        return {share.address.rpartition(":")[0] for share in swml.torch.statistics().shares}


@pytest.mark.parametrize("way", ["variable", "name"])
def test_hosts_need_no_ipv4(way):
    assert ranks.run(summing_over_ipv6, 2, way) == [{"[fd00::1]", "[fd00::2]"}] * 2
