"""What `swml run` does to PyTorch's groups beside NCCL's plugin, on the stand-in of cuda/.

The stand-in loads the plugin when NCCL would, and never calls it. Like cuda_suite.py, this needs a
run of its own: `tests/python/run pytorch-newest tests/python/plugin_suite.py`.
"""

import os
import runpy
import socket
import subprocess
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import ranks
import swml.torch
from cuda import standin
from cuda_suite import (
    assert_is_plain_nccl,
    assert_sums_go,
    init,
    preload,  # noqa: F401
    run,
    sum_ranks,
    through,
    train,
)
from swml.torch import _backend, _run

HOOK = Path(__file__).parents[2] / "worker/python/startup/_swml_run.py"
PLUGIN = str(Path(swml.__file__).with_name("libnccl-net-swml.so"))
ON, OFF = [("on",)], [("off",)]
# A libibverbs with one device, whose first port is active InfiniBand.
VERBS = """
void *devices[] = {devices};
void **ibv_get_device_list(int *count) { *count = 1; return devices; }
char *ibv_get_device_name() { return "mlx5_0"; }
void *ibv_open_device() { return devices; }
int ibv_query_port(void *_, char port, char *is) { is[0] = 4, is[46] = 1; return port != 1; }
void ibv_fork_init() {} void ibv_free_device_list() {} void ibv_close_device() {}
"""


def hook(host, **variables):
    """Runs the real start-up hook, as if on that host. From here on `said` has standard error."""
    os.dup2(os.open(ranks.directory() / f"log-{os.getpid()}", os.O_WRONLY | os.O_CREAT), 2)
    socket.gethostname = lambda: f"host-{host}"
    os.environ.update({"SWML_RUN": "1", **variables})
    runpy.run_path(HOOK)


def said():
    return Path("/proc/self/fd/2").read_text()


def have_nccl(*version):
    torch.cuda.nccl.version = lambda: version


def left_alone(rank, size):
    # The launcher's plugin is on neither node, and did not even reach the second.
    hook(rank, **({} if rank else {"NCCL_ENV_PLUGIN": "/absent/libnccl-net-swml.so"}))
    init(rank, size, "nccl", is_bound=True)
    assert standin.journal("plugin") == ON
    for group in None, dist.new_group():
        assert_is_plain_nccl(group)
    assert _backend.load.cache_info().currsize == 0 and not said()

    for members in [0, 1], [0, 1, 2], [1, 2]:
        gloo = dist.new_group(members, backend="gloo")
        if rank in members:
            # Only a group that is first to have all its ranks joins at once.
            assert bool(swml.torch.statistics(gloo).job) == (members != [1, 2])
            with through("swml", gloo):
                sum_ranks(gloo, device="cpu")
    assert_is_plain_nccl(dist.new_group())
    assert_sums_go("swml", dist.new_group(backend="swml"))


def test_nccls_groups_are_left_to_the_plugin_and_later_ones_of_gloos_are_not(daemon):
    run(left_alone, devices=(0, 1, 0), env=daemon.env)


def mixed(rank, size):
    have_nccl(2, 30, 7)
    hook(rank)
    init(rank, size, "cpu:gloo,cuda:nccl", is_bound=True)
    for group in None, dist.new_group(), dist.split_group(split_ranks=[[0, 1]]):
        assert_is_plain_nccl(group)
        sum_ranks(group, device="cpu")
        counted = swml.torch.statistics(group)
        assert (counted.swml_calls, counted.nccl_calls) == (1, 0)
        dist.barrier(group)
    assert standin.journal("plugin") == ON


def test_a_group_with_both_gives_the_back_end_only_host_tensors(daemon):
    run(mixed, env=daemon.env)


def without_a_daemon(rank, size):
    hook(rank, SWML_CONTROLLER="127.0.0.1:1", SWML_EMBED="0", SWML_TIMEOUT="0.2")
    init(rank, size, "nccl", is_bound=True)
    for _ in range(2):
        sum_ranks(dist.new_group(backend="gloo"), device="cpu")
    assert said().count("goes on without swml. Rank 0: no answer from") == (rank == 0)


def test_a_later_group_of_gloos_goes_on_if_the_back_end_cannot_start():
    run(without_a_daemon)


