"""Scripts that know nothing of swml fine-tune a pretrained model under `swml run`, as on Gloo.

tests/python/run pytorch-frameworks tests/python/frameworks_suite.py
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from ranks import HANG_SECONDS

MODEL = Path(sys.prefix) / "model"
SCRIPTS = Path(__file__).with_name("unedited")
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
RANKS, STEPS = 2, 8


def train(directory, *command, backend=()):
    """Returns the loss of each step."""
    directory.mkdir()
    env = os.environ | {"HF_HUB_OFFLINE": "1"}
    command = [*command, MODEL, *backend]
    subprocess.run(command, cwd=directory, env=env, check=True, timeout=5 * HANG_SECONDS)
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


def bytes_in(log):
    """Returns those that went through swml and through Gloo, as rank 0 has said at its exit."""
    size, units = r"([\d.]+) (\w+)", ["B", "KiB", "MiB", "GiB"]
    [line] = re.findall(f"swml: {size} went through swml, and {size} through Gloo", log)
    return [float(line[at]) * 1024 ** units.index(line[at + 1]) for at in (0, 2)]


@pytest.mark.parametrize("script", ["with_fsdp.py", "with_deepspeed.py"])
def test_sharded_training_has_gloos_losses_and_its_bytes_go_through_swml(
    daemon, tmp_path, capfd, script
):
    run = [os.environ["SWML"], "run", "--no-embed", "--controller", daemon.controller, "--"]
    command = sys.executable, *TORCHRUN, SCRIPTS / script
    on_gloo = train(tmp_path / "gloo", *command)
    assert len(on_gloo) == STEPS and on_gloo[-1] < 0.9 * on_gloo[0]

    before = daemon.bytes_received()
    for name, prefix, backend in ("run", run, []), ("named", [], ["swml"]):
        capfd.readouterr()
        on_swml = train(tmp_path / name, *prefix, *command, backend=backend)
        through_swml, through_gloo = bytes_in(capfd.readouterr().err)
        assert on_swml == pytest.approx(on_gloo, rel=1e-3), name
        assert through_swml > 9 * through_gloo, name
    assert daemon.bytes_received() - before > STEPS * (MODEL / "model.safetensors").stat().st_size
