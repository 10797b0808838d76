"""How the ranks of a group agree on their job's name, and find its controller."""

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
_MAX_CONTROLLER_BYTES = 1024


def wait_until(is_ready: Callable[[], bool]) -> None:
    """Polls, since Ctrl-C ends none of PyTorch's own waits."""
    began = time.monotonic()
    while not is_ready():
        time.sleep(min(0.001 + (time.monotonic() - began) / 10, 0.1))


def agree_on_name(store: dist.Store, rank: int, size: int, timeout: timedelta) -> str:
    """Returns a name that rank 0 has just made up.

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

    label = os.environ.get("SWML_JOB", "").strip() or "torch"
    name = f"{label}-{secrets.token_hex(6)}"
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
    """Waits for all ranks, and tells them rank 0's meeting point if the job has no daemon.

    It goes through Gloo, which reports a rank that dies before it has joined the job.
    """

    def __init__(self, gloo: dist.ProcessGroup, name: str) -> None:
        self.embed = _embeds()
        self._controller = os.environ.get("SWML_CONTROLLER", "").strip()
        if not (self._controller or self.embed):
            raise ValueError(
                "SWML_EMBED=0 leaves nothing to reduce on: name a daemon in SWML_CONTROLLER, "
                "or leave embedded shares on"
            )
        self.point: _native.MeetingPoint | None = None
        addresses = ""
        if gloo.rank() == 0 and not self._controller:
            self.point = _native.MeetingPoint(name)
            port = self.point.controller.rpartition(":")[2]
            # Rank 0 cannot know by which address the others reach it, and loopback says so.
            self._controller = f"127.0.0.1:{port}"
            address = _gloo_address()
            addresses = f"{address}:{port}" if address else self.point.controller
        if len(addresses) > _MAX_CONTROLLER_BYTES:
            addresses = addresses[:_MAX_CONTROLLER_BYTES].rpartition(",")[0]
        has_daemon = bool(self._controller) and self.point is None
        flags = [has_daemon, not has_daemon, self.embed, not self.embed]
        text = addresses.encode().ljust(_MAX_CONTROLLER_BYTES, b"\0")
        self._message = torch.tensor([*flags, *text], dtype=torch.uint8, device="cpu")
        options = dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp(dist.ReduceOp.MAX)
        self.exchange = gloo.allreduce([self._message], options)

    def controller(self) -> str:
        try:
            self.exchange.wait()
        except RuntimeError as error:
            if "Timed out" in str(error):
                raise StalledError(f"not all ranks made the group's first call: {error}") from error
            raise JobEndedError(f"a rank left before the group's first call: {error}") from error
        message = bytes(self._message.tolist())
        for variable, flags in ("SWML_CONTROLLER", message[:2]), ("SWML_EMBED", message[2:4]):
            if all(flags):
                raise ValueError(f"{variable} differs between the ranks: give all the same")
        return self._controller or message[4:].rstrip(b"\0").decode()


def _embeds() -> bool:
    value = os.environ.get("SWML_EMBED", "").strip()
    if value not in ("", "0", "1"):
        raise ValueError(f"SWML_EMBED is {value!r}: set it to 0 or 1")
    return value != "0"


def _gloo_address() -> str | None:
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
    return socket.inet_ntoa(reply[20:24])
