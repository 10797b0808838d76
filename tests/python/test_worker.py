"""swml.Worker on buffers."""

import array
import os
import re
import resource
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pytest

import ranks
import swml


def on_each(function, values):
    """Threads are enough for ranks only if their waits release the GIL."""
    with ThreadPoolExecutor(len(values)) as pool:
        return list(pool.map(function, values))


@contextmanager
def joined(daemon, size, **options):
    def join(rank):
        return swml.Worker(daemon.controller, rank, size, job="threads", **options)

    with ExitStack() as stack:
        yield [stack.enter_context(worker) for worker in on_each(join, range(size))]


def interrupt_soon():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()


def test_the_wheel_and_the_crates_have_one_version():
    project = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    assert re.search('^version = "(.*)"', project, re.MULTILINE)[1] == swml.__version__


@pytest.mark.parametrize("embed", [False, True])
def test_every_type_and_operator(daemon, embed):
    def reduce(rank):
        for dtype in "int32", "int64", "float16", "float32", "float64":
            inputs = np.random.default_rng(1).integers(-99, 99, (2, 30, 101)).astype(dtype)
            for op, reference in (
                ("sum", np.sum),
                ("min", np.min),
                ("max", np.max),
                ("avg", np.mean),
            ):
                if op != "avg" or dtype.startswith("float"):
                    values = inputs[rank].copy()
                    workers[rank].allreduce(values, op)
                    np.testing.assert_array_equal(values, reference(inputs, axis=0))
        workers[rank].allreduce(np.empty(0, "float32"))
        values = array.array("f", [1 + 2**-10])
        workers[rank].allreduce(values, bf16_on_wire=True)
        assert values[0] == 2

    with joined(daemon, 2, embed=embed) as workers:
        on_each(reduce, range(2))
        statistics = workers[0].statistics()
        assert statistics.packets_sent > 0
        assert [(it.is_embedded, it.fraction) for it in statistics.shares] == [(embed, 1)]


@pytest.mark.parametrize("embed", [False, True])
def test_reduce_scatter_and_all_gather(daemon, embed):
    def run(rank):
        worker = workers[rank]
        inputs = np.random.default_rng(1).integers(-99, 99, (3, 3, 1001)).astype("float32")
        inputs.flags.writeable = False
        segment = np.empty(1001, "float32")
        worker.reduce_scatter(inputs[rank], segment, "max")
        np.testing.assert_array_equal(segment, inputs.max(axis=0)[rank])

        # In place, one after the other, they make an allreduce.
        whole = inputs[rank].copy()
        worker.start_reduce_scatter(whole, whole[rank])
        worker.start_all_gather(whole[rank], whole).wait()
        np.testing.assert_array_equal(whole, inputs.sum(axis=0))

        for dtype in "bool", "uint16", ">f4", "complex128", [("One", "i1"), ("two", "f8")]:
            parts = inputs[:, 0].astype("int8").astype(dtype)
            gathered = np.empty_like(parts)
            worker.all_gather(parts[rank], gathered)
            assert gathered.tobytes() == parts.tobytes()
        text = bytearray(9)
        worker.all_gather(b"<%d>" % rank, text)
        assert text == b"<0><1><2>"
        worker.all_gather(b"", bytearray())

    with joined(daemon, 3, embed=embed) as workers:
        on_each(run, range(3))


@pytest.mark.parametrize(("wire", "bound"), [("bf16_on_wire", 2**-7), ("mxfp8_on_wire", 0.15)])
def test_every_reduction_takes_a_lossy_wire(daemon, wire, bound):
    inputs = np.random.default_rng(1).uniform(1, 2, (2, 2, 1000)).astype("float32")

    def run(rank):
        worker, results = workers[rank], inputs[[rank] * 4]
        worker.allreduce(results[0], **{wire: True})
        worker.start(results[1], **{wire: True}).wait()
        worker.reduce_scatter(inputs[rank], results[2, rank], **{wire: True})
        worker.start_reduce_scatter(inputs[rank], results[3, rank], **{wire: True}).wait()
        errors = abs(results[:, rank] / inputs.sum(axis=0)[rank] - 1).max(axis=1)
        assert all(bound / 8 < errors) and all(errors < bound)

    with joined(daemon, 2) as workers:
        on_each(run, range(2))


