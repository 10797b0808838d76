"""How a group begins and ends: bad settings, dead and late ranks, Ctrl-C, exits and restarts."""

import os
import re
import resource
import signal
import subprocess
import sys
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import ranks
import swml


def refused(rank, size, envs, error, text):
    os.environ.update(envs[rank])
    with pytest.raises(error, match=text):
        ranks.init(rank, size, timedelta(seconds=2) if size == 1 else ranks.LONG)


@pytest.mark.parametrize(
    ("envs", "error", "text"),
    [
        ([{"SWML_CONTROLLER": "127.0.0.1:1", "SWML_EMBED": "0"}], swml.UnreachableError, "0.1:1"),
        ([{"SWML_EMBED": "0"}], ValueError, "name a daemon"),
        ([{"SWML_EMBED": "maybe"}], ValueError, "0 or 1"),
        ([{"SWML_CONTROLLER": "127.0.0.1"}, {}], ValueError, "SWML_CONTROLLER differs"),
        ([{"SWML_TIMEOUT": "1m"}], ValueError, "a number of seconds"),
    ],
)
def test_settings_that_cannot_work_are_errors(envs, error, text):
    ranks.run(refused, len(envs), envs, error, text)


def death(rank, size, victim):
    ranks.init(rank, size)
    model, unjoined = DistributedDataParallel(torch.nn.Linear(2, 2)), dist.new_group()
    loss = model(torch.ones(2)).sum()
    (ranks.directory() / str(rank)).touch()
    if rank == victim:
        ranks.wait_until((ranks.directory() / str(1 - rank)).exists)
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError, match=f"rank {victim} at .* has left"):
        loss.backward()
    for group in None, unjoined:
        with pytest.raises(swml.Error):
            dist.all_reduce(torch.ones(1), group=group)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_dead_rank_raises_in_the_backward_pass(env, victim):
    ranks.run(death, 2, victim, env=env, killed=[victim])


def alone_in_a_call(rank, size, ending):
    with ranks.world(rank, size):
        group = dist.new_group(timeout=timedelta(seconds=5)) if ending == "timeout" else None
        dist.all_reduce(torch.ones(1), group=group)
        has_ended = ranks.directory() / "has-ended"
        if rank == 0:
            return ranks.wait_until(has_ended.exists)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        error, action = {
            "timeout": (swml.StalledError, lambda: None),
            "abort": (swml.CancelledError, dist.group.WORLD.abort),
        }.get(ending, (KeyboardInterrupt, lambda: os.kill(os.getpid(), signal.SIGINT)))
        with pytest.raises(error):
            threading.Timer(0.3, action).start()
            work = dist.all_reduce(torch.ones(1), group=group, async_op=ending == "ctrl-c in wait")
            work.wait()
        has_ended.touch()


@pytest.mark.parametrize("ending", ["timeout", "abort", "ctrl-c in call", "ctrl-c in wait"])
def test_a_call_that_the_others_never_make_can_end(ending):
    ranks.run(alone_in_a_call, 2, ending)


def impatient(rank, size, way):
    with ranks.world(rank, size):
        has_ended, options = ranks.directory() / "has-ended", dist.AllreduceOptions()
        if rank == 0:
            return ranks.wait_until(has_ended.exists)
        if way == "option":
            options.timeout = timedelta(seconds=0.3)
        else:
            getattr(dist.distributed_c10d, way)(timedelta(seconds=0.3))
        with pytest.raises(swml.StalledError, match="300"):
            dist.group.WORLD.allreduce([torch.ones(1)], options).wait()
        has_ended.touch()


@pytest.mark.parametrize("way", ["option", "_set_pg_timeout"])
def test_the_timeout_can_be_shortened(env, way):
    ranks.run(impatient, 2, way, env=env)


