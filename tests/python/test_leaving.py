"""However a rank leaves after its last call, the others get that call's result."""

import os
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import ranks
import swml

ENDINGS = [SystemExit(0), SystemExit(3), GeneratorExit(), OSError("no room for the checkpoint")]
ON_HOSTS = {"GLOO_SOCKET_IFNAME": "eth0"}


@contextmanager
def worker_api(rank, size):
    """Yields a function that starts a sum."""
    options = {"embed": True, "rendezvous": "198.18.0.1", "call_timeout": 3600}
    with swml.Worker(None, rank, size, job="leaving", **options) as worker:
        yield lambda tensor: worker.start(tensor.numpy())


@contextmanager
def torch_api(rank, size):
    ranks.init(rank, size)
    try:
        yield lambda tensor: dist.all_reduce(tensor, async_op=True)
    finally:
        dist.destroy_process_group()


@contextmanager
def udp_dropped():
    chain = "add table t; add chain t c { type filter hook input priority 0; }"
    subprocess.check_call(["nft", f"{chain}; add rule t c ip protocol udp drop"])
    # It starts now, since a call has only a second to get its result once a rank has left.
    with subprocess.Popen(["nft", "--file", "-"], stdin=subprocess.PIPE) as nft:
        yield
        nft.communicate(b"delete table t\n")


def last_result_is_lost(rank, size, api, ending):
    ranks.become_host(rank)
    is_leaving, tensor = ranks.directory() / "is-leaving", torch.ones(1)
    with suppress(type(ending)), api(rank, size) as start:
        if rank == 0:
            call = start(tensor)
            # The program never waits, so only the worker knows that the call has ended.
            ranks.wait_until(call.done if api is worker_api else call.is_completed)
            is_leaving.touch()
            raise ending
        with udp_dropped():
            call = start(tensor)
            ranks.wait_until(is_leaving.exists)
            # A rank that takes its share with it needs far less time than this to do so.
            threading.Event().wait(0.05)
        call.wait()
    assert tensor.item() == size


@pytest.mark.parametrize("ending", ENDINGS, ids=repr)
@pytest.mark.parametrize("api", [worker_api, torch_api])
def test_a_rank_that_leaves_by_an_exception_still_serves_a_lost_result(api, ending):
    ranks.run(last_result_is_lost, 2, api, ending, env=ON_HOSTS)


def fails_between_calls(rank, size, api, has_unfinished_call):
    ranks.become_host(rank)
    has_joined, has_left = ranks.directory() / "has-joined", ranks.directory() / "has-left"
    with suppress(OSError), api(rank, size) as start:
        if rank == 0:
            ranks.wait_until(has_joined.exists)
            if has_unfinished_call:
                start(torch.ones(1))
            raise OSError
        has_joined.touch()
        # The failing rank must not wait until this one makes a call.
        ranks.wait_until(has_left.exists)
        with pytest.raises(swml.JobEndedError, match="rank 0"):
            start(torch.ones(1)).wait()
    has_left.touch()


@pytest.mark.parametrize("has_unfinished_call", [False, True])
@pytest.mark.parametrize("api", [worker_api, torch_api])
def test_a_rank_that_fails_leaves_at_once_and_the_others_are_told(api, has_unfinished_call):
    ranks.run(fails_between_calls, 2, api, has_unfinished_call, env=ON_HOSTS)


def interrupted_beside_a_frozen_rank(rank, size, api):
    ranks.become_host(rank)
    with suppress(KeyboardInterrupt), api(rank, size) as start:
        pids = torch.tensor([os.getpid() * rank])
        start(pids).wait()
        if rank == 1:
            return os.kill(os.getpid(), signal.SIGSTOP)
        status = f"/proc/{pids.item()}/status"
        ranks.wait_until(lambda: "(stopped)" in Path(status).read_text())
        raise KeyboardInterrupt
    os.kill(pids.item(), signal.SIGKILL)


@pytest.mark.parametrize("api", [worker_api, torch_api])
def test_ctrl_c_does_not_wait_for_a_rank_that_is_frozen(api):
    ranks.run(interrupted_beside_a_frozen_rank, 2, api, env=ON_HOSTS, killed=[1])


def old_exception(rank, size):
    ranks.init(rank, size)
    tensor, is_leaving = torch.ones(1), ranks.directory() / "is-leaving"
    if rank == 0:
        # An interactive session keeps its last exception there.
        sys.last_value = OSError()
        dist.all_reduce(tensor, async_op=True)
        threading.Timer(0.2, is_leaving.touch).start()
    else:
        ranks.wait_until(is_leaving.exists)
        dist.all_reduce(tensor)
    dist.destroy_process_group()
    assert tensor.item() == size


def test_an_exception_that_is_over_cancels_no_call():
    ranks.run(old_exception, 2)


def overlooks_a_failed_call(rank, size):
    ranks.become_host(rank)
    log = ranks.directory() / f"log-{rank}"
    with log.open("w") as file, worker_api(rank, size) as start:
        os.dup2(file.fileno(), 2)
        if rank == 0:
            call = start(torch.ones(1))
            ranks.wait_until(call._call.is_done)
            with pytest.raises(swml.Error, match="an earlier call failed"):
                start(torch.ones(1)).wait()
    return log.read_text()


def test_the_cause_of_a_failure_that_nobody_waited_for_is_logged():
    log, _ = ranks.run(overlooks_a_failed_call, 2, env=ON_HOSTS)
    assert "an earlier call failed: rank 1 at 198.18.0.2 has left" in log
