"""Gloo's ranks, one in each network namespace, which make a call whenever the benchmark asks.

Each rank connects to the benchmark's socket. A request is a line with a group's name and a size in
bytes, and its answer is the call's seconds as a double. A new name makes a group with connections
of its own.
"""

import os
import socket
import struct
import sys
import time
from collections import defaultdict
from multiprocessing import get_context
from typing import Any

import torch
import torch.distributed as dist


def serve(path: str, hosts: list[str], rank: int) -> None:
    os.setns(os.open(hosts[rank], os.O_RDONLY), os.CLONE_NEWNET)
    torch.set_num_threads(1)
    benchmark = socket.socket(socket.AF_UNIX)
    benchmark.connect(path)
    dist.init_process_group("gloo", rank=rank, world_size=len(hosts))
    groups: dict[str, Any] = defaultdict(dist.new_group)
    for name, size in map(str.split, benchmark.makefile()):
        group, values = groups[name], torch.ones(int(size) // 4)
        began = time.perf_counter()
        dist.all_reduce(values, group=group)
        taken = time.perf_counter() - began
        assert values[0] == values[-1] == len(hosts), "a sum is wrong"
        benchmark.sendall(struct.pack("d", taken))


if __name__ == "__main__":
    _, path, *hosts = sys.argv
    for rank in range(len(hosts)):
        get_context("fork").Process(target=serve, args=(path, hosts, rank)).start()
