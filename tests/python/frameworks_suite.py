"""Scripts that know nothing of swml fine-tune a pretrained model under `swml run`, as on Gloo.

tests/python/run pytorch-frameworks tests/python/frameworks_suite.py
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from ranks import HANG_SECONDS

MODEL = Path(sys.prefix) / "model"
SCRIPTS = Path(__file__).with_name("unedited")
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
RANKS, STEPS = 2, 8


def train(directory, *command):
    """Returns the loss of each step."""
    directory.mkdir()
    env = os.environ | {"HF_HUB_OFFLINE": "1"}
    subprocess.run([*command, MODEL], cwd=directory, env=env, check=True, timeout=5 * HANG_SECONDS)
    return json.loads((directory / "losses.json").read_text())


@pytest.mark.parametrize(
    "arguments",
    [[*TORCHRUN, SCRIPTS / "with_trainer.py"], [SCRIPTS / "with_lightning.py"]],
    ids=["trainer", "lightning"],
)
def test_the_losses_are_gloos(daemon, tmp_path, arguments):
    run = [os.environ["SWML"], "run", "--no-embed", "--controller", daemon.controller, "--"]
    on_gloo = train(tmp_path / "gloo", sys.executable, *arguments)
    before = daemon.bytes_received()
    on_swml = train(tmp_path / "swml", *run, sys.executable, *arguments)
    print(f"Gloo: {on_gloo}\nswml: {on_swml}")

    gradients = 0.99 * (MODEL / "model.safetensors").stat().st_size
    assert daemon.bytes_received() - before > RANKS * STEPS * gradients
    assert len(on_gloo) == STEPS and on_gloo[-1] < 0.9 * on_gloo[0]
    assert on_swml == pytest.approx(on_gloo, rel=1e-3)