def test_bad_segments_are_refused_and_leave_the_worker_usable(daemon):
    whole = np.ones(8, "float32")
    with joined(daemon, 2) as (first, second):
        for error, text, long, short in [
            (ValueError, "has 8 elements, but needs 6: the 3 of .* 2 ranks", whole, whole[:3]),
            (ValueError, "has 7 elements, but needs 8", whole[:7], np.ones(4, "float32")),
            (TypeError, "the same type", whole, np.ones(4, "int32")),
            (TypeError, "Python objects", np.ones(8, "object"), np.ones(4, "object")),
            (ValueError, "overlap", whole, whole[4:]),
        ]:
            for call in first.reduce_scatter, first.start_reduce_scatter:
                with pytest.raises(error, match=text):
                    call(long, short)
            for call in first.all_gather, first.start_all_gather:
                with pytest.raises(error, match=text):
                    call(short, long)
        with pytest.raises(ValueError, match="`output` is read-only"):
            first.all_gather(b"a", b"ab")
        with pytest.raises(TypeError, match="the same type"):
            first.all_gather(np.ones(1, "int8"), np.ones(2, "uint8"))

        values = array.array("f", [2] * 4)
        call = first.start_all_gather(values, whole)
        with pytest.raises(BufferError):
            values.append(3)
        second.all_gather(np.zeros(4, "float32"), np.empty(8, "float32"))
        call.wait()
        assert whole.tolist() == [2] * 4 + [0] * 4


def test_a_started_call_keeps_its_memory_and_goes_on_after_a_timeout(daemon):
    with joined(daemon, 2) as (first, second):
        values = array.array("i", [1, 2])
        call = first.start(values)
        with pytest.raises(TimeoutError):
            call.wait(0.01)
        assert not call.done()
        with pytest.raises(BufferError):
            values.append(3)
        second.allreduce(array.array("i", [10, 20]))
        call.wait()
        assert call.done()
        values.append(3)
        assert values.tolist() == [11, 22, 3]


def test_calls_on_the_same_memory_take_turns(daemon):
    def reduce(worker):
        values = np.ones(6, "int32")
        calls = [worker.start(part) for part in (values[:4], values[2:], values[3:4])]
        calls[-1].wait()
        return values.tolist()

    with joined(daemon, 2) as workers:
        assert on_each(reduce, workers) == [[2, 2, 4, 8, 2, 2]] * 2


def test_a_start_does_not_wait_for_an_earlier_call_on_its_memory(daemon):
    with joined(daemon, 2) as workers:
        values = [np.ones(6, "int32") for _ in workers]
        # The first worker starts all of its calls before the second starts any.
        calls = [
            worker.start(part)
            for worker, own in zip(workers, values, strict=True)
            for part in (own[:4], own[2:], own[3:4])
        ]
        for call in calls:
            call.wait()
        assert [own.tolist() for own in values] == [[2, 2, 4, 8, 2, 2]] * 2


def test_the_arguments_win_over_the_variables(daemon, monkeypatch):
    def embeds(**options):
        with joined(daemon, 1, **options) as (worker,):
            return worker.statistics().shares[0].is_embedded

    assert not embeds()
    monkeypatch.setenv("SWML_EMBED", "1")
    assert embeds() and not embeds(embed=False)
    monkeypatch.setenv("SWML_EMBED", "0")
    assert embeds(embed=True) and not embeds()

    monkeypatch.setenv("SWML_TIMEOUT", "0.2")
    with pytest.raises(swml.StalledError, match="within 200ms"):
        swml.Worker(daemon.controller, 0, 2, job="variables")
    monkeypatch.setenv("SWML_TIMEOUT", "1m")
    with pytest.raises(ValueError, match='SWML_TIMEOUT is "1m": set it to a number of seconds'):
        embeds()
    assert not embeds(timeout=60)


def many_calls_with_few_descriptors(rank, size):
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
    with swml.Worker(None, rank, size, job="many", embed=True, rendezvous="127.0.0.1") as worker:
        buffers = [array.array("i", [index]) for index in range(200)]
        if rank == 0:
            ranks.wait_until(lambda: len(list(ranks.directory().iterdir())) == size - 1)
        calls = [worker.start(it) for it in buffers]
        (ranks.directory() / str(rank)).touch()
        for call in calls:
            call.wait()
        assert [it[0] for it in buffers] == [size * index for index in range(200)]


def test_calls_that_wait_for_a_late_leader_take_no_descriptors():
    ranks.run(many_calls_with_few_descriptors, 8)