def patient(rank, size):
    with ranks.world(rank, size):
        dist.all_reduce(
            torch.ones(1), group=(group := dist.new_group(timeout=timedelta(seconds=4)))
        )
        group.set_timeout(ranks.LONG)
        threading.Event().wait(4.5 * rank)
        dist.all_reduce(tensor := torch.ones(1), group=group)
        assert tensor.item() == size


def test_the_timeout_can_be_lengthened(daemon):
    ranks.run(patient, 2, env=daemon.env)


def extended(rank, size):
    with ranks.world(rank, size):
        dist.group.WORLD.set_timeout(timedelta(seconds=0.3))
        dist.group.WORLD._add_ephemeral_timeout(ranks.LONG)
        threading.Event().wait(0.6 * rank)
        dist.all_reduce(tensor := torch.ones(1))
        assert tensor.item() == size


if torch.__version__ >= "2.14":

    def test_the_timeout_can_be_extended_for_one_call():
        ranks.run(extended, 2)


def fails_beside_a_blocked_thread(rank, size):
    has_left = ranks.directory() / "has-left"
    ranks.init(rank, size)
    if rank == 1:
        return ranks.wait_until(has_left.exists)

    def block():
        with pytest.raises(swml.CancelledError):
            dist.all_reduce(torch.ones(1))
        has_left.touch()

    (thread := threading.Thread(target=block)).start()
    ranks.wait_until(lambda: swml.torch.statistics().swml_calls)
    threading.Event().wait(0.2)
    try:
        raise OSError
    except OSError:
        dist.destroy_process_group()
    thread.join()


def test_a_failing_program_does_not_wait_for_another_threads_call():
    ranks.run(fails_beside_a_blocked_thread, 2)


def stops_in_good_order(rank, size):
    ranks.init(rank, size)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    tensor, is_signalled = torch.ones(1), ranks.directory() / "is-signalled"

    def interrupt_the_call():
        ranks.wait_until(lambda: swml.torch.statistics().swml_calls)
        os.kill(os.getpid(), signal.SIGINT)
        threading.Timer(0.3, is_signalled.touch).start()

    with pytest.raises(KeyboardInterrupt):
        if rank == 0:
            threading.Thread(target=interrupt_the_call).start()
        else:
            ranks.wait_until(is_signalled.exists)
        dist.all_reduce(tensor)
        raise KeyboardInterrupt
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        threading.Event().wait(0.3 * rank)
        dist.all_reduce(tensor, async_op=True)
        dist.destroy_process_group()
    assert tensor.item() == size * size


def test_a_program_that_catches_ctrl_c_can_go_on_and_end_its_calls():
    ranks.run(stops_in_good_order, 2)


def exits_beside_a_daemon_thread(rank, size):
    ranks.init(rank, size)
    group = [dist.new_group() for _ in range(size)][rank]

    def block():
        with pytest.raises(swml.Error):
            dist.all_reduce(torch.ones(1), group=group)

    threading.Thread(target=block, daemon=True).start()
    ranks.wait_until(lambda: swml.torch.statistics(group).swml_calls)
    threading.Event().wait(0.2)


def test_a_daemon_threads_call_does_not_keep_the_process():
    ranks.run(exits_beside_a_daemon_thread, 2)


def after_the_end(rank, size):
    with ranks.world(rank, size):
        group = dist.group.WORLD
    group.allreduce([tensor := torch.ones(1)]).wait()
    assert tensor.item() == size


def test_a_destroyed_group_still_sums_as_gloos_does():
    ranks.run(after_the_end, 2)


def forked(rank, size):
    with ranks.world(rank, size):
        dist.all_reduce(torch.ones(1), async_op=True).wait()
        if (child := os.fork()) == 0:
            try:
                dist.all_reduce(torch.ones(1))
            except ValueError as error:
                os._exit(0 if "a fork" in str(error) else 1)
            os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        dist.all_reduce(tensor := torch.ones(1))
        assert tensor.item() == size