def lacking(rank, size, lack, cause, is_everywhere):
    variables = {}
    if rank == 1 or is_everywhere:
        if lack == "old":
            have_nccl(2, 28, 3)
        elif lack == "rocm":
            torch.version.hip = "7.0"
        elif lack == "broken":
            (file := ranks.directory() / "libnccl-net-swml.so").write_text("no library")
            variables["NCCL_ENV_PLUGIN"] = str(file)
        elif "=" in lack:
            variables.update([lack.split("=")])
        else:
            variables["NCCL_ENV_PLUGIN"] = lack
    hook(rank, **variables)
    init(rank, size, "nccl", is_bound=True)
    assert standin.journal("plugin") == OFF
    assert_sums_go("swml")
    warnings = [it for it in said().splitlines() if "without swml's plugin. Rank 1: " in it]
    assert [cause in it for it in warnings] == ([] if rank or is_everywhere else [True])


@pytest.mark.parametrize(
    ("lack", "cause", "is_everywhere"),
    [
        ("none", "", True),
        ("rocm", "", True),
        ("NCCL_NET=Socket", "NCCL_NET is Socket", False),
        ("NCCL_NET_PLUGIN=none", "NCCL_NET_PLUGIN is none", False),
        ("old", "older than 2.28.7", False),
        ("libnccl-env-site.so", "NCCL_ENV_PLUGIN is libnccl-env-site.so", False),
        ("broken", "too short", False),
        ("/" * 250 + PLUGIN, "no path as long", False),
    ],
    ids=["off", "rocm", "socket", "no-net-plugin", "old", "foreign", "broken", "long"],
)
def test_if_a_rank_lacks_the_plugin_all_use_the_back_end(daemon, lack, cause, is_everywhere):
    run(lacking, lack, cause, is_everywhere, env=daemon.env)


