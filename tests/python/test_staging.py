"""The CUDA path on host memory, with streams that copy as late as CUDA's rules allow."""

from collections import deque
from contextlib import contextmanager

import torch
import torch.distributed as dist

import ranks


class Stream:
    """Nothing in it runs until somebody waits for an event behind it."""

    current = None

    def __init__(self):
        self.queue = deque()

    def record_event(self):
        event = Event(self)
        self.queue.append(lambda: setattr(event, "has_passed", True))
        return event

    def wait_event(self, event):
        self.queue.append(event.synchronize)


class Event:
    def __init__(self, stream):
        self.stream, self.has_passed = stream, False

    def synchronize(self):
        while not self.has_passed:
            self.stream.queue.popleft()()


def simulate_cuda():
    """Returns the program's own stream."""
    from swml.torch import _staging, _work

    compute, sides, copy = Stream(), (Stream(), Stream()), torch.Tensor.copy_

    @contextmanager
    def use(stream):
        Stream.current = stream
        yield
        Stream.current = None

    def enqueue_copy(target, source, non_blocking=False):
        (Stream.current or compute).queue.append(lambda: copy(target, source))

    torch.cuda.stream, torch.cuda.current_stream = use, lambda _: compute
    torch.Tensor.copy_ = enqueue_copy
    _staging.CHUNK_BYTES = 400
    _staging._streams = lambda _: sides
    _staging._pinned_like = lambda flat: torch.full((flat.numel(),), torch.nan)
    _work.stage = _staging.Pinned
    return compute


def chunks(rank, size):
    with ranks.world(rank, size):
        import swml.torch

        compute = simulate_cuda()
        for length, calls in (0, 1), (1, 1), (100, 1), (101, 2), (1050, 11):
            for step in 1, 2:
                memory, values = torch.zeros(step * length), torch.arange(float(length))
                tensor, before = memory[::step], swml.torch.statistics().packets_sent
                tensor.copy_(values + rank)
                assert compute.queue
                dist.all_reduce(tensor, async_op=True).get_future().wait()
                assert torch.equal(tensor, 2 * values + 1)
                assert memory.sum() == tensor.sum()
                assert swml.torch.statistics().packets_sent - before >= calls


def test_chunks_wait_for_their_input_and_are_back_before_the_call_ends(daemon):
    ranks.run(chunks, 2, env=daemon.env)
