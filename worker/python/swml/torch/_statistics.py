"""A group's counters."""

from dataclasses import dataclass

import torch.distributed as dist

from swml._statistics import Share, Statistics
from swml.torch import _backend


@dataclass(frozen=True)
class GroupStatistics(Statistics):
    """One rank's totals for one group. Bytes are those of the tensors that calls were given."""

    job: str = ""
    swml_calls: int = 0
    swml_bytes: int = 0
    gloo_calls: int = 0
    gloo_bytes: int = 0
    nccl_calls: int = 0
    nccl_bytes: int = 0


def statistics(group: dist.ProcessGroup | None = None) -> GroupStatistics:
    """Returns this rank's counters for `group`, its job's split, and what went to Gloo and NCCL."""
    ours = _backend.required(group)
    job, counts, addresses, are_embedded, fractions = _backend.ops.statistics(ours)
    sent, retransmissions, queries, ignored, *traffic = counts
    shares = tuple(map(Share, addresses, map(bool, are_embedded), fractions))
    return GroupStatistics(sent, retransmissions, queries, ignored, shares, job, *traffic)
