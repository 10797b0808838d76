"""A worker's counters, and how its job splits calls."""

from dataclasses import dataclass

from swml import _native


@dataclass(frozen=True)
class Share:
    """A server that reduces a part of each call."""

    address: str
    is_embedded: bool
    fraction: float
    """The part of a large call that it gets now, from 0 to 1."""


@dataclass(frozen=True)
class Statistics:
    """Totals since joining. With embedded shares, only a host's lowest rank sends packets."""

    packets_sent: int = 0
    retransmissions: int = 0
    queries: int = 0
    ignored_replies: int = 0
    shares: tuple[Share, ...] = ()


def read(worker: _native.Worker) -> Statistics:
    sent, retransmissions, queries, ignored, shares = worker.statistics()
    return Statistics(sent, retransmissions, queries, ignored, tuple(Share(*it) for it in shares))
