"""Groups that a program makes for Gloo under `swml run`, and those with several back ends."""

import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import ranks
import swml.torch


def adopted(rank, size, backend):
    ranks.act_as_swml_run()
    dist.init_process_group(backend, f"file://{ranks.directory()}/store", ranks.LONG, size, rank)
    for group in dist.group.WORLD, dist.new_group([0, 2]), dist.new_group(backend="gloo"):
        if group != dist.GroupMember.NON_GROUP_MEMBER:
            dist.all_reduce(tensor := torch.ones(1), group=group)
            assert tensor.item() == group.size() and swml.torch.statistics(group).swml_calls == 1
            assert isinstance(group._get_backend(torch.device("cpu")), dist.ProcessGroupGloo)
    assert dist.get_backend(group) == group.name() == "gloo"
    dist.monitored_barrier(group)
    dist.destroy_process_group()


@pytest.mark.parametrize("backend", ["gloo", "cpu:gloo", None])
def test_groups_sum_through_swml_and_still_look_like_gloos(backend):
    ranks.run(adopted, 3, backend, env={"CUDA_VISIBLE_DEVICES": ""})


NO_SHARE = {"SWML_CONTROLLER": "127.0.0.1:1", "SWML_EMBED": "0", "SWML_TIMEOUT": "0.2"}


def without_swml(rank, size, envs, logs):
    os.environ.update(envs[rank])
    os.dup2(os.open(logs[rank], os.O_WRONLY | os.O_CREAT), 2)
    with ranks.world(rank, size, backend="gloo under swml run"):
        for group in None, dist.new_group():
            dist.all_reduce(tensor := torch.ones(1), group=group)
            assert tensor.item() == size
            with pytest.raises(ValueError, match="whose back end is swml"):
                swml.torch.statistics(group)


@pytest.mark.parametrize(
    ("envs", "cause"),
    [
        ([NO_SHARE] * 2, "0: no answer from"),
        ([{}, {"SWML_THREADS": "many"}], '1: SWML_THREADS is "many"'),
        ([{}, {"XDG_CACHE_HOME": "/proc/none", "CXX": "none"}], "1: the back end must be compiled"),
    ],
)
def test_if_swml_cannot_start_on_one_rank_all_go_on_without_it(envs, cause, tmp_path):
    ranks.run(without_swml, 2, envs, logs := [tmp_path / "0", tmp_path / "1"])
    first, second = (log.read_text() for log in logs)
    assert f"this run goes on without swml. Rank {cause}" in first
    assert "went through swml" not in first and "without swml" not in second


def half_under_run(rank, size, absent):
    from swml.torch import _run

    log = ranks.directory() / f"log-{rank}"
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 2)
    _run._ARRIVAL_TIMEOUT = timedelta(seconds=0.5)
    with ranks.world(rank, size, backend="gloo" if rank == absent else "gloo under swml run"):
        dist.all_reduce(tensor := torch.ones(1))
        assert tensor.item() == size
    assert ("Not all ranks run under `swml run`" in log.read_text()) == (rank != absent)


@pytest.mark.parametrize("absent", [0, 2])
def test_if_a_rank_is_not_under_swml_run_all_go_on_without_it(absent):
    ranks.run(half_under_run, 3, absent)


def per_device(rank, size):
    with ranks.world(rank, size, backend="cpu:swml,cuda:gloo"):
        dist.all_reduce(tensor := torch.ones(1))
        assert tensor.item() == size and swml.torch.statistics().swml_calls == 1
        assert dist.get_backend_config() == "cpu:swml,cuda:gloo"


def test_swml_can_be_the_back_end_of_one_device():
    ranks.run(per_device, 2)
