"""`swml run --wire` around other frameworks, and the example that compares the wires.

tests/python/run pytorch-frameworks tests/python/wire_suite.py
"""

import os
import runpy
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
import torch.distributed as dist

import ranks
from frameworks_suite import MODEL, RANKS, SCRIPTS, STEPS, TORCHRUN, train
from test_wire import (
    assert_a_sum_is_exact,
    assert_near,
    batches,
    flat,
    gradients,
    loss,
    new_model,
    start,
)

REPOSITORY = Path(__file__).parents[2]
EXAMPLES = REPOSITORY / "examples/pytorch"


def swml_run(daemon, wire):
    options = ["--no-embed", "--controller", daemon.controller, "--wire", wire]
    return [os.environ["SWML"], "run", *options, sys.executable]


@pytest.mark.parametrize(
    ("arguments", "wire", "part"),
    [
        ([*TORCHRUN, SCRIPTS / "with_trainer.py"], "mxfp8", 33 / 128),
        ([SCRIPTS / "with_lightning.py"], "bf16", 1 / 2),
    ],
    ids=["trainer", "lightning"],
)
def test_a_framework_learns_with_fewer_bytes(daemon, tmp_path, arguments, wire, part):
    before = daemon.bytes_received()
    losses = train(tmp_path / wire, *swml_run(daemon, wire), *arguments)
    exact = RANKS * STEPS * (MODEL / "model.safetensors").stat().st_size
    assert 0.99 * part < (daemon.bytes_received() - before) / exact < 1.5 * part
    assert len(losses) == STEPS and losses[-1] < 0.9 * losses[0]


def first_fsdp(rank, size):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy

    with start(rank, size, "mxfp8"):
        exact = gradients(new_model(), batches(size))
        replicas = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
        for strategy, mesh in ("FULL_SHARD", None), ("NO_SHARD", None), ("HYBRID_SHARD", replicas):
            model = FullyShardedDataParallel(
                new_model(),
                sharding_strategy=ShardingStrategy[strategy],
                device_id=torch.device("cpu"),
                device_mesh=mesh,
                use_orig_params=True,
            )
            loss(model, batches(size)[rank]).backward()
            with model.summon_full_params(model, with_grads=True):
                assert_near(flat(it.grad for it in model.parameters()), exact, "mxfp8")
                assert flat(model.parameters()).equal(flat(new_model().parameters()))
            assert_a_sum_is_exact()


def test_the_first_fsdp(daemon):
    ranks.run(first_fsdp, 4, env=daemon.env)


def deepspeed_stages(rank, size):
    os.environ.update(SWML_RUN="1", SWML_RUN_WIRE="mxfp8", LOCAL_RANK=str(rank))
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), DS_ACCELERATOR="cpu")
    runpy.run_path(REPOSITORY / "worker/python/startup/_swml_run.py")
    ranks.init(rank, size, backend="gloo")
    import deepspeed
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_grad

    # It would compile an allreduce of its own, which only inference uses.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    # Memory that nobody has set now holds NaN.
    torch.use_deterministic_algorithms(True)
    exact = gradients(new_model(), batches(size))
    for stage, scatters in (0, True), (1, True), (2, True), (2, False), (3, True), (3, False):
        model = new_model()
        zero = {"stage": stage, "reduce_scatter": scatters, "reduce_bucket_size": 10**5}
        engine, *_ = deepspeed.initialize(
            model=model,
            optimizer=torch.optim.AdamW(model.parameters()),
            config={"train_micro_batch_size_per_gpu": 8, "zero_optimization": zero},
        )
        engine.backward(loss(engine, batches(size)[rank]))
        assert_near(flat(map(safe_get_full_grad, model.parameters())), exact, "mxfp8")
        weights = map(safe_get_full_fp32_param, model.parameters()) if stage else model.parameters()
        assert flat(weights).equal(flat(new_model().parameters()))
        engine.step()
        assert_a_sum_is_exact()
    dist.destroy_process_group()


def test_deepspeed_in_each_stage(daemon):
    ranks.run(deepspeed_stages, 2, env=daemon.env)


def output(*command):
    timeout = 2 * ranks.HANG_SECONDS
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def test_a_program_that_has_no_use_for_it_is_told(daemon):
    run = [*swml_run(daemon, "mxfp8"), *TORCHRUN]
    said = output(*run, SCRIPTS / "sum.py", "gloo")
    assert said.count("--wire mxfp8 has had no effect") == 1, said


def test_the_example_learns_and_plots(daemon, tmp_path):
    from transformers import AutoTokenizer, GPTNeoXConfig, GPTNeoXForCausalLM

    # A tiny model with a small vocabulary stands in for the pretrained one.
    text = ["\n".join(list(topics.values())[first:12:2]) for first in range(2)]
    tokenizer = AutoTokenizer.from_pretrained(MODEL).train_new_from_iterator(text, 500)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = GPTNeoXConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes)
    torch.manual_seed(0)
    for part in tokenizer, GPTNeoXForCausalLM(config):
        part.save_pretrained(tmp_path / "model")
    (tmp_path / "text").mkdir()
    for name, its in zip("ab", text, strict=True):
        (tmp_path / "text" / f"{name}.txt").write_text(its)

    losses, plot = tmp_path / "mxfp8.csv", tmp_path / "losses.svg"
    arguments = [
        tmp_path / "text",
        losses,
        "--model",
        tmp_path / "model",
        "--steps=10",
        "--freeze-embeddings",
    ]
    said = output(*swml_run(daemon, "mxfp8"), *TORCHRUN, EXAMPLES / "finetune.py", *arguments)
    assert "gradients travel as mxfp8" in said
    first, last = (float(line.split(",")[1]) for line in losses.read_text().split())
    assert last < first

    said = output(sys.executable, EXAMPLES / "plot_losses.py", losses, "--output", plot)
    assert "after 10 steps" in said and ">mxfp8<" in plot.read_text()
