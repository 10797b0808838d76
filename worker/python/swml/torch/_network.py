"""Finds this host's address on the network that the program has chosen for Gloo or NCCL."""

import fcntl
import ipaddress
import os
import socket
import struct
from collections.abc import Iterator
from pathlib import Path

_SIOCGIFADDR = 0x8915
_IFA_F_TEMPORARY = 1
_SCOPE_LINK = "20"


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
            return _ipv6_address_of(interface)
    return socket.inet_ntoa(reply[20:24])


def _ipv6_address_of(interface: str) -> str | None:
    """No share can have a link-local address, and a temporary one may not outlast the job."""
    try:
        rows = [line.split() for line in Path("/proc/net/if_inet6").read_text().splitlines()]
    except OSError:
        return None
    found = [
        (int(flags, 16) & _IFA_F_TEMPORARY, digits)
        for digits, _, _, scope, flags, name in rows
        if name == interface and scope != _SCOPE_LINK
    ]
    return str(ipaddress.IPv6Address(int(min(found)[1], 16))) if found else None


def _address_towards(host: str) -> str | None:
    """Asks the routing table, and sends nothing. IPv4 is preferred, as it is by the worker."""
    try:
        peers = socket.getaddrinfo(host.strip("[]"), 1, type=socket.SOCK_DGRAM)
    except (OSError, UnicodeError):
        return None
    for family, kind, _, _, peer in sorted(peers, key=lambda it: it[0] != socket.AF_INET):
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(peer)
                own = ipaddress.ip_address(probe.getsockname()[0])
        except OSError:
            continue
        # Many hosts know their own name as a loopback address, which tells the others nothing.
        if not (own.is_loopback or (own.version == 6 and own.is_link_local)):
            return str(own)
    return None
