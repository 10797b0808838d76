"""Runs a function on several ranks. They fork from a server that has imported PyTorch once."""

import ctypes
import functools
import multiprocessing
import os
import subprocess
import tempfile
import time
import traceback
from contextlib import contextmanager
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch", "torch._dynamo", "pytest"])
# Only a test that hangs takes this long. Timeouts inside the tests are longer, so that they
# cannot be what ends a wait.
HANG_SECONDS = 120
LONG = timedelta(hours=1)
CLONE_NEWNET = 0x40000000


def run(function, size, *args, env=None, killed=()):
    """Returns each rank's `function(rank, size, *args)`, or None for those that are `killed`."""
    with tempfile.TemporaryDirectory() as directory:
        env = {"TEST_DIRECTORY": directory, **(env or {})}
        pipes = [CONTEXT.Pipe(duplex=False) for _ in range(size)]
        processes = [
            CONTEXT.Process(target=_main, args=(sender, env, function, rank, size, *args))
            for rank, (_, sender) in enumerate(pipes)
        ]
        try:
            for process, (_, sender) in zip(processes, pipes, strict=True):
                process.start()
                sender.close()
            awaited = {pipes[rank][0]: rank for rank in range(size) if rank not in killed}
            results = [None] * size
            while awaited:
                ready = wait(list(awaited), HANG_SECONDS)
                assert ready, f"ranks {list(awaited.values())} hang"
                rank = awaited.pop(ready[0])
                failure, results[rank] = ready[0].recv()
                assert not failure, f"rank {rank} failed:\n{failure}"
            for rank, process in enumerate(processes):
                process.join(HANG_SECONDS)
                assert process.exitcode == (-9 if rank in killed else 0), f"rank {rank}'s exit"
            return results
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()


def _main(sender, env, function, *args):
    os.environ.update(env)
    try:
        outcome = None, function(*args)
    except BaseException:
        outcome = traceback.format_exc(), None
    sender.send(outcome)


def directory():
    """The ranks of one `run` share it."""
    return Path(os.environ["TEST_DIRECTORY"])


def unshare(flags):
    # Python has os.unshare only from 3.12.
    assert ctypes.CDLL(None).unshare(flags) == 0


def become_host(rank):
    """Each of two ranks moves to a network namespace of its own, and a veth pair joins the two."""
    unshare(CLONE_NEWNET)
    (directory() / f"{rank}.{os.getpid()}").touch()
    wait_until(lambda: any(directory().glob(f"{1 - rank}.*")))
    peer = next(directory().glob(f"{1 - rank}.*")).suffix[1:]
    if rank == 0:
        subprocess.check_call(f"ip link add eth0 type veth peer eth0 netns {peer}", shell=True)
        (directory() / "cabled").touch()
    wait_until((directory() / "cabled").exists)
    bring_up(rank)


def ip(*commands):
    subprocess.run(["ip", "-batch", "-"], input="\n".join([*commands, ""]), text=True, check=True)


def bring_up(rank):
    ip("link set lo up", f"address add 198.18.0.{rank + 1}/24 dev eth0", "link set eth0 up")
    wait_until(lambda: b"state UP" in subprocess.check_output(["ip", "link", "show", "eth0"]))


def act_as_swml_run():
    from swml.torch._run import new_group

    c10d = dist.distributed_c10d
    c10d._new_process_group_helper = functools.partial(new_group, c10d._new_process_group_helper)


def init(rank, size, timeout=LONG, backend="swml"):
    if backend.endswith(" under swml run"):
        backend = backend.split()[0]
        act_as_swml_run()
    # From 2.14 on the entry point must do this.
    elif torch.__version__ < "2.14":
        import swml.torch  # noqa: F401
    dist.init_process_group(backend, f"file://{directory()}/store", timeout, size, rank)


@contextmanager
def world(rank, size, **options):
    init(rank, size, **options)
    yield
    dist.destroy_process_group()


def wait_until(is_true):
    deadline = time.monotonic() + HANG_SECONDS
    while not is_true():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