def test_a_forked_child_cannot_make_calls():
    ranks.run(forked, 2)


def signalled_in_a_call(rank, size, step, number):
    with ranks.world(rank, size):
        tensor, stop, seen = torch.ones(4 * step)[::step], torch.ones(1), []
        is_signalled = ranks.directory() / "is-signalled"

        def checkpoint(*_):
            seen.append(tensor.tolist())
            dist.all_reduce(stop)

        def signal_in_the_call():
            ranks.wait_until(lambda: swml.torch.statistics().swml_calls)
            os.kill(os.getpid(), number)
            threading.Timer(0.3, is_signalled.touch).start()

        signal.signal(number, checkpoint)
        if rank == 0:
            threading.Thread(target=signal_in_the_call).start()
            dist.all_reduce(tensor)
        else:
            ranks.wait_until(is_signalled.exists)
            dist.all_reduce(tensor)
            checkpoint()
        assert (seen, stop.item()) == ([[size] * 4], size)


@pytest.mark.parametrize(
    ("step", "number"), [(1, signal.SIGTERM), (2, signal.SIGTERM), (1, signal.SIGINT)]
)
def test_a_signal_handler_runs_after_the_call(step, number):
    ranks.run(signalled_in_a_call, 2, step, number)


def alone_in_init(_rank, _size):
    import swml.torch  # noqa: F401

    signal.signal(signal.SIGINT, signal.default_int_handler)
    for rank in 0, 1:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            dist.init_process_group("swml", None, ranks.LONG, 2, rank, dist.HashStore())


def test_ctrl_c_ends_the_wait_for_other_ranks():
    ranks.run(alone_in_init, 1)


def exit_early(rank, size):
    ranks.init(rank, size)
    tensor, is_leaving = torch.ones(1 << 20), ranks.directory() / "is-leaving"
    if rank == 0:
        dist.all_reduce(tensor, async_op=True)
        return is_leaving.touch()
    ranks.wait_until(is_leaving.exists)
    dist.all_reduce(tensor)
    assert tensor.eq(size).all()


def test_a_rank_that_just_exits_first_finishes_its_calls_and_its_share():
    ranks.run(exit_early, 2)


def two_hosts(rank, size):
    ranks.become_host(rank)
    with ranks.world(rank, size):
        import swml.torch

        tensor = torch.arange(100_000.0)
        dist.all_reduce(tensor)
        assert torch.equal(tensor, 2 * torch.arange(100_000.0))
        return [share.is_embedded for share in swml.torch.statistics().shares]


def test_two_hosts_without_a_daemon_serve_a_share_each():
    assert ranks.run(two_hosts, 2, env={"GLOO_SOCKET_IFNAME": "eth0"}) == [[True, True]] * 2


RESTARTED = """
import os, torch, torch.distributed as dist, swml.torch
dist.init_process_group("swml")
tensor = torch.ones(1)
dist.all_reduce(tensor)
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and dist.get_rank() == 1:
    os._exit(1)
dist.all_reduce(tensor)
os.write(1, b"sum %d\\n" % tensor.item())
"""


def test_torchrun_restarts_the_ranks():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    options = ["--nproc-per-node=2", "--max-restarts=1", "--no-python"]
    command = [*torchrun, *options, sys.executable, "-c", RESTARTED]
    output = subprocess.check_output(command, timeout=2 * ranks.HANG_SECONDS)
    # The Gloo of 2.9 prints there too.
    assert re.findall(rb"sum \d+", output) == [b"sum 4"] * 2


def many_groups(rank, size):
    resource.setrlimit(resource.RLIMIT_NOFILE, (150, 4096))
    with ranks.world(rank, size):
        for group in [dist.new_group() for _ in range(10)]:
            dist.all_reduce(values := torch.ones(1), group=group)
            assert values.item() == size


def test_groups_are_not_held_to_the_soft_limit_on_files():
    ranks.run(many_groups, 2)
