"""PyTorch's tools for debugging see swml's calls, and rank 0 says what swml does."""

import json
import os
import re

import pytest
import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

import ranks

BACKENDS = ["swml", "gloo under swml run"]


def profiled(rank, size, backend):
    from torch.distributed.tensor.debug import CommDebugMode

    with ranks.world(rank, size, backend=backend):
        with torch.profiler.profile(record_shapes=True) as profile:
            dist.all_reduce(torch.ones(3))
            dist.all_reduce(torch.ones(5), async_op=True).wait()
            dist.all_gather_into_tensor(torch.ones(4), torch.ones(2))
            dist.reduce_scatter_tensor(torch.ones(4), torch.ones(8), async_op=True).wait()
        title = "swml:{}" if backend == "swml" else "gloo:{} (swml)"
        ours = [("all_reduce", 3), ("all_reduce", 5), ("all_gather", 2), ("reduce_scatter", 8)]
        events = [(it.name, it.input_shapes) for it in profile.events() if "swml" in it.name]
        assert events == [(title.format(name), [[length]]) for name, length in ours]

        with CommDebugMode() as mode:
            dist.all_reduce(torch.ones(1))
        assert mode.get_total_counts() == 1

        # Older versions have no way in for a back end that is not PyTorch's own.
        if torch.__version__ >= "2.14":
            dist.broadcast(torch.ones(7), 0)
            recorder = {"backend": dist.get_backend()} if torch.__version__ >= "2.15" else {}
            entries = json.loads(c10d._dump_fr_trace_json(**recorder))["entries"]
            calls = [
                (it["profiling_name"].split(":")[1].replace("_", ""), *it["input_sizes"])
                for it in entries
            ]
            ours += [("all_reduce", 1), ("broadcast", 7)]
            for (name, shape), (our_name, length) in zip(calls[-6:], ours, strict=True):
                assert our_name.replace("_", "") in name and shape == [length], calls


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_profiler_the_flight_recorder_and_the_debug_mode_list_each_call_once(backend):
    ranks.run(profiled, 2, backend)


def checked(rank, size, backend):
    import swml.torch

    dist.set_debug_level(dist.DebugLevel.DETAIL)
    with ranks.world(rank, size, backend=backend):
        dist.all_reduce(tensor := torch.ones(2))
        assert tensor.tolist() == [size] * 2 and swml.torch.statistics().swml_calls == 1
        with pytest.raises(RuntimeError, match="Detected mismatch between collectives"):
            dist.all_reduce(torch.ones(1 + rank))
        if hasattr(c10d, "NanCheckHook"):
            with pytest.raises(RuntimeError, match="NaN"):
                dist.all_reduce(torch.tensor([torch.nan]))


@pytest.mark.parametrize("backend", BACKENDS)
def test_detail_and_the_nan_check_see_the_call(backend):
    ranks.run(checked, 2, backend, env={"TORCH_DIST_NAN_CHECK": "1"})


def talking(rank, size, log, broadcast_mib):
    os.dup2(os.open(f"{log}-{rank}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    with ranks.world(rank, size):
        dist.all_reduce(torch.ones(3 << 18))
        dist.all_reduce(torch.ones(0), group=dist.new_group())
        dist.broadcast(torch.ones(broadcast_mib << 18), 0)


def lines_of(tmp_path, broadcast_mib, **env):
    ranks.run(talking, 2, tmp_path / "log", broadcast_mib, env={"SWML_THREADS": "1", **env})
    logs = [(tmp_path / f"log-{rank}").read_text() for rank in range(2)]
    first, second = (re.findall(r"^swml: (.*)", log, re.MULTILINE) for log in logs)
    assert not second
    return first


def test_rank_0_says_what_the_job_is_and_where_the_bytes_went(tmp_path, daemon):
    assert lines_of(tmp_path, 1, **daemon.env) == [
        "2 ranks, 1 daemon, 1 thread",
        "3.0 MiB went through swml, and 1.0 MiB through Gloo",
    ]
    assert lines_of(tmp_path, 1)[0] == "2 ranks on 1 host, 0 daemons, 1 thread"


def test_rank_0_warns_if_most_bytes_bypass_swml(tmp_path):
    [warning] = lines_of(tmp_path, 97, SWML_LOG="warn")
    assert warning.startswith("warning: 97% of the bytes bypass swml, through Gloo")
