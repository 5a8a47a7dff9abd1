"""Gives gloo a network interface that the other nodes can reach.

Gloo listens on the address of the host's name, which Debian and Ubuntu set to 127.0.1.1. NCCL
passes over loopback by itself, so only the runner's own groups would fail.
"""

import contextlib
import ipaddress
import os
import socket
from collections.abc import Iterable

import psutil
from torch.distributed import Store

_VARIABLE = "GLOO_SOCKET_IFNAME"


def choose(store: Store, rank: int, size: int) -> None:
    """Sets gloo's variable if it has to be set, and the user hasn't. Every rank must call it."""
    if os.environ.get("LOCAL_WORLD_SIZE") == str(size):
        return
    own = _address_towards([os.environ["MASTER_ADDR"]])
    store.set(f"address/{rank}", own or "")
    if os.environ.get(_VARIABLE) or _name_leads_outside():
        return
    # The first node reaches itself over loopback, so it looks towards the others instead.
    own = own or _address_towards(store.get(f"address/{other}").decode() for other in range(size))
    for name, addresses in psutil.net_if_addrs().items():
        if own in (each.address for each in addresses):
            os.environ[_VARIABLE] = name


def _name_leads_outside() -> bool:
    try:
        return not _is_loopback(socket.getaddrinfo(socket.gethostname(), None)[0][4][0])
    except OSError:  # Gloo then falls back to loopback.
        return False


def _address_towards(hosts: Iterable[str]) -> str | None:
    """This machine's address on the first route to one of them that leaves loopback."""
    for host in filter(None, hosts):
        with contextlib.suppress(OSError):
            family, kind, _, _, there = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, kind) as probe:
                probe.connect(there)  # For a datagram socket this sends nothing.
                if not _is_loopback(here := probe.getsockname()[0]):
                    return here
    return None


def _is_loopback(address: object) -> bool:
    return ipaddress.ip_address(str(address)).is_loopback
