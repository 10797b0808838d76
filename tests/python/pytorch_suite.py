"""The allreduce and DDP cases of PyTorch's own distributed_test, on our back end and a daemon.

Its name keeps it out of a plain run: `tests/python/run tests/python/pytorch_suite.py`.
"""

import os
import re
import unittest
from pathlib import Path

import pytest
import torch.distributed as dist
from torch.testing._internal import common_distributed

import ranks
import swml.torch

# The cases take us for Gloo. They then include those that the hook for plugins would skip.
os.environ.update(BACKEND="gloo", WORLD_SIZE="3")
# It asks for 8 ranks, but the sub-group of those cases is ranks 1 and 2.
common_distributed.skip_if_small_worldsize = lambda case: case
from torch.testing._internal.distributed import distributed_test  # noqa: E402

CHOSEN = re.compile("all_?reduce|ddp|DistributedDataParallel|accumulate_gradients", re.IGNORECASE)
LEFT_OUT = Path(__file__).with_name("pytorch_left_out.txt").read_text().splitlines()

# Each case starts its ranks anew, and importing all this would take most of its time.
ranks.CONTEXT.set_forkserver_preload([__name__, "torch._dynamo"])


class TestSwml(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    @pytest.fixture(autouse=True)
    def use_daemon(self, daemon):
        self.daemon_env = daemon.env

    def setUp(self):
        # It looks this case up, even if that is left out.
        self.test_ddp_has_finalized = super().test_ddp_has_finalized
        super().setUp()
        env = os.environ | self.daemon_env

        def process(target, name, args, kwargs):
            return ranks.CONTEXT.Process(
                target=on_swml, name=name, args=(env, target, args, kwargs)
            )

        self._start_processes(process)


def on_swml(env, target, args, kwargs):
    """Runs a rank of a case, with swml as the back end of its default group."""
    init = dist.init_process_group

    def init_swml(backend, **options):
        init("swml", **options)
        assert swml.torch.statistics().shares

    os.environ.update(env)
    dist.init_process_group = init_swml
    target(*args, **kwargs)


for case in unittest.defaultTestLoader.getTestCaseNames(TestSwml):
    if case in LEFT_OUT or not CHOSEN.search(case):
        setattr(TestSwml, case, None)
