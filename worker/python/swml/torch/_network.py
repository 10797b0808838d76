"""Finds this host's address on the network that the program has chosen for Gloo or NCCL."""

import fcntl
import os
import socket
import struct
from collections.abc import Iterator

_SIOCGIFADDR = 0x8915


def address_for(backends: frozenset[str]) -> str:
    """Returns nothing if no setting tells. The worker then picks a network of all hosts."""
    return next(filter(None, _candidates(backends)), "")


def _candidates(backends: frozenset[str]) -> Iterator[str | None]:
    if backends != {"gloo"} and (pattern := os.environ.get("NCCL_SOCKET_IFNAME")):
        yield from map(_address_of, _nccl_interfaces(pattern))
    if "gloo" in backends:
        if names := os.environ.get("GLOO_SOCKET_IFNAME"):
            yield from map(_address_of, names.split(","))
        # Gloo's default is the address that the host's name has.
        yield _address_towards(socket.gethostname())
    if master := os.environ.get("MASTER_ADDR"):
        yield _address_towards(master)


def _nccl_interfaces(pattern: str) -> list[str]:
    """The pattern lists prefixes, or whole names after `=`. After `^` it excludes them."""
    listed = pattern.removeprefix("^")
    is_exact, wanted = listed.startswith("="), listed.removeprefix("=").split(",")
    return [
        name
        for _, name in socket.if_nameindex()
        if (name in wanted if is_exact else name.startswith(tuple(wanted))) == (listed == pattern)
        # What is left after an exclusion says little, and loopback and Docker are never meant.
        and (listed == pattern or not name.startswith(("lo", "docker", "virbr")))
    ]


def _address_of(interface: str) -> str | None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", interface.encode()))
        except OSError:
            return None
    return socket.inet_ntoa(reply[20:24])


def _address_towards(host: str) -> str | None:
    """Asks the routing table, and sends nothing."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((host, 1))
        except OSError:
            return None
        own: str = probe.getsockname()[0]
    # Many hosts know their own name as a loopback address, which tells the others nothing.
    return None if own.startswith("127.") else own
