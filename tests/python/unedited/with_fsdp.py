"""Fine-tunes the model in the first argument with FSDP2, and saves each loss.

A second argument names another back end than Gloo.
"""

import sys

import reviews
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

dist.init_process_group(*sys.argv[2:] or ["gloo"])
model, examples = reviews.load(sys.argv[1])
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
for module in *model.bert.encoder.layer, model:
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-4)


def step(batch):
    loss = model(**batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss


reviews.train(step, examples)
dist.destroy_process_group()
