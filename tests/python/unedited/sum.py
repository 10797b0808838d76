"""A program that knows nothing of swml. Each rank sends 1 MiB, on the back end that is named."""

import sys

import torch
import torch.distributed as dist

dist.init_process_group(*sys.argv[1:])
values = torch.ones(1 << 18)
dist.all_reduce(values)
assert values.eq(dist.get_world_size()).all()
dist.destroy_process_group()
