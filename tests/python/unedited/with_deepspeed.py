"""Fine-tunes the model in the first argument with DeepSpeed's ZeRO-3, and saves each loss.

A second argument names another back end than Gloo.
"""

import sys

import deepspeed
import reviews
import torch
import torch.distributed as dist

# That operator is for inference, and would take a minute to compile.
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
deepspeed.init_distributed(*sys.argv[2:] or ["gloo"])
model, examples = reviews.load(sys.argv[1])
engine, *_ = deepspeed.initialize(
    model=model,
    optimizer=torch.optim.AdamW(model.parameters(), lr=2e-4),
    config={"train_micro_batch_size_per_gpu": reviews.BATCH, "zero_optimization": {"stage": 3}},
)


def step(batch):
    loss = engine(**batch).loss
    engine.backward(loss)
    engine.step()
    return loss


reviews.train(step, examples)
dist.destroy_process_group()
