"""How the ranks of a group find each other in the store, and pass their cards around."""

from __future__ import annotations

import fcntl
import os
import secrets
import socket
import struct
import time
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist

from swml import _native
from swml._errors import JobEndedError, StalledError

_SIOCGIFADDR = 0x8915
_MAX_TIMEOUT = timedelta(days=365)


def wait_until(is_ready: Callable[[], bool]) -> None:
    """Polls, since Ctrl-C ends none of PyTorch's own waits."""
    began = time.monotonic()
    while not is_ready():
        time.sleep(min(0.001 + (time.monotonic() - began) / 10, 0.1))


def agree_on_prefix(store: dist.Store, rank: int, size: int, timeout: timedelta) -> str:
    """Returns a name for Gloo's keys in the store, which rank 0 has just made up.

    The store may hold the keys of a launch before a restart, and nodes count restarts differently.
    So each rank draws a new ticket, and rank 0 answers tickets until all have confirmed its name.
    """
    deadline = time.monotonic() + timeout.total_seconds()

    def check_time() -> bool:
        if time.monotonic() > deadline:
            raise StalledError(
                f"not all {size} ranks made this group within {timeout}: every rank must make "
                "the same groups in the same order"
            )
        return False

    if rank != 0:
        answer = f"swml/answer/{store.add('swml/tickets', 1)}"
        wait_until(lambda: store.check([answer]) or check_time())
        name = store.get(answer).decode()
        store.add(f"swml/confirmed/{name}", 1)
        return name

    name = secrets.token_hex(6)
    answered = store.add("swml/answered", 0)

    def have_all_confirmed() -> bool:
        nonlocal answered
        tickets = store.add("swml/tickets", 0)
        if store.add(f"swml/confirmed/{name}", 0) >= size - 1:
            return True
        for ticket in range(answered + 1, tickets + 1):
            store.set(f"swml/answer/{ticket}", name)
        answered = store.add("swml/answered", tickets - answered)
        return check_time()

    wait_until(have_all_confirmed)
    return name


class Meeting:
    """Gathers the ranks' cards through Gloo, which reports a rank that dies before it joins."""

    def __init__(self, gloo: dist.ProcessGroup, worker: _native.Worker, timeout: timedelta) -> None:
        rank, size = gloo.rank(), gloo.size()
        # With a daemon, the routing table says which address leads there.
        ip = _gloo_address() if rank == 0 and not _native.has_controller() else None
        card = worker.introduce(rank, size, ip, min(timeout, _MAX_TIMEOUT).total_seconds())
        # Each rank has zeros for the others' cards, so the sum has them all.
        self._cards = torch.zeros(size, len(card), dtype=torch.uint8, device="cpu")
        self._cards[rank] = torch.tensor(list(card), dtype=torch.uint8, device="cpu")
        self.exchange = gloo.allreduce([self._cards])

    def cards(self) -> bytes:
        try:
            self.exchange.wait()
        except RuntimeError as error:
            if "Timed out" in str(error):
                raise StalledError(f"not all ranks made the group's first call: {error}") from error
            raise JobEndedError(f"a rank left before the group's first call: {error}") from error
        return bytes(self._cards.flatten().tolist())


def _gloo_address() -> int | None:
    """Returns the address of the interface that Gloo was told to use, so that both use one."""
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    if not interface:
        return None
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", interface.encode()))
        except OSError as error:
            raise ValueError(
                f"GLOO_SOCKET_IFNAME names {interface!r}, which has no IPv4 address: give it one"
            ) from error
    return int.from_bytes(reply[20:24], "big")
