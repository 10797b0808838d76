"""How the ranks of a group find each other in the store, before they have a back end."""

import json
import os
import secrets
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from swml._errors import StalledError


class Meeting:
    """Making it waits for rank 0. Its `store` has no keys of an earlier launch."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        self.rank, self._size, self.timeout, self._rounds = rank, size, timeout, 0
        self.name = self._hand_out_name(store) if rank == 0 else self._ask_for_name(store)
        self.store = dist.PrefixStore(self.name, store)

    def gather(self, own: str) -> list[str]:
        """Returns every rank's text."""
        self._rounds += 1
        store = dist.PrefixStore(f"round-{self._rounds}", self.store)
        store.set(str(self.rank), own)
        if store.add("posted", 1) == self._size:
            texts = [store.get(str(rank)).decode() for rank in range(self._size)]
            store.set("all", json.dumps(texts))
        self._wait_until(lambda: store.check(["all"]))
        all_texts: list[str] = json.loads(store.get("all"))
        # The store may be in rank 0's process, which must not end before the others have read.
        store.add("read", 1)
        if self.rank == 0:
            self._wait_until(lambda: store.add("read", 0) == self._size)
        return all_texts

    def hosts(self) -> list[str]:
        """Returns a name for each rank's host."""
        # A sandbox such as gVisor may lack the file.
        boot_id = Path("/proc/sys/kernel/random/boot_id")
        boot = boot_id.read_text().strip() if boot_id.exists() else ""
        return self.gather(f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/net')}")

    # The store may hold keys from before a restart, and nodes count restarts differently.
    # So each rank draws a new ticket, and rank 0 answers tickets until all have confirmed its name.
    def _ask_for_name(self, store: dist.Store) -> str:
        answer = f"swml/answer/{store.add('swml/tickets', 1)}"
        self._wait_until(lambda: store.check([answer]))
        name = store.get(answer).decode()
        store.add(f"swml/confirmed/{name}", 1)
        return name

    def _hand_out_name(self, store: dist.Store) -> str:
        name, answered = secrets.token_hex(6), store.add("swml/answered", 0)

        def have_all_confirmed() -> bool:
            nonlocal answered
            tickets = store.add("swml/tickets", 0)
            if store.add(f"swml/confirmed/{name}", 0) >= self._size - 1:
                return True
            for ticket in range(answered + 1, tickets + 1):
                store.set(f"swml/answer/{ticket}", name)
            answered = store.add("swml/answered", tickets - answered)
            return False

        self._wait_until(have_all_confirmed)
        return name

    def _wait_until(self, is_ready: Callable[[], bool]) -> None:
        """Polls, since Ctrl-C ends none of the store's own waits."""
        began = time.monotonic()
        while not is_ready():
            waited = time.monotonic() - began
            if waited > self.timeout.total_seconds():
                raise StalledError(
                    f"not all {self._size} ranks made this group within {self.timeout}: every "
                    "rank must make the same groups in the same order"
                )
            time.sleep(min(0.001 + waited / 10, 0.1))