def test_bad_arguments_are_refused_and_leave_the_worker_usable(daemon):
    floats = np.ones(4, "float32")
    with joined(daemon, 1) as (worker,):
        for error, text, values, options in [
            (TypeError, "bytes-like", [1.0], {}),
            (TypeError, "format", np.ones(4, "uint32"), {}),
            (TypeError, "byte order", np.ones(4, ">f4"), {}),
            (ValueError, "read-only", np.frombuffer(bytes(4), "float32"), {}),
            (ValueError, "contiguous", floats[::2], {}),
            (ValueError, "contiguous", floats.reshape(2, 2).T, {}),
            (ValueError, "aligned", np.frombuffer(bytearray(9), "float32", offset=1), {}),
            (ValueError, "operator", floats, {"op": "product"}),
            (ValueError, "avg is for floats", np.ones(4, "int32"), {"op": "avg"}),
            (ValueError, "only f32", np.ones(4), {"bf16_on_wire": True}),
            (ValueError, "only f32", np.ones(4), {"mxfp8_on_wire": True}),
            (ValueError, "max", floats, {"mxfp8_on_wire": True, "op": "max"}),
            (ValueError, "one format", floats, {"bf16_on_wire": True, "mxfp8_on_wire": True}),
        ]:
            for call in worker.allreduce, worker.start:
                with pytest.raises(error, match=text):
                    call(values, **options)
        worker.allreduce(floats)
    with pytest.raises(ValueError, match="closed"):
        worker.allreduce(floats)
    with pytest.raises(ValueError, match="out of range"):
        swml.Worker(daemon.controller, 2, 2, job="refused")
    with pytest.raises(ValueError, match="timeout"):
        swml.Worker(daemon.controller, 0, 1, job="refused", timeout=-1)


def test_failures_have_their_own_exceptions(daemon):
    with pytest.raises(swml.UnreachableError, match="swml serve"):
        swml.Worker("127.0.0.1:1", 0, 1, job="alone", timeout=0.2)
    with joined(daemon, 2, call_timeout=0.2) as (first, _), pytest.raises(swml.StalledError):
        first.allreduce(np.ones(1))
    with joined(daemon, 2) as (first, second):
        call = first.start(np.ones(1))
        first.cancel()
        with pytest.raises(swml.CancelledError):
            call.wait()
        with pytest.raises(swml.JobEndedError, match="rank 0"):
            # Rank 0 may have sent its values for the first of these.
            second.allreduce(np.ones(1))
            second.allreduce(np.ones(1))
    with joined(daemon, 2, embed=True) as (first, second):
        second.start(np.ones(1))
        with pytest.raises(swml.MismatchError):
            first.allreduce(np.ones(2))


def interrupted_everywhere(_rank, _size, controller):
    hour = {"job": "interrupted", "timeout": 3600, "embed": True}
    for address in "127.0.0.1:1", controller:
        interrupt_soon()
        with pytest.raises(KeyboardInterrupt):
            swml.Worker(address, 0, 2, **hour)
    # The claim has been withdrawn, or rank 0 would now be there twice.
    leader, follower = on_each(lambda rank: swml.Worker(controller, rank, 2, **hour), range(2))
    call = follower.start(np.ones(1))
    interrupt_soon()
    with pytest.raises(KeyboardInterrupt):
        call.wait()
    leader.allreduce(np.ones(1))
    call.wait()
    # A follower has no timer of its own that would wake it.
    interrupt_soon()
    with pytest.raises(KeyboardInterrupt):
        follower.allreduce(np.ones(1))


def test_ctrl_c_ends_a_join_a_wait_and_a_call(daemon):
    ranks.run(interrupted_everywhere, 1, daemon.controller)


def fork_and_die(rank, size, options, victim):
    worker = swml.Worker(rank=rank, workers=size, job="forks", call_timeout=3600, **options)
    values = np.ones(1)
    call = worker.start(values)
    call.wait()
    if (child := os.fork()) == 0:
        try:
            with pytest.raises(ValueError, match="fork"):
                worker.allreduce(values)
            worker.cancel()
            worker.close()
            del worker, call
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    worker.allreduce(values)
    assert values[0] == size**2

    has_result = ranks.directory() / "has-result"
    if rank == victim:
        ranks.wait_until(has_result.exists)
        # This child stays until the test is over.
        if os.fork() == 0:
            # The test waits for a pipe of this rank's to close, but all sockets must stay.
            for link in Path("/proc/self/fd").iterdir():
                if link.is_fifo():
                    os.close(int(link.name))
            while has_result.exists():
                threading.Event().wait(0.05)
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)
    has_result.touch()
    with pytest.raises(swml.JobEndedError, match=f"rank {victim}"):
        worker.allreduce(values)


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("has_daemon", [True, False])
def test_a_forked_child_neither_leaves_the_job_nor_holds_it_open(daemon, has_daemon, victim):
    alone = {"embed": True, "rendezvous": "127.0.0.1"}
    options = {"controller": daemon.controller} if has_daemon else alone
    ranks.run(fork_and_die, 2, options, victim, killed=[victim])