def crowded(rank, size, is_nccl_started):
    have_nccl(2, 31, 2)
    hook(rank // 2)
    if is_nccl_started and rank == 0:
        torch.cuda.nccl.unique_id()
    init(rank, size, "nccl", is_bound=True)
    assert standin.journal("plugin") == (ON if is_nccl_started else OFF)
    assert_sums_go("swml")
    assert ("NCCL 2.31 and later" in said()) == (rank == 0) and "warning" not in said()


@pytest.mark.parametrize("is_nccl_started", [False, True], ids=["in time", "too late"])
def test_a_new_nccl_gets_the_back_end_if_a_host_has_several_ranks(daemon, is_nccl_started):
    run(crowded, is_nccl_started, devices=(0, 1, 0), env=daemon.env)


@pytest.fixture
def rdma(tmp_path):
    """The variables with which NCCL finds InfiniBand."""
    build = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", verbs := str(tmp_path / "verbs.so")]
    subprocess.run(build, input=VERBS, text=True, check=True)
    return {"NCCL_IBVERBS_LIB": verbs}


def with_rdma(rank, size, version, variables):
    have_nccl(*version)
    hook(rank // 2, **(variables if rank < 2 else {}))
    for _ in range(2):
        (ranks.directory() / "again").mkdir(exist_ok=True)
        os.environ["TEST_DIRECTORY"] += "/again"
        init(rank, size, "nccl", is_bound=True)
        assert_is_plain_nccl()
        with through("swml", gloo := dist.new_group(backend="gloo")):
            sum_ranks(gloo, device="cpu")
        dist.destroy_process_group()
    assert standin.journal("plugin") == OFF
    assert said().count("InfiniBand on mlx5_0:1") == (rank == 0)


@pytest.mark.parametrize("version", [(2, 27, 5), (2, 31, 2)], ids=str)
def test_the_back_end_does_not_replace_rdma(daemon, rdma, version):
    run(with_rdma, version, rdma, devices=(0, 1, 0), env=daemon.env)


def lossy(rank, size):
    hook(rank, SWML_RUN_WIRE="bf16")
    init(rank, size, "nccl", is_bound=True)
    assert standin.journal("plugin") == OFF
    assert_sums_go("swml")
    train(rank, size)
    assert said().count("gradients travel as bf16") == (rank == 0) and "warning" not in said()


def lossy_on_one_host(rank, size):
    hook(0, SWML_RUN_WIRE="bf16")
    init(rank, size, "nccl", is_bound=True)
    train(rank, size)
    torch.optim.SGD([torch.ones(1)]).step()
    assert said().count("--wire bf16 has no effect") == (rank == 0)


def lossy_with_rdma(rank, size, variables):
    hook(rank, SWML_RUN_WIRE="bf16", **variables)
    with pytest.raises(swml.Error, match=r"NCCL has RDMA.*--no-nccl"):
        init(rank, size, "nccl", is_bound=True)


def test_a_lossy_wire_takes_the_back_end_in_place_of_the_plugin_but_not_of_rdma(daemon, rdma):
    run(lossy, env=daemon.env)
    run(lossy_with_rdma, rdma, env=daemon.env)


def test_a_lossy_wire_says_if_nccl_keeps_the_gradients():
    run(lossy_on_one_host)


def by_hand(rank, size):
    have_nccl(2, 28, 3)
    hook(rank, NCCL_NET_PLUGIN=[f"/site/libnccl-net.so,{PLUGIN}", "swml"][rank])
    init(rank, size, "nccl", is_bound=True)
    assert_is_plain_nccl()


def test_a_plugin_that_is_set_up_by_hand_counts(daemon):
    run(by_hand, env=daemon.env)


def absent(rank, size, is_nccl_started):
    _run._ARRIVAL_TIMEOUT = timedelta(seconds=0.5)
    hook(rank, NCCL_ENV_PLUGIN=PLUGIN, SWML_RUN=str(rank))
    if is_nccl_started:
        torch.cuda.nccl.unique_id()
    init(rank, size, "nccl", is_bound=True)
    is_too_late = is_nccl_started and rank == 1
    assert standin.journal("plugin") == (ON if is_too_late else OFF)
    assert ("Not all ranks run under `swml run`" in said()) == (rank == 1)
    assert ("cannot connect to ranks that lack it" in said()) == is_too_late
    assert_is_plain_nccl(dist.new_group())


@pytest.mark.parametrize("is_nccl_started", [False, True], ids=["in time", "too late"])
def test_if_a_rank_is_not_under_swml_run_the_plugin_is_turned_off(is_nccl_started):
    run(absent, is_nccl_started)


def named(rank, size):
    hook(rank)
    init(rank, size, is_bound=True)
    assert standin.journal("plugin") == OFF
    assert_sums_go("swml")


def test_a_default_group_named_swml_runs_without_the_plugin(daemon):
    run(named, env=daemon.env)


def splits(make):
    """Makes groups, uses them, and returns how many of them NCCL has split off."""
    before = standin.journal("nccl").count(("split", dist.get_world_size()))
    for group in make():
        if group != dist.GroupMember.NON_GROUP_MEMBER:
            assert_is_plain_nccl(group)
    return standin.journal("nccl").count(("split", dist.get_world_size())) - before


def communicators(rank, size):
    have_nccl(2, 30, 7)
    hook(rank // 2)
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    device, store = torch.device("cuda", rank % 2), f"file://{ranks.directory()}/store"
    dist.init_process_group("nccl", store, ranks.LONG, size, rank, None, "", options, device)
    assert splits(lambda: [dist.new_group(), dist.new_group([1, 2])]) == 0
    reused = dist.ProcessGroupNCCL.Options()
    assert splits(lambda: [dist.new_group([0, 1], pg_options=reused)]) == 1
    assert splits(lambda: [dist.new_group(pg_options=reused)]) == 0
    assert splits(lambda: [dist.split_group(split_ranks=[[0, 1, 2, 3]])]) == 1

    # Older versions give a destroyed group's name out again.
    dist.destroy_process_group(dist.new_group())
    c10d._world.group_count -= 1
    assert splits(lambda: [dist.new_group()]) == 0

    # Only the second dimension stays within a host.
    meshes = []
    assert splits(lambda: meshes.append(init_device_mesh("cuda", (2, 2))) or []) == 1
    assert splits(meshes[0].get_all_groups) == 0
    across = meshes[0].get_group(0)
    assert dist.get_process_group_ranks(across) == [rank % 2, rank % 2 + 2]
    assert across._get_backend(device).options.is_high_priority_stream

    # A split forgives these differences between ranks.
    own = [rank % 2, rank % 2 + 2]
    assert splits(lambda: [dist.new_group(own)]) == 1
    assert splits(lambda: DeviceMesh("cuda", own).get_all_groups()) == 1
    c10d._world.group_count += rank
    assert splits(lambda: [dist.new_group()]) == 1


def test_groups_that_span_all_hosts_get_communicators_of_their_own():
    run(communicators, devices=(0, 1, 0, 1))


def still_split(rank, size, hosts, version):
    have_nccl(*version)
    hook(rank % hosts)
    init(rank, size, "nccl", is_bound=True)
    assert splits(lambda: [dist.new_group()]) == 1
    assert ("all ranks are on one host" in said()) == (rank == 0 and hosts == 1)


@pytest.mark.parametrize(("hosts", "version"), [(1, (2, 30, 7)), (2, (2, 31, 2))], ids=str)
def test_on_one_host_and_with_a_new_nccl_groups_are_split_as_before(hosts, version):
    run(still_split, hosts, version)
