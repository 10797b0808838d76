"""All of PyTorch's own distributed_test that needs no GPU, on our back end and a daemon.

Its name keeps it out of a plain run: `tests/python/run tests/python/pytorch_suite.py`. The cases
ask for Gloo. In `TestUnderRun` they get what `swml run` makes of that, and in `TestNamed` the back
end "swml" in its place.
"""

import os
import unittest
from pathlib import Path

import pytest
import torch.distributed as dist
from torch.testing._internal import common_distributed

import ranks
import swml.torch

# As Gloo's, the cases include those that the hook for plugins would skip.
os.environ.update(BACKEND="gloo", WORLD_SIZE="4")
# It asks for 8 ranks, but the sub-group of those cases is ranks 1 and 2.
common_distributed.skip_if_small_worldsize = lambda case: case
from torch.testing._internal.distributed import distributed_test  # noqa: E402

LEFT_OUT = Path(__file__).with_name("pytorch_left_out.txt").read_text().splitlines()

# Each case starts its ranks anew, and importing all this would take most of its time.
ranks.CONTEXT.set_forkserver_preload([__name__, "torch._dynamo"])


class Cases(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    __test__ = False

    @pytest.fixture(autouse=True)
    def use_daemon(self, daemon):
        self.daemon_env = daemon.env

    def setUp(self):
        # It looks this case up, even if that is left out.
        self.test_ddp_has_finalized = super().test_ddp_has_finalized
        super().setUp()
        env = os.environ | self.daemon_env

        def process(target, name, args, kwargs):
            arguments = self.backend, env, target, args, kwargs
            return ranks.CONTEXT.Process(target=on_swml, name=name, args=arguments)

        self._start_processes(process)


class TestUnderRun(Cases):
    __test__, backend = True, "gloo"


class TestNamed(Cases):
    __test__, backend = True, "swml"
    # These expect a name: "gloo", and the group's in DDP's log, which calls every plugin "custom".
    test_get_backend = test_ddp_logging_data_cpu = None


def on_swml(name, env, target, args, kwargs):
    """Runs a rank of a case, with swml behind its default group."""
    init = dist.init_process_group

    def init_swml(backend, **options):
        init(name, **options)
        assert swml.torch.statistics().shares

    os.environ.update(env)
    if name == "gloo":
        ranks.act_as_swml_run()
    dist.init_process_group = init_swml
    target(*args, **kwargs)


for case in unittest.defaultTestLoader.getTestCaseNames(Cases):
    if case in LEFT_OUT:
        setattr(Cases, case, None)
